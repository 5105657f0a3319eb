"""The examples in the README and the docs run."""

import re
import shlex
import shutil

import pytest
from support import ROOT, Log, command, python, succeeded

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.tf2
def test_the_python_examples_run(tmp_path):
    """Each page starts with no names and no patches."""
    pages = ["\n".join(blocks(page, "python")) for page in PAGES]
    source = f"""
import os, safesummary
for number, page in enumerate({pages!r}):
    os.makedirs(directory := os.path.join({str(tmp_path)!r}, str(number)))
    os.chdir(directory)
    with safesummary.Installation():
        exec(page, {{}})
"""
    succeeded(python("-c", source))
    assert Log(tmp_path / "0").fractions("weights") == {0: 0.25}


def test_the_readmes_commands_run(tmp_path):
    shutil.copy(ROOT / "examples" / "finetune.py", tmp_path / "train.py")
    lines = "".join(blocks(PAGES[0], "sh")).splitlines()
    run, report = (
        shlex.split(x, comments=True)[1:] for x in lines if x.startswith("safesummary r")
    )
    succeeded(command(*run, cwd=tmp_path))
    process = command(*report, cwd=tmp_path)
    assert process.returncode == 1 and "diverged" in process.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

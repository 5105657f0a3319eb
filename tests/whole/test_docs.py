"""The examples in the README and the docs run."""

import re
import shlex
import shutil

import pytest
from pages import PAGES, ROOT, blocks
from support import Log, command, python, succeeded

pytestmark = pytest.mark.slow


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


def test_the_readmes_commands_run_and_explain_the_first_nan(tmp_path):
    shutil.copy(ROOT / "examples" / "finetune.py", tmp_path / "train.py")
    lines = "".join(blocks(PAGES[0], "sh")).splitlines()
    run, report = (
        shlex.split(x, comments=True)[1:] for x in lines if x.startswith("safesummary r")
    )
    said = command(*run, cwd=tmp_path).stderr
    assert re.search(r"update \d+ is the first that is not finite.\n  Born in", said)
    process = command(*report, cwd=tmp_path)
    assert process.returncode == 1 and "Born in" in process.stdout and "Next:" in process.stdout

"""Each part of the package imports only from those below it, as `docs/internals.md` says."""

import ast
import subprocess
import sys

import pytest
from pages import ROOT

PACKAGE = ROOT / "safesummary"
LAYERS = {
    (): [
        "_cli",
        "_bench",
        "_patches",
        "_watch",
        "_api",
        "_live _portable _report",
        "_measure",
        "_core",
        "_tf",
    ],
    ("_watch",): [
        "hooks",
        "step",
        "watcher",
        "explaining",
        "stores",
        "output",
        "replay",
        "guarding",
        "decide",
        "types",
    ],
}
"""For the package and for watch: the parts of each, from the top down."""
PARTS = [(home, part) for home in LAYERS for floor in LAYERS[home] for part in floor.split()]


def imports_in(source, folder):
    """What a file in `folder` imports of the package, each as its path from there."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = ["safesummary", *folder][: len(folder) + 2 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            paths = [[*start, *module, alias.name] for alias in node.names]
        else:
            continue
        yield from (tuple(path[1:]) for path in paths if path[0] == "safesummary")


def imports_of(*part):
    """Those of a file, or of a folder and all its sub-folders."""
    place = PACKAGE.joinpath(*part)
    files = list(place.rglob("*.py")) if place.is_dir() else [place.with_suffix(".py")]
    return {
        imported
        for path in files
        for imported in imports_in(path.read_text("utf-8"), path.parent.relative_to(PACKAGE).parts)
    }


def test_imports_are_resolved_from_any_depth():
    source = "from ..._watch import watcher\nfrom .. import ring\nimport safesummary._cli"
    found = list(imports_in(source, ("_live", "traced")))
    assert found == [("_watch", "watcher"), ("_live", "ring"), ("_cli",)]


@pytest.mark.parametrize("home, part", PARTS, ids=[part for _, part in PARTS])
def test_a_part_imports_only_from_those_below_it(home, part):
    depth = {name: number for number, floor in enumerate(LAYERS[home]) for name in floor.split()}
    inside = [path for path in imports_of(*home, part) if path[: len(home)] == home]
    imported = {path[len(home)] for path in inside if len(path) > len(home)}
    below = {"_core", "_tf"} if part == "_report" else {x for x in depth if depth[x] > depth[part]}
    assert imported - {part, "__version__"} <= below


@pytest.mark.parametrize("home", LAYERS)
def test_every_part_has_its_layer(home):
    folder = PACKAGE.joinpath(*home)
    found = {path.parent.name for path in folder.glob("*/__init__.py")}
    if home:
        found |= {path.stem for path in folder.glob("[a-z]*.py")}
    assert found == set(" ".join(LAYERS[home]).split())


@pytest.mark.parametrize("part", ["_api", "_live", "_portable", "_measure", "_core"])
def test_the_drop_in_imports_nothing_that_only_watch_and_the_patches_use(part):
    assert not [path for path in imports_of(part) if path[:2] == ("_tf", "training")]


def test_the_unit_tests_and_what_they_test_import_no_tensorflow():
    names = [path.stem for path in (ROOT / "tests" / "unit").glob("test_*.py")]
    source = f"import sys, {', '.join(names)}; sys.exit('tensorflow' in sys.modules)"
    paths = [str(ROOT), str(ROOT / "tests"), str(ROOT / "tests" / "unit")]
    subprocess.run([sys.executable, "-c", f"import sys; sys.path += {paths}; {source}"], check=True)


def test_no_test_file_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                assert not any(name.startswith("test_") for name in names), path

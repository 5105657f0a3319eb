"""The habits of the source that ruff has no rule for."""

import ast

from pages import ROOT


def is_several(node):
    """True for `a, b = x, y` and for `a = b = x`. Unpacking one value is one assignment."""
    if not isinstance(node, ast.Assign):
        return False
    is_pairs = isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
    return is_pairs or len(node.targets) > 1


def test_there_is_one_assignment_to_a_line():
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in (ROOT / "safesummary").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if is_several(node)
    ]
    assert found == []

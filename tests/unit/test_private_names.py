"""Only `_tf` leans on what TensorFlow keeps private."""

import ast

from pages import ROOT


def test_private_names_of_tensorflow_stay_in_one_folder():
    own = {"_replace", "_asdict", "_fields", "_field_defaults", "_make", "_getframe", "_is_owned"}
    trees = {
        path.relative_to(ROOT).as_posix(): ast.parse(path.read_text("utf-8"))
        for path in ROOT.glob("safesummary/_*/**/*.py")
        if "_tf" not in path.relative_to(ROOT).parts
    }
    nodes = [(name, node) for name, tree in trees.items() for node in ast.walk(tree)]
    for _, node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            own.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            is_on_self = getattr(getattr(node, "value", None), "id", None) == "self"
            own.add(node.attr if is_on_self and hasattr(node, "attr") else getattr(node, "id", ""))
    used = {(name, node.attr) for name, node in nodes if isinstance(node, ast.Attribute)}
    private = {x for x in used if x[1].startswith("_") and not x[1].startswith(("__", "_safes"))}
    assert {pair for pair in private if pair[1] not in own} == set()
    at_top = [(name, node) for name, tree in trees.items() for node in tree.body]
    assert not [n for n, x in at_top if (getattr(x, "module", "") or "").startswith("tensorflow.")]

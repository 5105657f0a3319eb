"""The package as a reader, an editor and a type checker meet it."""

import ast
import doctest
import inspect

import pytest
import tensorflow as tf
from support import IS_V1, ROOT, python, script, succeeded

import safesummary
import safesummary.v1
from safesummary._core import versions

LAYERS = [
    "_cli",
    "_patches",
    "_watch",
    "_api",
    "_live _portable _report",
    "_measure",
    "_core",
    "_tf",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


@pytest.mark.parametrize("folder", DEPTH)
def test_a_folder_imports_only_from_those_below_it(folder):
    imported = set()
    for path in (ROOT / "safesummary" / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                imported.update(name.split(".")[0] for name in names)
    allowed = {name for name in DEPTH if DEPTH[name] > DEPTH[folder]} | {"__version__"}
    assert imported <= ({"_core", "_tf"} if folder == "_report" else allowed)


def test_every_folder_has_its_layer():
    assert {path.parent.name for path in ROOT.glob("safesummary/*/__init__.py")} == set(DEPTH)


def public_functions():
    modules = [safesummary, safesummary.v1, *([] if IS_V1 else [safesummary.experimental])]
    found = (getattr(module, name) for module in modules for name in dir(module))
    return [f for f in found if inspect.isfunction(f) and f.__module__.startswith("safesummary")]


def test_help_lists_every_argument():
    assert len(public_functions()) > 10
    for function in public_functions():
        for name in inspect.signature(function).parameters:
            assert f"{name}: " in function.__doc__, (function, name)


@pytest.mark.tf2
def test_the_examples_in_docstrings_run(tmp_path):
    runner, names = doctest.DocTestRunner(), {"safesummary": safesummary, "logdir": str(tmp_path)}
    for function in public_functions():
        safesummary.reset()
        runner.run(doctest.DocTestParser().get_doctest(function.__doc__, dict(names), "", "", 0))
    assert runner.tries >= 6 and not runner.failures


@pytest.mark.tf2
def test_editors_are_shown_the_names_that_are_there():
    tree = ast.parse((ROOT / "safesummary" / "__init__.py").read_text("utf-8"))
    aliases = [a for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) for a in n.names]
    shown = {alias.asname for alias in aliases if not alias.asname.startswith("_")}
    assert {*dir(safesummary), "v1"} == shown


@pytest.mark.tf2
def test_the_result_types_and_experimental_can_be_imported():
    from safesummary import Stats, Status
    from safesummary.experimental import set_step, summary_scope

    assert isinstance(safesummary.status(), Status) and isinstance(safesummary.stats(1), Stats)
    assert set_step.__module__.startswith("safesummary")
    assert summary_scope is tf.summary.experimental.summary_scope


def test_a_type_checker_catches_a_wrong_option(tmp_path):
    pytest.importorskip("mypy")
    source = """
        import safesummary
        safesummary.install(stop_after=3, fraction="nonfinite", watch=True)
        safesummary.install(stop_afer=3)
        safesummary.configure(stop_after="x")
    """
    flags = ["--cache-dir", tmp_path, "--follow-imports=silent", "--no-site-packages"]
    output = python("-m", "mypy", *flags, script(tmp_path, source), cwd=ROOT).stdout
    assert [line.split(":")[1] for line in output.splitlines() if "error:" in line] == ["4", "5"]


@pytest.mark.parametrize("version", ["1.15.5", "2.10.1", "2.22.0rc1", "1.14.0", "2.4.4"])
def test_an_unsupported_tensorflow_gets_one_message(version, said):
    supported = version not in ("1.14.0", "2.4.4")
    assert versions.check(version) == versions.check(version) == supported
    message = (
        f"safesummary: TensorFlow {version} is not supported (1.15, and 2.10 and later, are): "
        "the TF2 summary API runs as stock's, unprotected, and only the graph API is protected."
    )
    assert said() == ([] if supported else [message])


def test_so_does_a_tensorflow_3_which_is_still_protected(said):
    assert versions.check("3.0.0") and versions.check("3.0.0")
    assert said() == [
        "safesummary: this release was not tested with TensorFlow 3.0.0. It treats it as "
        "TensorFlow 2, and names any part that it has to leave unprotected."
    ]


@pytest.mark.tf2
@pytest.mark.parametrize("conversion", ["legacy", "all"])
def test_tensorflows_global_switches_change_nothing(conversion, log):
    if (
        "dtype_conversion_mode"
        not in tf.experimental.numpy.experimental_enable_numpy_behavior.__doc__
    ):
        pytest.skip("this TensorFlow has one NumPy behaviour")
    succeeded(python(ROOT / "tests" / "programs" / "switches.py", log.path, conversion))
    for tag in ("eager", "function", "xla", "session"):
        for kind in ("small", "large", "whole", "scalar", "image", "audio")[
            : 4 if tag == "xla" else 6
        ]:
            assert log.counts(f"{tag}/{kind}", 0) == [kind != "whole", 0, 0], (tag, kind)
            assert f"nonfinite/{tag}/{kind}/fraction" in log.tags()

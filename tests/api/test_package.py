"""The package as a reader, an editor and a type checker meet it."""

import ast
import doctest
import inspect

import pytest
import tensorflow as tf
from pages import ROOT
from support import IS_V1, python, script, succeeded

import safesummary
import safesummary.v1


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
@pytest.mark.parametrize("module, more", [(safesummary, ["v1"]), (safesummary.v1, [])])
def test_editors_are_shown_the_names_that_are_there(module, more):
    tree = ast.parse(inspect.getsource(module))
    aliases = [a for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) for a in n.names]
    shown = {alias.asname for alias in aliases if not alias.asname.startswith("_")}
    assert {*dir(module), *more} == shown


@pytest.mark.tf2
def test_the_result_types_and_experimental_can_be_imported():
    from safesummary import Stats, Status
    from safesummary.experimental import set_step, summary_scope

    assert isinstance(safesummary.status(), Status) and isinstance(safesummary.stats(1), Stats)
    assert set_step.__module__.startswith("safesummary")
    assert summary_scope is tf.summary.experimental.summary_scope


@pytest.mark.slow
def test_a_type_checker_catches_a_wrong_option_or_name(tmp_path):
    pytest.importorskip("mypy")
    source = """
        import safesummary
        safesummary.install(stop_after=3, fraction="nonfinite", watch=True)
        safesummary.install(stop_afer=3)
        safesummary.configure(stop_after="x")
        safesummary.scalr("loss", 1.0)
        safesummary.v1.histgram("w", 1.0)
    """
    flags = ["--cache-dir", tmp_path, "--follow-imports=silent", "--no-site-packages"]
    output = python("-m", "mypy", *flags, script(tmp_path, source), cwd=ROOT).stdout
    assert [line.split(":")[1] for line in output.splitlines() if "error:" in line] == list("4567")


@pytest.mark.tf2
@pytest.mark.slow
def test_the_drop_in_loads_nothing_that_only_watch_or_the_patches_use(log):
    source = f"""
import sys, safesummary, tensorflow as tf
with safesummary.create_file_writer({log.path!r}).as_default():
    for wrap in (lambda f: f, tf.function, tf.function(jit_compile=True)):
        wrap(lambda: safesummary.histogram("h", [1.0], 0))()
print(*sys.modules)
"""
    loaded = succeeded(python("-c", source)).stdout.split()
    others = ("_watch", "_patches", "_report", "_tf.training", "_live.sending", "_live.pausing")
    prefixes = tuple(f"safesummary.{name}" for name in others)
    assert not [name for name in loaded if name.startswith(prefixes)]
    assert log.steps("h") == [0, 0, 0]

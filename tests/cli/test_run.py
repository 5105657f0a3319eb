"""`safesummary run` against plain `python`, and the options."""

import os
import signal

import pytest
from pages import ROOT
from support import command, python, script, succeeded

from safesummary import _cli


def outcome(process):
    return process.returncode, process.stdout, process.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit(7)",
        "raise KeyError('mine')",
        "raise KeyboardInterrupt",
        f"os.kill(os.getpid(), {int(signal.SIGTERM)})",
    ],
)
@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_a_program_cannot_tell_it_from_python(target, ending, tmp_path):
    source = f"""
        import os, sys
        print(sys.argv, sys.path, __name__, __file__, "tensorflow" in sys.modules, flush=True)
        {ending}
    """
    script(tmp_path, source)
    arguments = [*target, "--strict", "-h", "--", "two words"]
    assert outcome(command("run", *arguments, cwd=tmp_path)) == outcome(
        python(*arguments, cwd=tmp_path)
    )


def test_the_users_sitecustomize_still_runs(tmp_path):
    script(tmp_path, "mine = True", "sitecustomize.py")
    program = script(tmp_path, "import sitecustomize; print(sitecustomize.mine)")
    path = os.pathsep.join([str(ROOT), str(tmp_path)])
    assert succeeded(command("run", program, PYTHONPATH=path)).stdout == "True\n"


@pytest.mark.slow
def test_spawned_workers_are_covered_and_may_set_tensorflows_variables(tmp_path):
    source = """
        import multiprocessing, os, sys

        def work():
            assert "tensorflow" not in sys.modules
            os.environ.update(TF_CPP_MIN_LOG_LEVEL="0", TF_CPP_VMODULE="direct_session=2")
            import tensorflow.compat.v1 as tf
            with tf.Graph().as_default(), tf.Session() as session:
                print(b"nonfinite/h/" in session.run(tf.summary.histogram("h", [1.0])))
                session.run(tf.summary.histogram("h", [float("nan")]))

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start()
            worker.join()
            sys.exit(worker.exitcode)
    """
    process = succeeded(command("run", "--fraction", "nonfinite", script(tmp_path, source)))
    assert process.stdout == "False\n" and "direct_session.cc" in process.stderr
    assert "safesummary: 'h_1' is not finite" in process.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["run", "missing.py"], "cannot run missing.py: no such file"),
        (["run"], "run needs a script, or -m and a module"),
        (["run", "--fraction=no", "x"], "--fraction must be 'always' or 'nonfinite', not 'no'"),
        (
            ["run", "--stop-after", "0", "x"],
            "--stop-after must be a positive integer or None, not 0",
        ),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert _cli.main(arguments) == 2
    assert capsys.readouterr().err == f"safesummary: {message}\n"


def test_an_unknown_flag_lists_the_valid_ones():
    process = command("run", "--stritc", "train.py")
    assert process.returncode == 2 and "--keep-last-finite" in process.stderr


def test_options_come_from_the_environment():
    show = "import safesummary._core.options as o; c = o.current(); print(c.strict, c.stop_after)"
    process = python("-c", show, SAFESUMMARY_STRICT="1", SAFESUMMARY_STOP_AFTER="20")
    assert succeeded(process).stdout == "True 20\n"
    process = python("-c", "import safesummary", SAFESUMMARY_STRITC="1")
    assert "use one of SAFESUMMARY_STRICT, " in process.stderr


def test_without_tensorflow_one_line_says_what_to_install():
    hide = "import sys; sys.modules['tensorflow'] = None; from safesummary._cli import main"
    assert succeeded(python("-c", f"{hide}; main(['--help'])")).stdout.startswith("usage:")
    assert python("-c", f"{hide}; main(['demo'])").stderr == (
        "safesummary: TensorFlow is not installed; run `pip install tensorflow tensorboard`\n"
    )


def test_the_help_shows_the_script_the_values_and_the_common_options_first():
    shown = succeeded(command("run", "--help")).stdout
    assert shown.startswith("usage: safesummary run [options] script.py") and "VALUE" not in shown
    flags = [line.split()[:2] for line in shown.splitlines() if line.startswith("  --")]
    assert flags[:3] == [
        ["--watch", "check"],
        ["--bad-update", "{apply,skip,stop}"],
        ["--stop-after", "N"],
    ]

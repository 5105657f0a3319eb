"""`safesummary report`, on runs with a planted failure."""

import json
import os
import pathlib
import re

import numpy as np
import pytest
import tensorflow as tf
from pages import ROOT
from support import INF, IS_V1, NAN, command, python, succeeded, v1

import safesummary
import safesummary.v1
from safesummary import _cli

APIS = ["v1"] if IS_V1 else ["v1", "tf2", "stock tf2"]


def write_run(api, logdir, steps, content):
    """Logs `content(step)`, a dict from tag to a vector, or to a number for a scalar."""
    if api == "v1":
        with tf.Graph().as_default(), v1.Session() as session:
            inputs = {t: v1.placeholder(tf.float32, np.shape(x)) for t, x in content(0).items()}
            for tag, x in inputs.items():
                (safesummary.v1.histogram if x.shape.rank else safesummary.v1.scalar)(tag, x)
            merged = v1.summary.merge_all()
            with v1.summary.FileWriter(str(logdir), filename_suffix=f".{steps[0]}") as writer:
                for step in steps:
                    feed = {inputs[tag]: x for tag, x in content(step).items()}
                    writer.add_summary(session.run(merged, feed), step)
        return
    summary = safesummary if api == "tf2" else tf.summary
    with summary.create_file_writer(str(logdir)).as_default():
        for step in steps:
            for tag, x in content(step).items():
                (summary.histogram if np.ndim(x) else summary.scalar)(tag, x, step)


def planted(step):
    """Layer 2 grows from step 10 and is NaN at 20; the rest follow one step later."""
    late = NAN if step > 20 else 1.0
    growing = NAN if step >= 20 else 10.0 ** max(step - 10, 0)
    return {"layer1": [0, late], "layer2": [0, growing], "layer3": [0, late], "loss": late}


@pytest.fixture
def report(capsys):
    def run(path, as_json=True):
        capsys.readouterr()
        code = _cli.main(["report", str(path)] + ["--json"] * as_json)
        out, err = capsys.readouterr()
        return code, json.loads(out)["runs"] if as_json and out else out or err

    return run


@pytest.mark.parametrize("api", APIS)
def test_it_names_the_planted_layer_and_step(api, tmp_path, report):
    write_run(api, tmp_path, range(25), planted)
    code, (run,) = report(tmp_path)
    assert (code, run["verdict"], run["first_tags"]) == (1, "lasting", ["layer2"])
    assert (run["onset_step"], run["last_clean_step"]) == (20, 19)
    assert [tag["tag"] for tag in run["tags"]] == ["layer2", "layer1", "layer3", "loss"]
    assert run["tags"][0]["kinds"] == ["nan"]
    assert [entry["tag"] for entry in run["growth"]] == ["layer2"]
    assert "lower learning rate" in run["advice"]

    text = report(tmp_path, as_json=False)[1]
    assert "diverged: not finite from step 20" in text and "First logged: layer2" in text
    assert "▁▁▁▂▃▃▄▅▆▆▇█" in text and len(text.splitlines()) < 24


@pytest.mark.parametrize("api", APIS)
def test_tags_that_share_a_step_keep_the_order_of_their_records(api, tmp_path, report):
    write_run(api, tmp_path, range(9), lambda step: dict.fromkeys("ba", INF if step > 4 else 1))
    text = report(tmp_path, as_json=False)[1]
    assert "First logged: b; 1 more at that step" in text and "+Inf" in text
    assert "need not be the cause" in text


@pytest.mark.parametrize("api", APIS)
def test_each_run_of_a_tree_gets_its_own_verdict(api, tmp_path, report):
    write_run(api, tmp_path / "a" / "clean", range(20), planted)
    code, text = report(tmp_path, as_json=False)
    if api == "stock tf2":
        assert text.startswith("Run a/clean: finite up to step 19, but growing steeply\n")
    else:
        assert text.startswith("Run a/clean: clean up to step 19, but growing steeply\n")
    assert code == 0 and ("proves nothing" in " ".join(text.split())) == (api == "stock tf2")
    write_run(api, tmp_path / "b", range(22), lambda step: {"g": [1, INF if step % 7 == 0 else 2]})
    write_run(api, tmp_path / "c", range(21), planted)
    assert [run["verdict"] for run in report(tmp_path)[1]] == ["clean", "passing", "undecided"]


@pytest.mark.parametrize("api", APIS)
def test_a_restart_from_before_the_failure_clears_it(api, tmp_path, report):
    write_run(api, tmp_path, range(25), planted)
    write_run(api, tmp_path, range(15, 40), lambda step: planted(0))
    (run,) = report(tmp_path)[1]
    assert (run["verdict"], run["restarted"], run["last_step"]) == ("abandoned", True, 39)


@pytest.mark.parametrize("tail, note", [(b"", "is torn, damaged or"), (b"\0" * 99, "is corrupt")])
def test_of_a_torn_file_it_reports_what_can_be_read(tail, note, tmp_path, report):
    write_run("v1", tmp_path, range(25), planted)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9] + tail)
    code, text = report(path, as_json=False)
    assert code == 1 and "First logged: layer2" in text and note in text


@pytest.mark.parametrize(
    "file, message",
    [
        (None, "does not exist"),
        ("notes", "no event files"),
        ("tfevents", "no events could be read"),
    ],
)
def test_a_path_with_no_events_is_an_error(file, message, tmp_path, report):
    if file:
        (tmp_path / file).write_text("not events, but long enough to look like a record")
    code, text = report(tmp_path if file else tmp_path / "missing")
    assert code == 2 and message in text and text.count("\n") == 1


@pytest.mark.tf2
def test_tags_cannot_drive_the_terminal(tmp_path, report, capsys):
    write_run("tf2", tmp_path / "\x1b[2J", range(3), lambda _: {"\x1b[31m\n\u202e{0}[b]": NAN})
    assert "\x1b" not in capsys.readouterr().err
    text = report(tmp_path, as_json=False)[1]
    assert r"First logged: \x1b[31m\n\u202e{0}[b]" in text and "\x1b" not in text


def test_the_docs_name_every_key_of_the_json(tmp_path, report):
    write_run("v1", tmp_path, range(25), planted)
    pathlib.Path(tmp_path / "torn.tfevents").write_text("x")
    (run,) = report(tmp_path)[1]
    keys = {*run, *run["tags"][0], *run["growth"][0], *run["problems"][0], *run["onset"]}
    assert keys <= set(re.findall(r"`(\w+)`", (ROOT / "docs" / "report.md").read_text("utf-8")))


def test_logs_of_the_first_release_keep_their_results(report):
    """`report.json` is what 0.1.0 said of these logs, which it wrote."""
    logs = ROOT / "tests" / "fixtures" / "0.1.0"
    runs = {run["name"]: run for run in report(logs)[1]}
    then = {run["name"]: run for run in json.loads((logs / "report.json").read_text())}

    def shared(new, old):
        if isinstance(old, dict):
            return {key: shared(new[key], old[key]) for key in old}
        if isinstance(old, list) and len(old) == len(new):
            return list(map(shared, new, old))
        return new

    assert list(runs) == list(then)
    del then["abandoned"]["growth"]  # it mixed the records of the two attempts
    for name in ("clean", "lasting", "undecided", "passing", "abandoned"):
        del then[name]["advice"]
        assert shared(runs[name], then[name]) == then[name]

    # Its two traces of one XLA function wrote their steps out of order, with no restart.
    xla = runs["xla"]
    assert then["xla"]["verdict"] == "abandoned"
    assert (xla["verdict"], xla["restarted"], xla["last_step"]) == ("lasting", False, 57)
    assert (xla["onset_step"], xla["last_clean_step"]) == (50, 49)
    assert (xla["tags"][0]["nonfinite_records"], xla["tags"][0]["records"]) == (8, 58)


@pytest.mark.tf2
@pytest.mark.skipif(tf.__version__.startswith("2.10."), reason="its Keras logs no batches")
def test_keras_epochs_and_batches_are_not_compared(tmp_path, report):
    x = np.ones((40, 1), np.float32)
    x[29] = NAN
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    board = tf.keras.callbacks.TensorBoard(str(tmp_path), histogram_freq=1, update_freq="batch")
    board.write_steps_per_second = True  # or Keras 2 logs no batches without a progress bar
    model.fit(x, x, 4, 3, 0, [board], validation_data=(x, x), shuffle=False)
    train, validation = report(tmp_path)[1]
    assert train["first_tags"] == ["batch_loss"] and train["onset_step"] in (7, 8)  # by version
    assert train["last_clean_step"] == train["onset_step"] - 1
    assert {t["tag"] for t in train["tags"] if t["clock"] != "epoch"} == {"batch_loss"}
    assert (validation["onset"]["clock"], validation["onset_step"]) == ("epoch", 0)
    assert "validation: diverged: not finite from epoch 1 to" in report(tmp_path, False)[1]


def test_without_tensorflow_it_says_what_to_install(tmp_path):
    hide = "import sys; sys.modules.update(tensorflow=None, google=None)"
    process = python(
        "-c", f"{hide}; from safesummary._cli import main; exit(main(['report', '.']))"
    )
    assert process.returncode == 2 and "pip install tensorflow" in process.stderr


@pytest.mark.slow
@pytest.mark.tf2
def test_the_demo_shows_both_failures_of_stock_and_ends_with_the_report(tmp_path):
    text = succeeded(command("demo", "--logdir", tmp_path)).stdout
    assert re.search(r"Crashed at step \d+: InvalidArgumentError", text)
    assert "has edges from nan to nan" in text and "Run safesummary: diverged" in text
    assert sorted(os.listdir(tmp_path)) == ["safesummary", "stock"]

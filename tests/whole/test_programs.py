"""Whole programs in the shape of reported failures, on stock and under `safesummary run`."""

import importlib.util
import json
import os
import re
import runpy

import numpy as np
import pytest
import tensorflow as tf
from pages import ROOT
from support import Log, command, decode, needs_estimator, python, succeeded

import safesummary
from safesummary import _cli

EXAMPLES, PROGRAMS = ROOT / "examples", ROOT / "tests" / "programs"
pytestmark = pytest.mark.slow
needs_tflearn = pytest.mark.skipif(not importlib.util.find_spec("tflearn"), reason="no tflearn")


def check_logs(log, process):
    """Each histogram is finite, and has a fraction that fits it and its counts."""
    assert "safesummary: '" in process.stderr and "is not finite" in process.stderr
    records = {(step, value.tag): decode(value) for step, value in log.values()}
    fractions = []
    for (step, tag), value in records.items():
        is_v1 = hasattr(value, "bucket")
        if is_v1 or np.ndim(value) == 2:
            assert np.isfinite([value.min, value.max] if is_v1 else value).all()
            bad = sum(
                records.get((step, f"nonfinite/{tag}/{k}"), 0) for k in ("nan", "posinf", "neginf")
            )
            finite = value.num if is_v1 else value[:, 2].sum()
            assert records[step, f"nonfinite/{tag}/fraction"] == pytest.approx(bad / (bad + finite))
        elif tag.endswith("/fraction"):
            fractions.append(value)
    assert min(fractions) == 0 < max(fractions)


@pytest.mark.parametrize(
    "program, flags",
    [
        (EXAMPLES / "finetune.py", []),
        (PROGRAMS / "recurrent.py", []),
        (PROGRAMS / "batch_norm.py", []),
        pytest.param(PROGRAMS / "with_tflearn.py", [], marks=needs_tflearn),
        pytest.param(
            PROGRAMS / "with_estimator.py", ["--estimator-nan-loss=stop"], marks=needs_estimator
        ),
    ],
    ids=lambda value: getattr(value, "stem", ""),
)
def test_a_graph_program_that_crashes_on_stock_finishes(program, flags, log, stock_log):
    crash = "(Nan|Infinity) in .*[Hh]istogram"
    if "tflearn" in program.name:  # which changes TensorFlow's global state
        stock = python(program, stock_log.path)
        assert stock.returncode == 1 and re.search(crash, stock.stderr)
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match=crash):
            runpy.run_path(str(program))["train"](stock_log.path)
    process = succeeded(command("run", *flags, program, log.path))
    runs = sorted({os.path.dirname(path) for path in log.files()})
    assert runs
    for run in runs:
        check_logs(Log(run), process)


@pytest.mark.tf2
@pytest.mark.parametrize(
    "name, verdict", [("keras_fit", "lasting"), ("mixed_precision", "passing")]
)
def test_a_keras_program_writes_garbage_only_on_stock(name, verdict, log, stock_log, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))["train"](stock_log.path)
    tables = [x for x in (decode(value) for _, value in stock_log.values()) if np.ndim(x) == 2]
    assert not all(np.isfinite(table).all() for table in tables)

    check_logs(log, succeeded(command("run", "--stop-after=20", EXAMPLES / f"{name}.py", log.path)))
    for where in (log, stock_log):
        assert _cli.main(["report", where.path, "--json"]) == 1
        assert json.loads(capsys.readouterr().out)["runs"][0]["verdict"] == verdict


@pytest.mark.lenient
@pytest.mark.parametrize(
    "program, calm",
    [
        (EXAMPLES / "finetune.py", [0.01]),
        (PROGRAMS / "recurrent.py", [0.01, 1]),
        (PROGRAMS / "batch_norm.py", [0.01]),
        pytest.param(PROGRAMS / "with_estimator.py", [0.01], marks=needs_estimator),
        pytest.param(EXAMPLES / "keras_fit.py", [0.01], marks=pytest.mark.tf2),
        pytest.param(EXAMPLES / "mixed_precision.py", [1.0, 30], marks=pytest.mark.tf2),
    ],
    ids=lambda value: getattr(value, "stem", ""),
)
def test_a_clean_run_has_stocks_weights_and_summaries(program, calm, log, stock_log, said):
    train = runpy.run_path(str(program))["train"]
    expected = train(stock_log.path, *calm)
    with safesummary.install(fraction="nonfinite"):
        weights = train(log.path, *calm)
    assert [w.tobytes() for w in weights] == [w.tobytes() for w in expected]
    assert log.tags() == stock_log.tags() and said() == []
    ours, stock = (
        [x for x in each.own_bytes() if b"/sec" not in x[1]] for each in (log, stock_log)
    )
    assert ours == stock != []


@needs_tflearn
def test_a_clean_run_of_tflearn_has_stocks_weights_and_summaries(tmp_path):
    program, logs = PROGRAMS / "with_tflearn.py", [Log(tmp_path / name) for name in "ab"]
    runs = [
        python(program, logs[0].path, 0.01),
        command("run", "--fraction=nonfinite", program, logs[1].path, 0.01),
    ]
    stock, ours = ([x for x in succeeded(r).stdout.split("\n") if "weights " in x] for r in runs)
    assert ours == stock and len(ours) == 3
    assert logs[0].tags() == logs[1].tags()


@pytest.mark.tf2
def test_a_program_written_against_0_1_0_gets_the_same_results(log):
    found = json.loads(succeeded(python(PROGRAMS / "against_0_1.py", log.path)).stdout)
    found["records"] = [each for each in found["records"] if not each.startswith("!")]
    assert found == json.loads((ROOT / "tests/fixtures/0.1.0/program.json").read_text())


@pytest.mark.tf2
def test_a_program_written_against_0_2_0_gets_the_same_results(log):
    found = json.loads(succeeded(python(PROGRAMS / "against_0_2.py", log.path)).stdout)
    del found["nonfinite"]["watch/weight_norm"]  # a tag that came later
    found["records"] = [each for each in found["records"] if "watch/weight_norm" not in each]
    assert found == json.loads((ROOT / "tests/fixtures/0.2.0/program.json").read_text())


@pytest.mark.tf2
def test_a_program_written_against_0_3_0_gets_the_same_results(log):
    found = json.loads(succeeded(python(PROGRAMS / "against_0_3.py", log.path)).stdout)
    assert found == json.loads((ROOT / "tests/fixtures/0.3.0/program.json").read_text())


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_the_logs_that_a_release_wrote_of_its_program_get_the_same_report(release):
    logs = ROOT / "tests" / "fixtures" / release
    now = json.loads(safesummary.report(logs).to_json())["runs"]
    then = json.loads((logs / "report.json").read_text())
    for run in then:
        del run["advice"]
    for tag in (tag for run in now for tag in run["tags"]):
        del tag["onset_fraction"]  # a key that came later
    assert [{key: new[key] for key in old} for new, old in zip(now, then)] == then

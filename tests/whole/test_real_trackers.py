"""The real hooks of wandb, ClearML, Comet and neptune-tensorboard, with stock as the oracle."""

import importlib.util
import json
import os
import re
import socket

import pytest
from pages import ROOT
from support import Log, python, succeeded

TRACKERS = ("wandb", "clearml", "comet_ml", "neptune_tensorboard")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(importlib.util.find_spec, TRACKERS)), reason="needs trackers"),
]


def run(way, logs):
    process = succeeded(python(ROOT / "tests" / "programs" / "with_trackers.py", way, logs))
    said = [line for line in process.stderr.splitlines() if "safesummary:" in line]
    assert [line for line in said if "finite" not in line] == []
    return json.loads(process.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    logs = tmp_path_factory.mktemp("stock")
    return run("stock", logs), Log(logs)


def healthy(lines):
    return [line for line in lines if "nonfinite" not in line and "bad " not in line]


@pytest.mark.parametrize("way", ["drop-in", "install first", "install last"])
def test_trackers_hear_what_they_hear_on_stock_and_the_file_holds_it_once(way, stock, log):
    heard = run(way, log.path)
    stock_heard, stock_log = stock
    for tracker, lines in heard.items():
        expected = healthy(stock_heard[tracker])
        # The drop-in's program ends before the `fit`.
        assert healthy(lines) == (expected[: len(healthy(lines))] if way == "drop-in" else expected)
        assert len(healthy(lines)) >= (3 if tracker == "wandb" else 8)
    assert "bad weights [1.0, 3.0] 0" in heard["comet"]
    assert heard["comet"].count("nonfinite/bad loss/nan 1.0 3") == 1
    assert heard["clearml"].count("nonfinite_bad loss nan 3 1.0") == 1
    assert heard["neptune"].count("tb/scalar/nonfinite/bad loss/nan 1.0") == 1
    for tag in ("reward", "weights", "note", "traced", "by hand"):
        assert log.steps(tag) == stock_log.steps(tag)
    assert len(log.files()) == len(heard["wandb"])
    # wandb's reader takes a file if its name has a time and this host's name in these places.
    accepted = re.compile(rf"tfevents\.(\d+)\.{re.escape(socket.gethostname())}\b")
    assert all(accepted.search(os.path.basename(path)) for path in log.files() + stock_log.files())

"""What a process loses if it ends with no exit handler, and the exit itself."""

import time

import pytest
from support import Log, in_mode, python, succeeded

import safesummary
from safesummary._live import event_file


@pytest.mark.tf2
@pytest.mark.parametrize(
    "mode, per_call", [("eager", 1), ("function", 1), ("function", 30), ("xla", 1), ("xla", 30)]
)
def test_the_disk_is_never_further_behind_than_a_count(mode, per_call, log, monkeypatch):
    write = event_file.EventFile._write
    stored = []

    def slowly(file, records):
        count = len(records)
        time.sleep(0.01)
        error = write(file, records)
        stored.append(count)
        return error

    monkeypatch.setattr(event_file.EventFile, "_write", slowly)
    body = in_mode(mode, lambda: [safesummary.scalar(f"s{n}", 1.0, 0) for n in range(per_call)])
    behind = []
    with safesummary.create_file_writer(log.path, max_queue=10).as_default():
        for calls in range(1, 80):
            body()
            behind.append(calls * per_call - sum(stored))
    assert max(behind) <= 20 + (0 if mode == "eager" else 2 * per_call)
    assert len(log.steps("s0")) == 79


@pytest.mark.slow
@pytest.mark.tf2
def test_a_pools_worker_loses_no_more_than_on_stock(tmp_path):
    source = f"""
import multiprocessing, safesummary, tensorflow as tf
def trial(name):
    summary = safesummary if name == "ours" else tf.summary
    summary.create_file_writer({str(tmp_path)!r} + "/" + name).set_as_default()
    for step in range(105):
        summary.scalar("loss", 1.0, step=step)
for name in ("ours", "stock"):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(trial, [name])
"""
    succeeded(python("-c", source))
    for name in ("ours", "stock"):
        assert Log(tmp_path / name).steps("loss")[:95] == list(range(95))


def test_the_exit_does_not_hang_once_the_threads_have_ended(log):
    """Python 3.7 can wait for ever on a queue that was just emptied, if the timeout is 0."""
    source = f"""
import atexit, faulthandler
def finish():
    faulthandler.dump_traceback_later(30, exit=True)
    for step in range(300):
        writer.add_summary(summary.Summary(value=[{{"tag": "x", "simple_value": 1}}]), step)
        writer.flush()
atexit.register(finish)
import safesummary.v1 as summary
writer = summary.FileWriter({log.path!r})
"""
    succeeded(python("-c", source))
    assert log.steps("x") == list(range(300))

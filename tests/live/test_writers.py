"""Writers on a disk that fills up, disappears or was never there."""

import concurrent.futures
import contextlib
import gc
import os
import pathlib
import resource
import shutil
import signal
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from support import IS_V1, NAN, Log, in_mode, python, succeeded, v1

import safesummary
import safesummary.v1
from safesummary._live import relay, sink
from safesummary._tf import summaries

pytestmark = pytest.mark.lenient

MODES = ["session"] if IS_V1 else ["session", "eager", "function", "xla"]


@contextlib.contextmanager
def full_disk(size):
    """No file of this process can grow past `size`. Python ignores the signal for that."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def said(capsys):
    """In memory, because the size limit also holds for a file that captures standard error."""
    return lambda: [line for line in capsys.readouterr().err.splitlines() if "safesummary:" in line]


@pytest.fixture(autouse=True)
def in_graph_mode_for_sessions(request):
    """A v1 writer refuses to be made while executing eagerly."""
    mode = getattr(getattr(request.node, "callspec", None), "params", {}).get("mode")
    is_v1 = mode == "session" or "v1" in request.node.name
    with tf.Graph().as_default() if is_v1 else contextlib.nullcontext():
        yield


def collect_writers():
    gc.collect()


@pytest.fixture(autouse=True)
def leave_no_writer_behind():
    """It would speak up in a later test, about a directory that has been removed."""
    yield
    if not IS_V1:
        summaries.state().writer = None
    collect_writers()


class Trainer:
    """Counts its steps in a variable, and logs the scalar "loss" at each."""

    def __init__(self, mode, logdir, ours=True, **options):
        self.applied = 0
        if mode == "session":
            self.writer = (safesummary.v1 if ours else v1.summary).FileWriter(logdir, **options)
            self.step = self._add_summary
            return
        summary = safesummary if ours else tf.summary
        self.writer = summary.create_file_writer(logdir, **options)
        self.writer.set_as_default()
        self.applied = tf.Variable(0, dtype=tf.int64)

        def step():
            summary.scalar("loss", 1.0, self.applied.assign_add(1) - 1)

        self.step = in_mode(mode, step)

    def _add_summary(self):
        value = v1.Summary.Value(tag="loss", simple_value=1)
        self.writer.add_summary(v1.Summary(value=[value]), self.applied)
        self.applied += 1

    def run(self, steps, flush_every=7):
        for index in range(steps):
            self.step()
            if index % flush_every == 0:
                self.writer.flush()
        self.writer.flush()


@pytest.mark.parametrize("way", ["drop-in", "install"])
@pytest.mark.parametrize("mode", MODES)
def test_a_full_disk_costs_no_step_and_logging_resumes_in_a_new_file(mode, way, log, said):
    if way == "install":
        safesummary.install()
    trainer = Trainer(mode, log.path, ours=way == "drop-in")
    trainer.run(5)
    with full_disk(1500):
        trainer.run(100)
    trainer.run(20)
    trainer.writer.close()

    assert int(trainer.applied) == 125
    assert log.steps("loss") == list(range(125)) and len(log.files()) > 1
    assert not safesummary.status().dropped
    (line,) = said()
    assert f"'{log.path}' (test_writers.py:" in line and "resumes in a new file" in line


@pytest.mark.tf2
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_stock_and_strict_raise_on_a_full_disk(mode, strict, log, request):
    request.addfinalizer(lambda: safesummary.configure(strict=False))
    safesummary.configure(strict=strict)
    trainer = Trainer(mode, log.path, ours=strict)
    with pytest.raises(tf.errors.OpError, match="too large"), full_disk(1500):
        trainer.run(100)


@pytest.mark.parametrize("mode", MODES)
def test_a_disk_that_is_full_from_the_start_leaves_no_empty_files(mode, log):
    with full_disk(0):
        trainer = Trainer(mode, log.path)
        trainer.run(30)
    trainer.run(1)
    assert log.steps("loss") == list(range(31)) and len(log.files()) == 1


@pytest.mark.parametrize("mode", MODES)
def test_an_unwritable_directory_is_used_once_it_can_be(mode, tmp_path, said):
    blocker, log = tmp_path / "file", Log(tmp_path / "file" / "logs")
    blocker.touch()
    with pytest.raises(tf.errors.OpError):
        Trainer(mode, log.path, ours=False)
    trainer = Trainer(mode, log.path)
    trainer.run(10)
    blocker.unlink()
    trainer.run(10)
    assert log.steps("loss") == list(range(20)) and len(said()) == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_deleted_directory_is_made_again(mode, log, said):
    trainer = Trainer(mode, pathlib.Path(log.path))
    trainer.run(10)
    shutil.rmtree(log.path)
    trainer.run(10)
    assert log.steps("loss") == list(range(10, 20)) and len(said()) == 1
    assert safesummary.status().dropped == {"writer": 10}


@pytest.mark.parametrize("mode", MODES)
def test_the_backlog_is_bounded_and_what_leaves_it_is_counted(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "BACKLOG_BYTES", 2000)
    blocker, log = tmp_path / "file", Log(tmp_path / "file" / "logs")
    blocker.touch()
    trainer = Trainer(mode, log.path)
    trainer.run(500)
    blocker.unlink()
    trainer.writer.close()
    assert log.steps("loss")[-1] == 499 and len(log.values()) < 100
    dropped = safesummary.status().dropped["writer"]
    assert len(log.steps("loss")) + dropped == 500


@pytest.mark.tf2
@pytest.mark.parametrize("fate", ["closed", "collected"])
def test_a_traced_function_outlives_its_writer(fate, log, stock_log, said):
    def run(summary, where):
        writers = [summary.create_file_writer(where.path)]

        @tf.function(autograph=False)
        def step(number):
            with writers[0].as_default():
                summary.scalar("loss", 1.0, number)

        step(np.int64(0))
        writers[0].close() if fate == "closed" else writers.clear()
        collect_writers()
        step(np.int64(1))

    with pytest.raises(tf.errors.NotFoundError):
        run(tf.summary, stock_log)
    run(safesummary, log)
    assert log.steps("loss") == [0, 1]
    (line,) = said()
    assert "closed or garbage-collected" in line


@pytest.mark.parametrize("mode", MODES)
def test_a_closed_writer_can_be_written_to_flushed_and_closed(mode, log, said):
    trainer = Trainer(mode, log.path)
    trainer.run(1)
    trainer.writer.close()
    trainer.run(2)
    trainer.writer.close()
    assert log.steps("loss")[0] == 0 and len(said()) == 1


@pytest.mark.tf2
@pytest.mark.parametrize("logdir", [None, 3])
def test_a_logdir_that_is_no_path_logs_nothing(logdir, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with safesummary.create_file_writer(logdir).as_default():
        safesummary.scalar("loss", 1.0, 0)
    assert len(said()) == 1


@pytest.mark.parametrize("mode", MODES)
def test_points_reach_the_disk_without_a_flush(mode, log):
    trainer = Trainer(mode, log.path)
    for _ in range(3):
        trainer.step()
    deadline = time.monotonic() + 60
    while len(log.steps("loss")) < 3 and time.monotonic() < deadline:
        time.sleep(0.2)
    assert log.steps("loss") == [0, 1, 2]


@pytest.mark.tf2
def test_a_flush_inside_a_function_follows_its_writes(log):
    writer = safesummary.create_file_writer(log.path, max_queue=1000)

    @tf.function
    def epoch():
        with writer.as_default():
            for step in tf.range(3, dtype=tf.int64):
                safesummary.histogram("h", tf.random.normal([5000]), step)
            safesummary.flush()

    epoch()
    assert log.steps("while/h") == [0, 1, 2]


@pytest.mark.slow
def test_a_v1_writer_is_flushed_at_exit(log):
    source = f"""
import safesummary.v1 as summary
writer = summary.FileWriter({log.path!r}, flush_secs=999, max_queue=9999)
writer.add_summary(summary.Summary(value=[summary.Summary.Value(tag="x", simple_value=1)]), 4)
"""
    succeeded(python("-c", source))
    assert log["x"] == {4: 1}


@pytest.mark.slow
def test_a_forked_worker_flushes_its_own_writer_and_not_its_parents(log):
    source = f"""
import glob, os, sys, time
import safesummary.v1 as summary
def write(tag):
    writer = summary.FileWriter({log.path!r} + "/" + tag)
    writer.add_summary(summary.Summary(value=[summary.Summary.Value(tag=tag, simple_value=1)]), 4)
    return writer
parent = write("parent")
if os.fork() == 0:
    child = write("child")
    while b"child" not in open(glob.glob(child.get_logdir() + "/*")[0], "rb").read():
        time.sleep(0.1)
    sys.exit()
os.wait()
"""
    succeeded(python("-c", source))
    assert log.steps("parent") == log.steps("child") == [4]


def test_a_v1_writer_skips_what_is_no_summary(log, said):
    with safesummary.v1.FileWriter(log.path) as writer:
        writer.add_summary(None)
        writer.add_summary(b"\xff\xff")
    assert safesummary.status().dropped == {"add_summary": 2} and len(said()) == 1


@pytest.mark.tf2
@pytest.mark.parametrize("healthy", [True, False])
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.slow
def test_eight_threads_lose_nothing(mode, healthy, tmp_path, said):
    blocker, log = tmp_path / "file", Log(tmp_path / "file" / "logs")
    if not healthy:
        blocker.touch()
    writer = safesummary.create_file_writer(log.path)
    if not healthy:
        blocker.unlink()
    body = in_mode(mode, lambda step: safesummary.histogram("h", [1.0, NAN], step))

    def work(thread):
        with writer.as_default():
            for step in range(thread, 800, 8):
                body(tf.constant(step, tf.int64))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert sorted(log.steps("h")) == sorted(log.steps("nonfinite/h/nan")) == list(range(800))
    assert safesummary.status().nonfinite["h"].records == 800 and len(said()) == 2 - healthy


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("move", ["chdir", "rename"])
def test_a_run_stays_whole_when_the_program_or_its_directory_moves(
    move, mode, tmp_path, monkeypatch, said
):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    trainer = Trainer(mode, "logs")
    trainer.run(5)
    os.chdir("other") if move == "chdir" else os.rename("logs", "other/renamed")
    trainer.run(20)
    (path,) = Log(tmp_path).files()
    assert Log(tmp_path).steps("loss") == list(range(25)) and said() == []
    assert ("renamed" in path) == (move == "rename")


@pytest.mark.parametrize("mode", MODES)
def test_a_file_that_a_sync_tool_replaces_is_followed_by_a_new_one(mode, log, said, tmp_path):
    trainer = Trainer(mode, log.path)
    trainer.run(5)
    shutil.copy(*log.files(), tmp_path / "copy")
    trainer.run(2)
    os.rename(tmp_path / "copy", *log.files())
    trainer.run(5)
    assert log.steps("loss") == [*range(5), *range(7, 12)]
    assert safesummary.status().dropped == {"writer": 2}
    (line,) = said()
    assert line.endswith(
        "cannot write events (the event file was deleted or replaced); "
        "training goes on, and logging resumes in a new file when the fault clears."
    )


@pytest.mark.tf2
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_a_dropped_writer_closes_at_once(mode, tmp_path, said):
    step = in_mode(mode, lambda: safesummary.scalar("s", 1.0, 0))
    before = len(os.listdir("/dev/fd"))
    for number in range(20):
        with safesummary.create_file_writer(tmp_path / str(number)).as_default():
            step()
        assert len(os.listdir("/dev/fd")) <= before
        assert Log(tmp_path).steps("s") == [0]
        shutil.rmtree(tmp_path / str(number))
    assert said() == [] and not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.tf2
def test_a_forked_child_neither_hangs_nor_repeats_its_parent(log):
    source = f"""
import os, signal, sys, threading
import safesummary
writer = safesummary.create_file_writer({log.path!r})
writer.set_as_default()
safesummary.scalar("parent", float("nan"), 0)
forking, statuses = True, []
def flush_meanwhile():
    while forking:
        safesummary._live.log_text(safesummary._live.sinks()[0], "busy", "", 0), writer.flush()
threading.Thread(target=flush_meanwhile).start()
for step in range(5):
    if os.fork() == 0:
        signal.alarm(60)
        safesummary.scalar("child", 1.0, step)
        sys.exit() if step == 0 else os._exit(0)
    statuses.append(os.wait()[1])
forking = False
assert statuses == [0] * 5, statuses
"""
    assert succeeded(python("-c", source)).stderr.count("this run logged") == 1
    assert log.steps("child") == list(range(5)) and log.steps("nonfinite/parent/nan") == [0]


def during_the_next_write(monkeypatch, action):
    actions, write = [action], tf.io.TFRecordWriter.write

    def interrupted(file, event):
        while actions:
            actions.pop()()
        write(file, event)

    monkeypatch.setattr(tf.io.TFRecordWriter, "write", interrupted)


@pytest.mark.tf2
def test_a_signal_handler_may_log_and_flush_in_the_middle_of_a_flush(log, monkeypatch):
    writer, entered = safesummary.create_file_writer(log.path, 0), threading.Event()

    def handler(*_):
        entered.set()
        safesummary.scalar("s", 1.0, 1), writer.flush()

    before = signal.signal(signal.SIGUSR1, handler)
    with writer.as_default():
        interrupt = lambda: (os.kill(os.getpid(), signal.SIGUSR1), entered.wait(60))  # noqa: E731
        during_the_next_write(monkeypatch, interrupt)
        safesummary.scalar("s", 1.0, 0)
        assert log.steps("s") == [0, 1]
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.tf2
@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_a_stalled_disk_holds_up_only_its_own_writer(mode, log, stock_log, monkeypatch):
    slow, other = (safesummary.create_file_writer(each.path, 0) for each in (log, stock_log))
    body, seen = in_mode(mode, lambda: safesummary.scalar("s", 1.0, 0)), []

    def log_elsewhere():
        with other.as_default():
            body()
        seen.append((stock_log.steps("s"), safesummary.status()))

    def stall():
        thread = threading.Thread(target=log_elsewhere)
        thread.start(), thread.join(60)
        seen.append(log.steps("s"))

    with slow.as_default():
        during_the_next_write(monkeypatch, stall)
        body()
    assert seen == [([0], safesummary.Status({}, {})), []] and log.steps("s") == [0]


def test_v1_writers_that_are_never_closed_leave_the_program_its_file_descriptors(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = len(os.listdir("/dev/fd")) + 40
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        trainers = [Trainer("session", tmp_path / str(number)) for number in range(most)]
        trainers[0].run(2)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert Log(tmp_path / "0").steps("loss") == [0, 1] and not safesummary.status().dropped


def test_a_v1_writer_takes_a_variable_as_its_step_or_says_why_not(log, said):
    summary = v1.Summary(value=[v1.Summary.Value(tag="loss", simple_value=1)])
    step = v1.Variable(7)
    with safesummary.v1.FileWriter(log.path) as writer:
        writer.add_summary(summary, step)
        with v1.Session():
            step.initializer.run()
            writer.add_summary(summary, step)
        writer.add_summary(v1.summary.scalar("s", 1.0))
    assert log.steps("loss") == [7]
    assert [line.split("): ")[1] for line in said()] == [
        "the step is not a number, so pass session.run(step); skipped it.",
        "got a tensor, not a Summary: run it in the Session first; skipped it.",
    ]


@pytest.mark.tf2
def test_what_stock_writes_to_our_writer_takes_bounded_memory(log, monkeypatch):
    monkeypatch.setattr(relay, "SPOOL_BYTES", 500)
    with safesummary.create_file_writer(log.path).as_default() as writer:
        for step in range(100):
            tf.summary.scalar("s", 1.0, step)
    assert log.steps("s") == list(range(100))
    assert tf.io.gfile.stat(writer._safesummary_sink._relay._path).length < 1000

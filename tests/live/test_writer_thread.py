"""What the program sees of the thread that writes: its waits, its errors, Ctrl-C and the exit."""

import functools
import logging
import signal
import threading
import time

import pytest
import tensorflow as tf
from support import NAN, Log, in_mode, python, record, succeeded

import safesummary
from safesummary._core.guard import Fault
from safesummary._live import ring, writer_thread

MODES = ["eager", "function", "xla"]


@pytest.fixture
def hold():
    """Keeps the writer thread in a job, until the event that this gives is set."""
    release = threading.Event()

    def begin():
        begun = threading.Event()
        writer_thread.hand_over(lambda: (begun.set(), release.wait(60)), [])
        begun.wait(60)
        return release

    yield begin
    release.set()


def stepper(mode, value=1.0, buckets=None):
    body = in_mode(mode, lambda step: safesummary.histogram("h", [value], step, buckets))
    return lambda step: body(tf.constant(step, tf.int64))


@pytest.mark.tf2
@pytest.mark.parametrize("mode", MODES)
def test_a_call_returns_before_its_record_is_made(mode, log, hold, monkeypatch):
    monkeypatch.setattr("safesummary._live.worker.BEHIND_SECONDS", 60)
    step = stepper(mode)
    with safesummary.create_file_writer(log.path, 5).as_default():
        step(0)
        release = hold()
        for number in range(1, 9):
            step(number)
        assert set(log.steps("h")) <= {0}
        release.set()
    assert log.steps("h") == list(range(9))


@pytest.mark.tf2
@pytest.mark.parametrize("mode", MODES)
def test_a_thread_that_falls_behind_slows_the_loop_and_costs_no_record(
    mode, log, hold, monkeypatch
):
    monkeypatch.setattr("safesummary._live.worker.BEHIND_SECONDS", 60)
    monkeypatch.setattr(writer_thread, "QUEUE_BYTES", 20 * writer_thread.JOB_BYTES)
    step, done = stepper(mode, buckets=ring.ROWS * ring.WIDTH // 25), []

    def train():
        with writer.as_default():
            for number in range(1, 40):
                step(number), done.append(number)

    writer = safesummary.create_file_writer(log.path)
    with writer.as_default():
        step(0)
    release, thread = hold(), threading.Thread(target=train)
    thread.start(), thread.join(1)
    assert len(done) < 25
    release.set(), thread.join()
    assert log.steps("h") == list(range(40))


@pytest.mark.tf2
@pytest.mark.parametrize("mode", ["function", "xla"])
def test_a_verdict_stops_only_its_own_run(mode, tmp_path):
    safesummary.configure(stop_after=3)
    dead, healthy = (safesummary.create_file_writer(tmp_path / x) for x in ("dead", "healthy"))
    steps = stepper(mode, NAN), stepper(mode)
    for writer, step in zip((dead, healthy), steps):
        with writer.as_default():
            step(0), step(1), step(2)
    with dead.as_default(), pytest.raises(safesummary.Diverged) as caught:
        steps[1](3)
    assert caught.value.run == str(tmp_path / "dead")


@pytest.mark.tf2
def test_an_error_under_strict_waits_for_its_own_writer_and_hides_nothing(tmp_path):
    safesummary.configure(strict=True)
    own, other = (safesummary.create_file_writer(tmp_path / x) for x in ("own", "other"))

    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([None])])
    def step(x):
        safesummary.scalar("accuracy", x, 0), safesummary.scalar("loss", x[0], 0)

    own.set_as_default()
    step([NAN, 2.0])
    assert list(safesummary.status().nonfinite) == ["loss"]
    other.flush()
    with pytest.raises(ValueError, match="a scalar needs exactly one value"):
        own.flush()
    own.flush()
    assert Log(tmp_path / "own").fractions("loss") == {0: 1}


class Preempted(TimeoutError):
    pass


def plain_handler(*_):
    raise Preempted


def forgetful_handler(number, frame):
    del number, frame
    raise Preempted


def one_time_handler(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise ValueError("pre-empted")


@pytest.mark.tf2
@pytest.mark.parametrize(
    "handler", [plain_handler, functools.partial(forgetful_handler), one_time_handler]
)
def test_what_a_signal_handler_raises_reaches_the_program(handler, log, monkeypatch):
    def interrupted(*args, **kwargs):
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(5)

    before = signal.signal(signal.SIGUSR1, handler)
    with safesummary.create_file_writer(log.path).as_default():
        monkeypatch.setattr("safesummary._tf.tf.convert_to_tensor", interrupted)
        with pytest.raises(ValueError if handler is one_time_handler else Preempted):
            safesummary.histogram("h", [1.0], 0)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.slow
@pytest.mark.tf2
def test_logging_and_the_exit_survive_ctrl_c_at_any_instant(log):
    source = f"""
import atexit, random, signal, sys
def last_words():
    safesummary.scalar("at exit", 1.0, 0)
    tf.function(lambda: safesummary.scalar("at exit", 1.0, 1), jit_compile=True)()
atexit.register(last_words)
import safesummary, tensorflow as tf
def interrupt(*_):
    fired.append(1)
    raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
sys.unraisablehook = lambda _: None
writer, value = safesummary.create_file_writer({log.path!r}), tf.constant(1.0)
writer.set_as_default()
safesummary.scalar("loss", value, 0)
for _ in range(1000):
    try:
        fired = []
        signal.setitimer(signal.ITIMER_REAL, 0.001 + random.random() / 1000)
        while not fired:
            safesummary.scalar("loss", value, 1), random.random() < 0.3 and writer.flush()
    except KeyboardInterrupt:
        pass
safesummary.scalar("afterwards", value, 0)
"""
    assert "safesummary:" not in succeeded(python("-c", source)).stderr
    assert log.steps("afterwards") == [0] and log.steps("at exit") == [0, 1]
    assert len(log.steps("loss")) == len(log.steps("nonfinite/loss/fraction"))


@pytest.mark.slow
def test_what_a_v1_program_logs_in_its_own_exit_handler_is_kept(log):
    source = f"""
import atexit
def finish():
    writer.add_summary(summary.Summary(value=[summary.Summary.Value(tag="x", simple_value=1)]), 9)
    writer.close()
atexit.register(finish)
import safesummary.v1 as summary
writer = summary.FileWriter({log.path!r})
"""
    assert "safesummary:" not in succeeded(python("-c", source)).stderr
    assert log["x"] == {9: 1} and len(log.files()) == 1


@pytest.mark.tf2
def test_a_function_that_ended_a_dead_run_can_go_on_in_a_healthy_one(tmp_path):
    safesummary.configure(stop_after=2)
    step = in_mode("function", lambda x: safesummary.scalar("loss", x, 0))
    for name, value in (("dead", NAN), ("healthy", 1.0)):
        with safesummary.create_file_writer(tmp_path / name).as_default():
            step(tf.constant(value)), step(tf.constant(value))
    assert Log(tmp_path / "healthy").steps("loss") == [0, 0]


@pytest.mark.tf2
def test_a_log_handler_may_write_summaries_while_the_thread_has_a_warning(log, request):
    writer, step, seen = safesummary.create_file_writer(log.path), stepper("function", NAN), []

    class ToTensorBoard(logging.Handler):
        def emit(self, record):
            with writer.as_default():
                step(0), safesummary.text("log", record.getMessage(), 0)
            seen.append(record.name)

    handler = ToTensorBoard()
    handler.addFilter(lambda record: record.name != "tensorflow")
    logging.getLogger().addHandler(handler)
    request.addfinalizer(lambda: logging.getLogger().removeHandler(handler))
    logging.getLogger("program").warning("a step")
    deadline = time.monotonic() + 60
    while len(seen) < 2 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert seen == ["program", "safesummary"] and log.steps("log") == [0, 0]


@pytest.mark.tf2
def test_the_programs_numpy_function_sees_fresh_thread_state_as_on_stock(log):
    local = threading.local()
    carried_over = []

    def own():
        carried_over.append(hasattr(local, "was_here"))
        local.was_here = True
        return True

    def body():
        safesummary.scalar("s", 1.0, 0)
        tf.numpy_function(own, [], tf.bool)

    function = in_mode("function", body)
    record(log, "eager", lambda: [function() for _ in range(30)])
    assert carried_over == [False] * 30


@pytest.mark.tf2
@pytest.mark.lenient
@pytest.mark.swallows
def test_a_ring_that_cannot_be_read_costs_no_other_its_records(log, monkeypatch):
    class Broken:
        def take_frames(self, limit):
            raise Fault("xla", "its device is gone")

        def running_calls(self):
            return []

    step = stepper("xla")
    with safesummary.create_file_writer(log.path).as_default():
        step(0)
        monkeypatch.setitem(ring._rings, ("broken", 0), Broken())
        step(1)
    assert log.steps("h") == [0, 1]


@pytest.mark.tf2
def test_eager_calls_do_not_wait_for_the_compiled_call_of_another_thread(log, hold, monkeypatch):
    monkeypatch.setattr(ring, "running", lambda: [(None, ring.CompiledCall(*[set()] * 7))])
    with safesummary.create_file_writer(log.path).as_default():
        release = hold()  # as the writer thread is while it reads that call's ring
        for step in range(50):
            safesummary.scalar("s", 1.0, step)
        assert log.steps("s") == []
        release.set()
    assert log.steps("s") == list(range(50))

"""Code that has wrapped a place on stock's way is still called as stock would call it."""

import functools
import importlib
import queue
import threading

import numpy as np
import pytest
import tensorflow as tf
from support import NAN, Log, in_mode, parse, record, run_v1, v1
from tensorflow.python.ops import gen_logging_ops, gen_summary_ops, summary_ops_v2
from tensorflow.python.summary.writer import writer as writer_v1

import safesummary
import safesummary.v1
from safesummary._api import trackers
from safesummary._live import relay

tf2 = pytest.mark.tf2
WAYS = ["drop-in", "install first", "install last"]


@pytest.fixture
def wrap(monkeypatch):
    """Wraps an attribute, and gives the list that gets what `note` makes of each call."""

    def wrap(owner, name, note):
        original = getattr(owner, name)
        heard = []

        def wrapper(*args, **kwargs):
            heard.append(note(*args, **kwargs))
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, wrapper)
        return heard

    return wrap


def set_up(way, wrapping, drop_in=safesummary, stock=tf.summary):
    """Gives the API to log with, and the result of `wrapping`."""
    if way == "install first":
        safesummary.install()
    heard = wrapping()
    if way == "install last":
        safesummary.install()
    return drop_in if way == "drop-in" else stock, heard


def written(writer, step, tensor, tag, *_, **__):
    return tag, int(step), np.asarray(tensor).tolist()


def given(name, data, step=None, **_):
    return name, step, np.asarray(data).tolist()


def broken(*_, **__):
    raise ConnectionError("the service is down")


def own(heard):
    return [each for each in heard if not each[0].startswith("nonfinite/")]


def every_kind(summary):
    with tf.name_scope("scope"):
        summary.scalar("s", 0.1, step=1)
    summary.histogram("h", [1.0, 2.0], step=2, buckets=2)
    summary.text("t", "words", step=3)
    summary.image("i", np.zeros([1, 2, 2, 1], "f"), step=4)
    summary.write("w", lambda: tf.constant([1, 2]), step=5)
    with summary.record_if(False):
        summary.scalar("unrecorded", 1.0, step=6)


@tf2
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("place", ["op", "function"])
def test_a_wrapper_hears_what_it_hears_on_stock(place, way, wrap, log, stock_log):
    def wrapping():
        if place == "op":
            return wrap(gen_summary_ops, "write_summary", written)
        return wrap(tf.summary, "scalar", given)

    summary, heard = set_up(way, wrapping)
    record(log, "eager", lambda: every_kind(summary), summary=summary)
    with_us = list(heard)
    heard.clear()
    safesummary.uninstall()
    record(stock_log, "eager", lambda: every_kind(tf.summary), summary=tf.summary)
    assert own(with_us) == heard and len(heard) == (5 if place == "op" else 2)
    assert with_us.count(("nonfinite/scope/s/fraction", 1, 0)) == 1
    assert log.own_bytes() == stock_log.own_bytes() and log.fractions("h") == {2: 0}
    assert len(log.files()) == 1


@tf2
@pytest.mark.parametrize("writer_api", [safesummary, tf.summary])
def test_it_gets_the_masked_values_and_the_counts(writer_api, wrap, log, said):
    heard = wrap(gen_summary_ops, "write_summary", written)

    def body():
        safesummary.histogram("h", [[1.0, NAN], [3.0, 3.0]], 0, buckets=2)
        safesummary.scalar("s", NAN, 0)
        safesummary.scalar("mended", [2.0], tf.constant(0, tf.int32))

    record(log, "eager", body, summary=writer_api)
    assert own(heard) == [("h", 0, [[1, 2, 1], [2, 3, 2]]), ("mended", 0, 2)]
    assert ("nonfinite/h/fraction", 0, 0.25) in heard and ("nonfinite/s/nan", 0, 1) in heard
    assert [value.tag for _, value in log.values()] == [tag for tag, _, _ in heard]
    assert log.steps("!nonfinite/onset") == [0]
    assert not [line for line in said() if "wrapped" in line]


@tf2
def test_a_writer_is_known_by_the_handle_that_it_was_made_with(wrap, tmp_path):
    def made(handle, *, logdir, **_):
        return id(handle), logdir.numpy().decode()

    directories = wrap(gen_summary_ops, "create_summary_file_writer", made)
    handles = wrap(gen_summary_ops, "write_summary", lambda handle, *_, **__: id(handle))
    paths = [str(tmp_path / name) for name in ("train", "test")]
    writers = [safesummary.create_file_writer(path) for path in paths]
    for writer in writers:
        with writer.as_default():
            safesummary.scalar("s", 1.0, 0)
            safesummary.graph(tf.Graph())
            tf.summary.scalar("from a library", 1.0, 0)
    assert [path for _, path in directories] == paths
    assert [dict(directories)[handle] for handle in handles] == paths[:1] * 3 + paths[1:] * 3
    for log in map(Log, paths):
        assert len(log.files()) == 1 and log.steps("s") == log.steps("from a library") == [0]


@tf2
def test_the_repeated_events_take_no_more_memory_as_the_run_goes_on(wrap, log, monkeypatch):
    monkeypatch.setattr(relay, "SPOOL_BYTES", 1000)
    before = set(tf.io.gfile.glob("ram://safesummary-*/events*"))
    heard = wrap(gen_summary_ops, "write_summary", written)
    with safesummary.create_file_writer(log.path).as_default():
        for step in range(100):
            safesummary.scalar("s", 1.0, step)
        (path,) = set(tf.io.gfile.glob("ram://safesummary-*/events*")) - before
        assert tf.io.gfile.stat(path).length < 2000 and len(heard) == 200


@tf2
@pytest.mark.parametrize("mode", ["function", "xla"])
def test_in_a_function_it_is_called_by_the_trace_and_adds_no_work(mode, wrap, log):
    functions = wrap(tf.summary, "histogram", lambda name, *_: name)
    ops = wrap(gen_summary_ops, "write_summary", lambda *args, **_: args[3])

    def body(x):
        with tf.name_scope("scope"):
            safesummary.histogram("h", x, 0)

    function = in_mode(mode, body)
    writer = safesummary.create_file_writer(log.path)
    with writer.as_default():
        function(tf.ones([2]))
        function(tf.ones([2]))
        assert "WriteSummary" not in str(
            function.get_concrete_function(tf.ones([2])).graph.as_graph_def()
        )
    assert functions == ["h"] and ops == ["scope/h"] and log.steps("scope/h") == [0, 0]


@tf2
def test_the_ops_that_a_wrapper_adds_to_a_function_do_run(wrap, log):
    heard = []

    def add_op(writer, step, tensor, *_, **__):
        tf.numpy_function(lambda x: heard.append(float(x)), [tensor], [])

    wrap(gen_summary_ops, "write_summary", add_op)
    function = in_mode("function", lambda x: safesummary.scalar("s", x, 0))
    record(log, "eager", lambda: [function(tf.constant(x)) for x in (1.0, 2.0)])
    assert heard == [1, 2] and log.steps("s") == [0, 0]


@tf2
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_the_programs_own_callables_are_called_once(mode, wrap, log):
    heard = tf.Variable(0)
    wrap(gen_summary_ops, "write_summary", lambda *_, **__: heard.assign_add(1))
    conditions = tf.Variable(0)
    values = tf.Variable(0)

    def body():
        with safesummary.record_if(lambda: conditions.assign_add(1) % 2 == 0):
            safesummary.write("w", lambda: values.assign_add(1), step=0)

    function = in_mode(mode, body)
    record(log, "eager", lambda: [function() for _ in range(4)])
    assert [int(count) for count in (conditions, values, heard)] == [4, 2, 2]
    assert log.steps("w") == [0, 0]


@tf2
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_what_a_wrapper_itself_logs_is_written(mode, wrap, log):
    def add_mean(name, data, step):
        tf.summary.scalar(f"{name}/mean", tf.reduce_mean(data), step)

    wrap(tf.summary, "histogram", add_mean)
    record(log, mode, lambda x: safesummary.histogram("h", x, 0), [1.0, 3.0])
    assert log.steps("h") == log.steps("h/mean") == [0] and log["h/mean"][0] == 2


@tf2
@pytest.mark.parametrize("writer_api", [safesummary, tf.summary])
def test_a_wrapper_that_fails_after_the_write_doubles_nothing(writer_api, monkeypatch, log):
    write = gen_summary_ops.write_summary
    monkeypatch.setattr(gen_summary_ops, "write_summary", lambda *a, **k: broken(write(*a, **k)))
    record(log, "eager", lambda: safesummary.scalar("s", 1.0, 0), summary=writer_api)
    assert log.steps("s") == log.steps("nonfinite/s/fraction") == [0]


@tf2
def test_a_wrapper_that_holds_a_lock_is_not_entered_from_inside_itself(monkeypatch, log):
    monkeypatch.setattr(trackers, "_from_outside", trackers._FromOutside())
    safesummary.install()
    scalar = tf.summary.scalar
    lock = threading.Lock()
    heard = queue.Queue()

    def locking(name, data, step):
        with lock:
            heard.put(name)
            return scalar(name, data, step=step)

    monkeypatch.setattr(tf.summary, "scalar", locking)
    with tf.summary.create_file_writer(log.path).as_default():
        tf.summary.scalar("s", 1.0, 0)
        assert [heard.get(timeout=30) for _ in range(2)] == ["s", "nonfinite/s/fraction"]
    assert log.steps("s") == log.steps("nonfinite/s/fraction") == [0]


@tf2
@pytest.mark.lenient
def test_a_tracker_is_not_blamed_for_the_programs_own_arguments(wrap, log, said):
    heard = wrap(tf.summary, "scalar", lambda name, *_, **__: name)

    def body(x):
        safesummary.scalar("m", x, 0)
        safesummary.scalar("n", None, 0)

    record(log, "function", body, [1.0])
    assert heard == ["m"] and not [line for line in said() if "wrapped" in line]


@tf2
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("writer_api", [safesummary, tf.summary])
def test_a_trackers_error_is_said_once_and_loses_nothing(writer_api, mode, wrap, log, said):
    wrap(gen_summary_ops, "write_summary", broken)
    if writer_api is safesummary:
        wrap(gen_summary_ops, "create_summary_file_writer", broken)
    record(log, mode, lambda: [safesummary.scalar("s", 1.0, n) for n in (0, 1)], summary=writer_api)
    assert log.steps("s") == log.steps("nonfinite/s/fraction") == [0, 1]
    (line,) = said()
    assert line.endswith(
        "ConnectionError: the service is down; "
        "the code that has wrapped it may miss summaries, but the event file has them."
    )


@tf2
@pytest.mark.parametrize("way", WAYS[1:])
def test_a_wrapped_function_of_tensorboard_is_protected_and_still_called(way, wrap, log):
    module = importlib.import_module("tensorboard.plugins.histogram.summary_v2")
    _, heard = set_up(way, lambda: wrap(module, "histogram", lambda name, *_: name))
    record(log, "eager", lambda: module.histogram("h", [1.0, NAN], 0), summary=tf.summary)
    assert heard == ["h"] and log.fractions("h") == {0: 0.5}


@pytest.mark.parametrize("way", WAYS[1:])
def test_a_wrapped_op_of_the_graph_api_is_protected_and_still_called(way, wrap):
    _, heard = set_up(way, lambda: wrap(gen_logging_ops, "histogram_summary", lambda *_, **__: 1))
    found = parse(run_v1(lambda x: gen_logging_ops.histogram_summary("h", x), [1.0, NAN]))
    assert heard and found["nonfinite/h/fraction"] == 0.5


@tf2
@pytest.mark.parametrize("way", WAYS[1:])
def test_a_wrapped_op_of_the_contrib_style_is_protected_and_still_called(way, wrap, log):
    def wrapping():
        return wrap(gen_summary_ops, "write_histogram_summary", lambda *args, **_: args[2])

    def body():
        with summary_ops_v2.always_record_summaries():
            summary_ops_v2.histogram("h", tf.constant([1.0, NAN]), step=0)

    _, heard = set_up(way, wrapping)
    record(log, "eager", body, summary=tf.summary)
    assert heard == ["h"] and log.fractions("h") == {0: 0.5}


def add_by_hand(summary, log):
    with tf.Graph().as_default(), summary.FileWriter(log.path) as writer:
        writer.add_summary(v1.Summary(value=[{"tag": "s", "simple_value": 2}]), 7)


def added(writer, summary, step):
    return summary.value[0].tag, step, summary.value[0].simple_value


@pytest.mark.parametrize("way", WAYS)
def test_a_wrapper_of_add_summary_hears_each_record_once(way, wrap, log):
    wrapping = functools.partial(wrap, v1.summary.FileWriter, "add_summary", added)
    summary, heard = set_up(way, wrapping, safesummary.v1, v1.summary)
    add_by_hand(summary, log)
    assert heard == [("s", 7, 2), ("nonfinite/s/fraction", 7, 0)]
    assert [(step, value.tag) for step, value in log.values()] == [(7, x[0]) for x in heard]


def test_an_error_in_a_wrapper_of_add_summary_loses_nothing(wrap, log, said):
    wrap(v1.summary.FileWriter, "add_summary", broken)
    add_by_hand(safesummary.v1, log)
    assert log["s"] == {7: 2} and log.fractions("s") == {7: 0} and len(said()) == 1


@pytest.mark.parametrize("way", WAYS)
def test_a_subclass_in_the_place_of_the_event_writer_is_used(way, monkeypatch, log):
    heard = []

    class Tracked(writer_v1.EventFileWriter):
        def __init__(self, logdir, *args):
            heard.append(logdir)
            super().__init__(logdir, *args)

        def add_event(self, event):
            heard.append(event.summary.value[0].tag)
            super().add_event(event)

    wrapping = functools.partial(monkeypatch.setattr, writer_v1, "EventFileWriter", Tracked)
    add_by_hand(set_up(way, wrapping, safesummary.v1, v1.summary)[0], log)
    assert heard == [log.path, "s", "nonfinite/s/fraction"]
    assert len(log.files()) == 1 and log.steps("s") == [7]


def test_a_function_in_the_place_of_the_event_writer_is_called(wrap, log):
    heard = wrap(writer_v1, "EventFileWriter", lambda logdir, *_: logdir)
    add_by_hand(safesummary.v1, log)
    assert heard == [log.path] and log.steps("s") == [7] and len(log.files()) == 1


@pytest.mark.parametrize("way", WAYS[1:])
def test_uninstall_leaves_a_wrapper_in_place(way, wrap, log):
    _, heard = set_up(way, lambda: wrap(v1.summary.FileWriter, "add_summary", added))
    safesummary.uninstall()
    add_by_hand(v1.summary, log)
    assert heard == [("s", 7, 2)] and log.tags() == {"s"}

"""Asynchronous eager execution, under which a call returns before it has run."""

import contextlib

import pytest
import tensorflow as tf
from support import in_mode

import safesummary

pytestmark = pytest.mark.tf2
every_mode = pytest.mark.parametrize("mode", ["eager", "function", "xla"])


@contextlib.contextmanager
def asynchronously():
    tf.config.experimental.set_synchronous_execution(False)
    try:
        yield
    finally:
        with contextlib.suppress(tf.errors.OpError):
            tf.experimental.async_clear_error()
        tf.config.experimental.set_synchronous_execution(True)


@every_mode
@pytest.mark.parametrize("writer_is_inside", [False, True])
def test_nothing_is_lost(mode, writer_is_inside, log, said):
    writer = safesummary.create_file_writer(log.path)

    def body(x, step):
        with writer.as_default() if writer_is_inside else contextlib.nullcontext():
            safesummary.scalar("s", tf.reduce_mean(tf.tanh(x @ x)), step)

    function = in_mode(mode, body)
    x = tf.ones([200, 200])
    steps = tf.unstack(tf.range(300, dtype=tf.int64))  # more than a ring has indices at first
    with asynchronously():
        if not writer_is_inside:
            writer.set_as_default()
        for step in steps:
            function(x, step)
        writer.close()
        assert log.steps("s") == list(range(300)) and said() == []


def test_what_stock_writes_to_our_writer_is_kept(log):
    x = tf.ones([500, 500])
    with asynchronously(), safesummary.create_file_writer(log.path).as_default():
        for step in range(20):
            tf.summary.write("s", tf.reduce_mean(x @ x), step)
    assert log.steps("s") == list(range(20))


@every_mode
def test_the_programs_error_is_raised_by_the_flush_and_laid_to_no_summary(mode, log, said):
    function = in_mode(mode, lambda step: safesummary.scalar("s", 1.0, step))
    steps = tf.unstack(tf.range(3, dtype=tf.int64))
    fail = tf.function(lambda x: tf.debugging.check_numerics(x @ x / 0, "the program's own"))
    writer = safesummary.create_file_writer(log.path)
    writer.set_as_default()
    x = tf.ones([900, 900])
    with asynchronously(), pytest.raises(tf.errors.InvalidArgumentError, match="the program's own"):
        function(steps[0])
        fail(x)
        function(steps[1])
        writer.flush()
    function(steps[2])
    writer.flush()
    assert log.steps("s") == [0, 2] and said() == []

"""One histogram, whole: the reduction, the fraction and the write."""

import contextlib
import itertools

import numpy as np
import tensorflow as tf

import safesummary
import safesummary.v1

from . import inputs, resources, timing

v1 = tf.compat.v1
DTYPES = ("float32", "float16", "bfloat16")


def measure(logdir, quick, size, vary, cross):
    rounds = 1 if quick else 7 if size > 1 << 22 else 21
    for case, contenders in cases(logdir, size, vary, cross):
        rows, working = warm_up(contenders)
        for name, times in timing.race(working, rounds, resources.sync).items():
            rows[name].update(times)
        yield from ({**case, "contender": name, **row} for name, row in rows.items())


def cases(logdir, size, vary, cross):
    dtypes = DTYPES[:2] if resources.IS_V1 else DTYPES
    inputs_used = [
        (dtype, content)
        for dtype, content in itertools.product(dtypes, inputs.CONTENTS)
        if (dtype != "float32") + (content != "clean") <= (2 if cross else int(vary))
    ]
    modes = ["session"] if resources.IS_V1 else ["eager", "function", "session"]
    for (dtype, content), mode in itertools.product(inputs_used, modes):
        build = _in_session if mode == "session" else _in_tf2
        with build(logdir, inputs.make(size, content), dtype, mode) as contenders:
            yield {"size": size, "dtype": dtype, "content": content, "mode": mode}, contenders


def warm_up(contenders):
    """A row for each contender's first call, and those that survived it."""
    rows = {}
    working = {}
    for name, action in contenders.items():
        try:
            rows[name] = {"first_ms": 1e3 * timing.seconds(action, 1, resources.sync)}
            working[name] = action
        except (tf.errors.ResourceExhaustedError, MemoryError):
            rows[name] = {"failed": "out of memory"}
        except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError, ValueError, TypeError):
            if name == "safesummary":
                raise
            rows[name] = {"failed": "raises"}
    return rows, working


def _masked(values):
    return tf.boolean_mask(values, tf.math.is_finite(values))


def _two_reads(values):
    return tf.reduce_max(values), tf.reduce_min(values)


def _numpy(values):
    np.histogram(values.astype(np.float32, copy=False), 30)


def _libraries(array):
    """C libraries that only count: on an array already on the host, with no masking or write."""
    if array.dtype != np.float32 or not np.isfinite(array).all():
        return {}
    import boost_histogram
    import fast_histogram

    def boost():
        axis = boost_histogram.axis.Regular(30, array.min(), array.max())
        boost_histogram.Histogram(axis).fill(array)

    return {
        "fast-histogram": lambda: fast_histogram.histogram1d(array, 30, (array.min(), array.max())),
        "boost-histogram": boost,
    }


@contextlib.contextmanager
def _in_tf2(logdir, array, dtype, mode):
    values = tf.cast(array, dtype)
    step = tf.constant(0, tf.int64)
    ours = safesummary.create_file_writer(logdir)
    stock = tf.summary.create_file_writer(logdir)

    def contender(writer, log):
        function = tf.function(log) if mode == "function" else log

        def action():
            writer.set_as_default()
            function(values)

        return action

    yield {
        "safesummary": contender(ours, lambda x: safesummary.histogram("h", x, step)),
        "stock": contender(stock, lambda x: tf.summary.histogram("h", x, step)),
        "mask, then stock": contender(stock, lambda x: tf.summary.histogram("h", _masked(x), step)),
        "numpy": lambda: _numpy(values.numpy()),
        **_libraries(np.asarray(values)),
        "two reads": contender(stock, _two_reads),
    }


@contextlib.contextmanager
def _in_session(logdir, array, dtype, mode):
    with tf.Graph().as_default(), v1.Session() as session:
        source = v1.placeholder(tf.float32, array.shape)
        values = v1.Variable(tf.cast(source, dtype), use_resource=True)
        session.run(values.initializer, {source: array})
        ours = safesummary.v1.FileWriter(logdir)
        stock = v1.summary.FileWriter(logdir)

        def contender(writer, build):
            built = []

            def action():  # built on the first call, where stock may reject the dtype
                built[:] = built or [build(tf.convert_to_tensor(values))]
                result = session.run(built[0])
                if writer:
                    writer.add_summary(result, 0)

            return action

        yield {
            "safesummary": contender(ours, lambda x: safesummary.v1.histogram("h", x)),
            "stock": contender(stock, lambda x: v1.summary.histogram("h", x)),
            "mask, then stock": contender(stock, lambda x: v1.summary.histogram("h", _masked(x))),
            "numpy": lambda: _numpy(session.run(values)),
            "two reads": contender(None, _two_reads),
        }
        ours.close()
        stock.close()

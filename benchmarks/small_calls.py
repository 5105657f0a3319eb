"""Calls whose cost is all overhead: scalars, and anything that is not being recorded."""

import tensorflow as tf

import safesummary

from . import resources, timing


def measure(logdir, quick):
    values = tf.random.normal([1 << 20])
    number = tf.constant(1.0)
    step = tf.constant(1, tf.int64)
    modules = {"safesummary": safesummary, "stock": tf.summary}
    writers = {name: module.create_file_writer(logdir) for name, module in modules.items()}

    def scalar(summary):
        return lambda: summary.scalar("s", number, step)

    def histogram(summary):
        return lambda: summary.histogram("h", values, step)

    def unrecorded(summary, condition=lambda: False):
        def log():
            with summary.record_if(condition()):
                summary.histogram("h", values, step)

        return log

    def unrecorded_in_function(summary):
        on = tf.Variable(False)
        return tf.function(unrecorded(summary, on.read_value))

    def race(case, build, with_writer=True):
        def contender(name):
            log = build(modules[name])

            def action():
                if with_writer:
                    writers[name].set_as_default()
                log()

            action()
            return action

        times = timing.race(
            {name: contender(name) for name in modules}, 1 if quick else 21, resources.sync
        )
        return [{"case": case, "contender": name, **row} for name, row in times.items()]

    yield from race("no writer, eager", histogram, with_writer=False)
    yield from race("record_if(False), eager", unrecorded)
    yield from race("record_if(False), tf.function", unrecorded_in_function)
    yield from race("scalar, eager", scalar)
    yield from race("scalar, tf.function", lambda summary: tf.function(scalar(summary)))

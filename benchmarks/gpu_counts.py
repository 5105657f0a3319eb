"""What one call of a `tf.function` asks of a GPU, counted on the stand-in."""

import numpy as np
import tensorflow as tf

import safesummary

from . import standin


def cases(number):
    """By name: the kind of summary, the tensors' sizes, and whether it records if that varies."""
    small_model = np.geomspace(10, 1 << 16, number * 5 // 8).astype(int).tolist()
    return {
        f"{number} histograms of 1K": ("histogram", [1 << 10] * number, None),
        f"{len(small_model)} histograms of 10 to 64K": ("histogram", small_model, None),
        "1 histogram of 1M": ("histogram", [1 << 20], None),
        "1 scalar": ("scalar", [None], None),
        f"{number} scalars": ("scalar", [None] * number, None),
        f"{number} histograms under record_if, on": ("histogram", [1 << 10] * number, True),
        f"{number} histograms under record_if, off": ("histogram", [1 << 10] * number, False),
        "1 histogram under record_if, off": ("histogram", [1 << 10], False),
    }


def count_case(count, summary, logdir, kind, sizes, recorded, jit=False):
    tensors = [tf.Variable(np.random.rand(*[size] * bool(size)), dtype="float32") for size in sizes]
    step = tf.Variable(0, dtype=tf.int64)
    on = tf.Variable(bool(recorded))

    @tf.function(autograph=False, jit_compile=jit)
    def log():
        with summary.record_if(True if recorded is None else on.read_value()):
            for index, tensor in enumerate(tensors):
                getattr(summary, kind)(f"tensor/{index}", tensor, step)

    with summary.create_file_writer(logdir).as_default():
        log()
        # A busy machine can stall a graph for long enough to split one wait in two.
        return min(count(log) for _ in range(2))


def measure(logdir, quick):
    try:
        count = standin.plug_in()
    except standin.Unavailable as reason:
        yield {"skipped": str(reason)}
        return
    for name, case in cases(4 if quick else 64).items():
        for contender, summary in (("safesummary", safesummary), ("stock", tf.summary)):
            counts = count_case(count, summary, logdir, *case)
            yield {"case": name, "contender": contender, **counts._asdict()}
        counts = count_case(count, safesummary, logdir, *case, jit=True)
        yield {"case": name, "contender": "safesummary, XLA", **counts._asdict()}

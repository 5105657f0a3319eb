"""Writes the shipped kernel, its contenders and a few training steps as StableHLO."""

import argparse
import json
import pathlib
import tempfile
from unittest import mock

import keras
import tensorflow as tf
from tensorboard.plugins.histogram import summary_v2

import safesummary
from safesummary._measure import kernels, reduce, rows
from safesummary._tf import devices

from .bundles import BUCKETS, MANY, SHIPPED, STEPS

WIDE = "8.5 MB of weights"
FOR_MEMORY = {"unwatched": {}, "watched": {"watch": True}, "skipping": {"bad_update": "skip"}}


def stablehlo(body, *specs):
    function = tf.function(lambda *tensors: body(*tensors), jit_compile=True, autograph=False)
    return function.experimental_get_compiler_ir(*specs)(stage="stablehlo")


def scatter(values, lanes):
    low, high = kernels.finite_range(values)
    return kernels.bucket_counts(values, low, high, BUCKETS, lanes)[None]


def programs(size, dtype):
    """Each but stock's gives a row for each tensor, which ends in its counts."""

    def together(*tensors):
        return rows.binned(tensors, BUCKETS)

    values = tf.TensorSpec([size], dtype)
    part = tf.TensorSpec([size // MANY], dtype)
    yield SHIPPED[0], stablehlo(together, values)
    yield SHIPPED[1], stablehlo(together, *[part] * MANY)
    for lanes in (1, reduce.GPU_LANES):
        yield f"scatter, lanes: {lanes}", stablehlo(lambda x, n=lanes: scatter(x, n), values)
    yield "stock", stablehlo(lambda values: summary_v2._buckets(values, BUCKETS), values)


def step(logs, widths=(256,)):
    """A small training step, as StableHLO. `logs` gets the loss, the gradients and the step."""
    hidden = [keras.layers.Dense(width, "relu") for width in widths]
    layers = [keras.Input([64]), *hidden, keras.layers.Dense(1)]
    network = keras.Sequential(layers)
    optimizer = keras.optimizers.Adam()
    weights = network.trainable_variables
    number = tf.Variable(0, dtype=tf.int64)
    optimizer.build(weights)

    @tf.function(jit_compile=True, autograph=False)
    def train(inputs):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(network(inputs) ** 2)
        gradients = tape.gradient(loss, weights)
        optimizer.apply(gradients, weights)
        logs(loss, [*weights, *gradients], number.assign_add(1))

    batch = tf.ones([32, 64])
    with mock.patch.object(devices, "is_gpu", lambda device: True):  # a CPU's step has other ops
        train.get_concrete_function(batch)
    train(batch)
    text = train.experimental_get_compiler_ir(batch)(stage="stablehlo")
    return text.replace("mhlo.copy", "stablehlo.convert")  # the same, in an op that JAX accepts


def steps():
    def everything(loss, tensors, number):
        safesummary.scalar("loss", loss, number)
        for index, tensor in enumerate(tensors):
            safesummary.histogram(f"tensor/{index}", tensor, number)

    def sometimes(loss, tensors, number):
        with safesummary.record_if(number % 100 == 0):
            everything(loss, tensors, number)

    with tempfile.TemporaryDirectory() as logdir:
        writer = safesummary.create_file_writer(logdir)
        with writer.as_default():
            found = {"no logging": step(lambda *_: None), "logged": step(everything)}
            found["logged under record_if"] = step(sometimes)
            with safesummary.install(watch=True):
                found["watched"] = step(lambda *_: None)
            for name, options in FOR_MEMORY.items():
                with safesummary.install(**options):
                    found[f"{WIDE}, {name}"] = step(lambda *_: None, widths=[512] * 9)
        writer.close()
    if safesummary.status().dropped:
        raise SystemExit("Summaries were dropped, so these are not the steps that would run.")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=pathlib.Path, default=pathlib.Path("kernels"))
    parser.add_argument("--sizes", type=int, nargs="+", default=[1 << 20, 1 << 24])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16", "bfloat16"])
    parser.add_argument("--no-steps", action="store_true", help="only compile_only needs them")
    args = parser.parse_args()
    args.kernels.mkdir(parents=True, exist_ok=True)
    if not args.no_steps:
        (args.kernels / STEPS).write_text(json.dumps(steps(), indent=1))
    for size in args.sizes:
        for dtype in args.dtypes:
            bundle = {
                "size": size,
                "dtype": dtype,
                "programs": dict(programs(size, dtype)),
            }
            path = args.kernels / f"{dtype}-{size}.json"
            path.write_text(json.dumps(bundle, indent=1))
            print(path)


if __name__ == "__main__":
    main()

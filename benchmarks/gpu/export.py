"""Writes the shipped kernel and its contenders as StableHLO, one program for each."""

import argparse
import json
import pathlib

import tensorflow as tf
from tensorboard.plugins.histogram import summary_v2

from safesummary._measure import kernels, reduce, rows

from .bundles import BUCKETS, MANY, SHIPPED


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

    values, part = tf.TensorSpec([size], dtype), tf.TensorSpec([size // MANY], dtype)
    yield SHIPPED[0], stablehlo(together, values)
    yield SHIPPED[1], stablehlo(together, *[part] * MANY)
    for lanes in (1, reduce.GPU_LANES):
        yield f"scatter, lanes: {lanes}", stablehlo(lambda x, n=lanes: scatter(x, n), values)
    yield "stock", stablehlo(lambda values: summary_v2._buckets(values, BUCKETS), values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=pathlib.Path, default=pathlib.Path("kernels"))
    parser.add_argument("--sizes", type=int, nargs="+", default=[1 << 20, 1 << 24])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16", "bfloat16"])
    args = parser.parse_args()
    args.kernels.mkdir(parents=True, exist_ok=True)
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

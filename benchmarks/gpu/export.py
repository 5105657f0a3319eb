"""Writes the product's kernels as StableHLO, with one binning kernel for each candidate design."""

import argparse
import json
import pathlib

import tensorflow as tf
from tensorboard.plugins.histogram import summary_v2

from safesummary._measure import kernels as _kernels
from safesummary._measure import reduce as _reduce

BUCKETS = 30
LANES = sorted({1, 32, _reduce.GPU_LANES, 4096})


def stablehlo(body, *specs):
    function = tf.function(lambda *tensors: body(*tensors), jit_compile=True, autograph=False)
    return function.experimental_get_compiler_ir(*specs)(stage="stablehlo")


def programs(size, dtype):
    values, skip = tf.TensorSpec([size], dtype), tf.TensorSpec([], tf.int64)
    bound = tf.TensorSpec([], tf.float64)
    yield "range", stablehlo(_kernels.finite_range, values)
    for lanes in LANES:

        def count(values, skip, low, high, lanes=lanes):
            return _kernels.bucket_counts(values, skip, low, high, tf.constant(BUCKETS), lanes)

        yield f"{lanes} lanes", stablehlo(count, values, skip, bound, bound)
    yield "stock", stablehlo(lambda values: summary_v2._buckets(values, BUCKETS), values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=pathlib.Path, default=pathlib.Path("kernels"))
    parser.add_argument("--sizes", type=int, nargs="+", default=_reduce.GPU_BLOCKS)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16", "bfloat16"])
    args = parser.parse_args()
    args.kernels.mkdir(parents=True, exist_ok=True)
    for size in args.sizes:
        for dtype in args.dtypes:
            bundle = {
                "size": size,
                "dtype": dtype,
                "buckets": BUCKETS,
                "shipped": f"{_reduce.GPU_LANES} lanes",
                "programs": dict(programs(size, dtype)),
            }
            path = args.kernels / f"{dtype}-{size}.json"
            path.write_text(json.dumps(bundle, indent=1))
            print(path)


if __name__ == "__main__":
    main()

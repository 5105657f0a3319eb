"""The fused reduction: from a tensor to a small record, on the device that holds the tensor.

XLA compiles once per shape, so a large tensor is swept in blocks of a few fixed sizes, and a
small one goes through plain ops. Without XLA the same blocks bound the memory of plain ops.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, NamedTuple

import numpy as np

from .. import _tf
from .._tf import tf
from . import host, kernels
from .kernels import NONFINITE_SLOTS

CPU_BLOCKS = (1 << 15, 1 << 18)
GPU_BLOCKS = (1 << 18, 1 << 21, 1 << 24)
GPU_LANES = 1024
MAX_PAIRED = 128
"""The table for counting pairs grows with the square of the number of buckets."""
HOST_LIMIT = 1 << 18
"""Eager tensors on the host go through NumPy below this size."""


class Plan(NamedTuple):
    """How to sweep a tensor."""

    blocks: tuple[int, ...]
    """The block sizes to choose from, ascending. 0 is the whole tensor at once in plain ops."""
    jit: bool
    lanes: int

    @property
    def jit_on_cpu(self) -> bool:
        return self.jit and self.lanes == 1


class Binned(NamedTuple):
    low: Any
    high: Any
    counts: Any
    """For each bucket, then for NaN, +Inf and -Inf."""


class Point(NamedTuple):
    """What to write for a tensor, and how much of the tensor was not finite."""

    value: Any
    size: Any
    nonfinite: Any
    """The counts of NaN, +Inf and -Inf."""


def histogram(values: Any, buckets: Any) -> Point:
    """Stock's TF2 histogram of the finite values. `buckets` is a scalar that is not negative."""
    on_host = _on_host(values, buckets)
    if on_host is not None:
        return unpack(on_host, buckets)
    return Point(*_run(_histogram, values, buckets))


def binned(values: Any, buckets: int) -> Binned:
    """The finite range, which is 0 to 0 if there is none, and the counts."""
    return _on_host(values, buckets) or Binned(*_run(_binned, values, max(buckets, 1)))


def unpack(result: Binned, buckets: int) -> Point:
    """The histogram for a result that is on the host."""
    table = host.bucket_table(result.low, result.high, result.counts[:-NONFINITE_SLOTS])
    return Point(table[:buckets], result.counts.sum(), result.counts[-NONFINITE_SLOTS:])


def tally(value: Any, values: Any) -> Point:
    """`value`, with the non-finite counts of the `values` it was made from."""
    if not values.dtype.is_floating:
        return Point(value, 0, np.zeros(NONFINITE_SLOTS, np.int64))
    counts = binned(values, 1).counts
    return Point(value, total(counts), counts[1:])


def scalar(value: Any) -> Point:
    """A float32 scalar and its counts."""
    if tf.executing_eagerly():
        number = float(value)
        found = [math.isnan(number), number == math.inf, number == -math.inf]
        return Point(value, 1, np.array(found, np.int64))
    top = tf.float32.max
    kinds = tf.stack([tf.math.is_nan(value), value > top, value < -top])
    return Point(value, tf.ones([], tf.int64), tf.cast(kinds, tf.int64))


def limit_counts(values: Any, plan: Plan, block: int) -> list[Any]:
    """`kernels.limit_counts` over a vector of at least `block` values."""
    merges = [tf.add, tf.minimum, tf.maximum, tf.add, tf.add]
    return _sweep(kernels.limit_counts, merges, values, plan, block, plan.lanes)


def total(counts: Any) -> Any:
    return tf.reduce_sum(counts) if _tf.is_tensor(counts) else sum(counts.tolist())


def plan_for(values: Any) -> Plan:
    gpu = _on_gpu(values)
    lanes = GPU_LANES if gpu else 1
    if _tf.in_xla():
        return Plan((0,), False, lanes)
    blocks: tuple[int, ...] = (0, *(GPU_BLOCKS if gpu else CPU_BLOCKS))
    size = values.shape.num_elements()
    if size is not None:
        blocks = (max(block for block in blocks if block <= size),)
    jit = blocks != (0,) and xla_works(gpu)
    # Plain int32 arithmetic runs on the host, so private slots are for XLA alone.
    return Plan(blocks, jit, lanes if jit else 1)


def by_size(values: Any, plan: Plan, sweep: Callable[[int], Any]) -> Any:
    """`sweep(block)` for the largest of the plan's blocks that `values` fills."""
    *smaller, block = plan.blocks
    if not smaller:
        return sweep(block)
    return _tf.cond(
        tf.size(values, tf.int64) >= block,
        lambda: sweep(block),
        lambda: by_size(values, plan._replace(blocks=tuple(smaller)), sweep),
    )


def xla_works(gpu: bool) -> bool:
    if _tf.IS_V1 or not tf.test.is_built_with_xla():
        return False
    if _tf.in_session_graph():
        # Nothing can be tried before the program's Session exists, and XLA on a GPU needs
        # parts of the CUDA toolkit that such programs often lack.
        return not gpu
    return _xla_compiles("gpu:0" if gpu else "cpu:0")


@functools.lru_cache(maxsize=None)
def _xla_compiles(device: str) -> bool:
    try:
        with tf.init_scope(), tf.device(device):
            _tf.call(kernels.finite_range, tf.zeros([2]), jit=True)
    except tf.errors.OpError:
        return False
    return True


def _on_gpu(values: Any) -> bool:
    device = values.device if "/device:" in (values.device or "") else None
    return "GPU" in device if device else _has_gpu()


def _has_gpu() -> bool:
    return not _tf.IS_V1 and bool(tf.config.get_visible_devices("GPU"))


def _on_host(values: Any, buckets: int) -> Binned | None:
    if not tf.executing_eagerly() or _on_gpu(values) or values.shape.num_elements() >= HOST_LIMIT:
        return None
    result = host.bin_values(np.asarray(values.numpy()), max(buckets, 1))
    return None if result is None else Binned(*result)


def _run(body: Callable[..., list[Any]], values: Any, buckets: Any) -> list[Any]:
    plan = plan_for(values)
    values = tf.reshape(tf.stop_gradient(values), _tf.constant((-1,), tf.int32))
    buckets = tf.cast(buckets, tf.int32) if _tf.is_tensor(buckets) else buckets
    if _tf.in_xla():
        return body(values, buckets, plan)
    if not tf.executing_eagerly():
        # Inlined, the loops would cost time even in the steps that record nothing.
        return _tf.call(body, values, buckets, plan, inline=plan.blocks == (0,))
    with tf.device(values.device):
        try:
            results = _tf.call(body, values, buckets, plan)
        except tf.errors.OpError:
            if not plan.jit:
                raise
            results = _tf.call(body, values, buckets, Plan(plan.blocks, jit=False, lanes=1))
    return [result.numpy() for result in results]


def _histogram(values: Any, buckets: Any, plan: Plan) -> list[Any]:
    slots = tf.maximum(buckets, 1) if _tf.is_tensor(buckets) else max(buckets, 1)
    low, high, counts = _binned(values, slots, plan)
    finite, nonfinite = tf.split(counts, [slots, NONFINITE_SLOTS])
    table = kernels.bucket_table(low, high, finite, values.dtype)
    return [table[:buckets], tf.size(values, tf.int64), tf.reshape(nonfinite, [NONFINITE_SLOTS])]


def _binned(values: Any, buckets: Any, plan: Plan) -> list[Any]:
    def both_passes(block: int) -> list[Any]:
        low, high = _finite_range(values, plan, block)
        if block and plan.jit_on_cpu and not _tf.is_tensor(buckets) and buckets <= MAX_PAIRED:
            kernel, args = _paired_counts, [buckets]
        else:
            kernel, args = _counts, [buckets, plan.lanes if block or not plan.jit else 1]
        return [low, high, *_sweep(kernel, [tf.add], values, plan, block, low, high, *args)]

    return by_size(values, plan, both_passes)


def _finite_range(values: Any, plan: Plan, block: int) -> list[Any]:
    def masked() -> list[Any]:
        low, high = _sweep(_range, [tf.minimum, tf.maximum], values, plan, block)
        some, zero = low <= high, tf.zeros([], tf.float64)
        return [tf.where(some, low, zero), tf.where(some, high, zero)]

    if not (block and plan.jit_on_cpu and values.dtype.is_floating):
        return masked()
    # On a CPU the plain bounds are faster, and any NaN or Inf shows in one of them.
    low, high = (tf.cast(bound(values), tf.float64) for bound in (tf.reduce_min, tf.reduce_max))
    return _tf.cond(tf.math.is_finite(low) & tf.math.is_finite(high), lambda: [low, high], masked)


def _range(values: Any, skip: Any) -> list[Any]:
    return kernels.finite_range(values)  # seeing a value twice does not change a range


def _counts(*args: Any) -> list[Any]:
    return [kernels.bucket_counts(*args)]


def _paired_counts(*args: Any) -> list[Any]:
    return [kernels.paired_counts(*args)]


def _sweep(
    kernel: Callable[..., list[Any]],
    merges: list[Callable[[Any, Any], Any]],
    values: Any,
    plan: Plan,
    block: int,
    *args: Any,
) -> list[Any]:
    """Merges `kernel(block, skip, *args)` over the blocks of `values`.

    The last block is moved back to end with the tensor, so that it has the same shape as the
    others, and is told to skip the values that it shares with the one before.
    """
    if not block:
        return kernel(values, None, *args)
    size = tf.size(values, tf.int64)

    def visit(done: Any) -> list[Any]:
        start = tf.minimum(done, size - block)
        part = values[start : start + block]
        return _tf.call(kernel, part, done - start, *args, jit=plan.jit)

    def accumulate(done: Any, *totals: Any) -> list[Any]:
        return [merge(*pair) for merge, pair in zip(merges, zip(totals, visit(done)))]

    return _tf.loop(block, size, block, accumulate, visit(tf.zeros([], tf.int64)))

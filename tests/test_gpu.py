"""That the tensor stays on its GPU: from the kernel registry, and on a real one if there is one."""

import numpy as np
import pytest
import tensorflow as tf
from support import NAN, TF2_MODES, parse, record, run_v1
from tensorflow.python.framework import kernels, op_def_registry

import safesummary
import safesummary.v1
from safesummary._measure import reduce as _reduce

pytestmark = pytest.mark.tf2

BLOCK = _reduce.GPU_BLOCKS[0]
PATHS = {
    "whole": lambda x: _reduce._whole(x, tf.constant(30), False, False),
    "a block's v1 counts": lambda x: _reduce.kernels.limit_counts(x),
    "cutting blocks": lambda x: _reduce.limit_counts(x, _reduce.Plan((BLOCK,), False), BLOCK),
}


def confined_to_host(op):
    """Whether `op` lacks a GPU kernel that keeps its large tensors in device memory."""
    definition = op_def_registry.get(op.type)
    pairs = [*zip(definition.input_arg, op.inputs), *zip(definition.output_arg, op.outputs)]
    large = {arg.name for arg, tensor in pairs if (tensor.shape.num_elements() or 0) >= BLOCK}
    return bool(large) and not any(
        kernel.device_type in ("GPU", "DEFAULT")
        and large.isdisjoint(kernel.host_memory_arg)
        and all(op.get_attr(c.name) in c.allowed_values.list.type for c in kernel.constraint)
        for kernel in kernels.get_registered_kernels_for_op(op.type).kernel
    )


def ops_on_host(body, dtype):
    function = tf.function(body, autograph=False)
    graph = function.get_concrete_function(tf.TensorSpec([BLOCK], dtype)).graph
    work = (op for op in graph.get_operations() if op.type != "Placeholder")
    return [op.type for op in work if "Call" not in op.type and confined_to_host(op)]


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build lists no GPU kernels")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int64", "uint8"])
@pytest.mark.parametrize("path", PATHS)
def test_no_plain_op_on_the_whole_tensor_is_confined_to_the_host(path, dtype):
    assert ops_on_host(lambda x: tf.compat.v1.summary.histogram("h", x), "float32") != []
    assert ops_on_host(PATHS[path], dtype) == []


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1000, 3 * BLOCK + 1])
@pytest.mark.parametrize("mode", TF2_MODES)
def test_a_gpu_writes_what_stock_writes_on_the_cpu(mode, size, log, stock_log):
    array = (np.arange(size) % 256 / 255).astype(np.float32)
    with tf.device("gpu:0"):
        record(log, mode, lambda x: safesummary.histogram("h", x, 0), np.append(array, NAN))
    with tf.device("cpu:0"):
        record(stock_log, "eager", lambda x: tf.summary.histogram("h", x, 0), array)
    assert log.own_bytes() == stock_log.own_bytes() and log.counts("h", 0) == [1, 0, 0]


@pytest.mark.gpu
def test_a_session_on_a_gpu_has_stocks_counts():
    array = np.random.RandomState(0).randn(3 * BLOCK + 1).astype(np.float32)
    ours, stock = (
        parse(run_v1(lambda x, api=api: api.histogram("h", x), array))["h"]
        for api in (safesummary.v1, tf.compat.v1.summary)
    )
    assert (ours.bucket, ours.bucket_limit) == (stock.bucket, stock.bucket_limit)

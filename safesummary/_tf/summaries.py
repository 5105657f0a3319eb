"""The parts of TensorFlow's summary machinery that have no public name."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from tensorflow.compat import v2 as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.distribute.summary_op_util import skip_summary
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import (
    gen_array_ops,
    gen_logging_ops,
    gen_lookup_ops,
    gen_summary_ops,
    resource_variable_ops,
    summary_ops_v2,
)
from tensorflow.python.ops.summary_op_util import collect, summary_scope
from tensorflow.python.summary import summary as summary_v1
from tensorflow.python.summary.writer.writer import SummaryToEventTransformer

from .context import building_for_export, in_session_graph
from .types import Bool, DType, SummaryWriter, Tensor, TensorLike

__all__ = [
    "SummaryToEventTransformer",
    "TensorProto",
    "collect",
    "gen_array_ops",
    "gen_logging_ops",
    "gen_lookup_ops",
    "gen_summary_ops",
    "skip_summary",
    "summary_ops_v2",
    "summary_scope",
]

NEVER = 2**31 - 1


def stock(function: Any) -> Any:
    """TensorFlow's own `function`, whether or not `install()` has patched it."""
    return getattr(function, "__stock__", function)


def state() -> Any:
    """This thread's default `writer` and `step`, and its `record_if` condition."""
    return summary_ops_v2._summary_state


def default_writer() -> SummaryWriter | None:
    return state().writer if hasattr(summary_ops_v2, "_summary_state") else None


def recording() -> Bool:
    """The `record_if` condition: a bool, or a tensor if only the running graph can tell.

    Unlike `should_record_summaries()`, it holds on every replica.
    """
    condition = state().is_recording
    condition = condition() if callable(condition) else condition
    if condition is None:
        return True
    if not tf.executing_eagerly() and tf.is_tensor(condition):
        condition = tf.convert_to_tensor(condition)
        known = tf.get_static_value(condition)
        return condition if known is None else bool(known)
    return bool(condition)


def full_tag(name: str) -> str:
    scope = ops.get_name_scope()
    return f"{scope}/{name}" if scope else name


def add_to_summary_ops(written: Tensor) -> None:
    """Makes `all_v2_summary_ops()` find a write."""
    ops.add_to_collection(ops.GraphKeys._SUMMARY_COLLECTION, written)


def forwards_to_v2() -> bool:
    """Whether stock would hand a v1 call to the TF2 API. Never in TensorFlow 1."""
    return hasattr(summary_v1, "_should_invoke_v2_op") and summary_v1._should_invoke_v2_op()


def forwarded_step() -> TensorLike:
    return summary_v1._get_step_for_v2()


def forwarding_scope(name: str, family: str | None) -> Any:
    return summary_v1._compat_summary_scope(name, family)


def is_exportable(writer: SummaryWriter) -> bool:
    """Whether a graph that uses `writer` can be saved and run in another process."""
    trackable = isinstance(writer, summary_ops_v2._TrackableResourceSummaryWriter)
    return trackable or in_session_graph() or building_for_export()


def handle(writer: SummaryWriter) -> Tensor:
    return writer._resource


def is_closed(writer: SummaryWriter) -> bool:
    return getattr(writer, "_closed", False)


@contextlib.contextmanager
def without_writer() -> Iterator[None]:
    writer, state().writer = state().writer, None
    try:
        yield
    finally:
        state().writer = writer


@contextlib.contextmanager
def cached_writers() -> Iterator[dict[object, Any]]:
    """The writers of stock's `FileWriterCache` by directory, with its lock held."""
    with summary_v1.FileWriterCache._lock:
        yield summary_v1.FileWriterCache._cache


def unflushed_writer(logdir: str, suffix: str) -> SummaryWriter:
    """A native writer that touches the disk only when told to, so that writes cannot fail."""
    return stock(summary_ops_v2.create_file_writer_v2)(logdir, NEVER, NEVER, suffix)


def restart(writer: SummaryWriter, logdir: str) -> None:
    """Moves an `unflushed_writer` to a new file. Its handle is dead in between."""
    with tf.device("cpu:0"):
        gen_summary_ops.close_summary_writer(writer._resource)
        gen_summary_ops.create_summary_file_writer(writer._resource, logdir, NEVER, NEVER, "")


def read(variable: Tensor, dtype: DType) -> Tensor:
    return resource_variable_ops.read_variable_op(variable, dtype)


def is_per_replica(value: object) -> bool:
    return any(base.__name__ == "PerReplica" for base in type(value).__mro__)


def eager_runtime_started() -> bool:
    return context.context()._context_handle is not None

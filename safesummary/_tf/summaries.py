"""The parts of TensorFlow's summary machinery that have no public name."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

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
from tensorflow.python.summary.writer import writer as writer_v1
from tensorflow.python.summary.writer.writer import SummaryToEventTransformer

from .context import building_for_export, in_session_graph
from .types import Bool, SummaryWriter, Tensor, TensorLike
from .wrappers import as_stock, is_foreign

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
    "writer_v1",
]

NEVER = 2**31 - 1


def stock(function: Callable[..., Any]) -> Callable[..., Any]:
    """TensorFlow's own `function`, whether or not `install()` has patched it."""
    return getattr(function, "__stock__", None) or as_stock()(function)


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


@contextlib.contextmanager
def without_name_scope() -> Iterator[None]:
    """For eager calls, whose tags are then taken as they are."""
    current = context.context()
    before = current.scope_name
    current.scope_name = ""
    try:
        yield
    finally:
        current.scope_name = before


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
def with_writer(writer: SummaryWriter | None) -> Iterator[None]:
    """Makes `writer` the default, without the flush in which `as_default()` ends."""
    before = state().writer
    state().writer = writer
    try:
        yield
    finally:
        state().writer = before


@contextlib.contextmanager
def cached_writers() -> Iterator[dict[object, Any]]:
    """The writers of stock's `FileWriterCache` by directory, with its lock held."""
    with summary_v1.FileWriterCache._lock:
        yield summary_v1.FileWriterCache._cache


class UnflushedWriter:
    """A native writer that touches its file only when told to, so that writes cannot fail.

    It is made of raw ops, because a tracker that has wrapped the usual ones must not see it.
    """

    def __init__(self, logdir: str) -> None:
        self._logdir = logdir
        with tf.device("cpu:0"):
            self.handle = tf.raw_ops.SummaryWriter(shared_name=logdir)
        self._deleter = resource_variable_ops.EagerResourceDeleter(self.handle, "cpu:0")
        self._open()

    def flush(self) -> None:
        with tf.device("cpu:0"):
            tf.raw_ops.FlushSummaryWriter(writer=self.handle)

    def restart(self) -> None:
        """Moves on to a new file. The handle is dead in between."""
        with tf.device("cpu:0"):
            tf.raw_ops.CloseSummaryWriter(writer=self.handle)
        self._open()

    def _open(self) -> None:
        with tf.device("cpu:0"):
            tf.raw_ops.CreateSummaryFileWriter(
                writer=self.handle,
                logdir=self._logdir,
                max_queue=NEVER,
                flush_millis=NEVER,
                filename_suffix="",
            )


class BareWriter(summary_ops_v2.SummaryWriter):
    """As much of a writer as stock's summary functions need. `handle` gives its resource."""

    _mesh = None

    def __init__(self, handle: Callable[[], Tensor]) -> None:
        self._handle = handle

    @property
    def _resource(self) -> Tensor:
        return self._handle()

    def init(self) -> None:
        pass

    flush = init
    close = init


def closed_event_writer(wrapped: Any, *args: object) -> Any:
    """An instance of `wrapped`, which stands for the v1 `EventFileWriter`, that writes nothing.

    Stock's class ignores every call once it is closed. So a subclass gets a further base, which
    starts out closed and makes no file. Any other wrapper makes one, which is removed.
    """
    stock_class = next((x for x in getattr(wrapped, "__mro__", ()) if not is_foreign(x)), None)
    if stock_class is None or is_foreign(stock_class.__init__):
        events = wrapped(*args)
        path = events._ev_writer.FileName()
        events.close()
        tf.io.gfile.remove(path)  # or TensorBoard might move on to it, and leave ours
        return events

    def start_closed(events: Any, logdir: str, *_: object, **__: object) -> None:
        events._logdir = str(logdir)
        events._closed = True

    closed = type("Closed", (stock_class,), {"__init__": start_closed})
    bases = (closed,) if wrapped is stock_class else (wrapped, closed)
    return type(wrapped.__name__, bases, {})(*args)


def is_per_replica(value: object) -> bool:
    return any(base.__name__ == "PerReplica" for base in type(value).__mro__)

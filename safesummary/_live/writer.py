"""The TF2 summary writer that never raises."""

from __future__ import annotations

import weakref

from .. import _tf
from .._core import options
from .._core.guard import Fault, guard, report
from .._tf import calls, summaries, tf
from .._tf.types import Int, Op, Tensor
from . import destination, flushing, traced, writer_thread
from .event_file import EventFile
from .pending import Flush, Pending
from .record import Series
from .relay import Relay


class WriterFile(EventFile):
    """Also takes what TensorFlow's own ops write. Traced functions keep it, but not its writer."""

    _relay: Relay | None = None

    @property
    def has_foreign_events(self) -> bool:  # type: ignore[override]
        return self._relay is not None and self._relay.may_hold_events

    def take_foreign_events(self) -> list[bytes]:
        return self._relay.take() if self._relay else []

    def put_when_closed(self) -> None:
        detail = "the writer was closed or garbage-collected, but is still written to"
        report(self.run, Fault("closed", detail, "kept logging", RuntimeError))

    def handle(self) -> Tensor:
        """The resource to write to, for one eager op or one call of a `tf.function`."""
        if not tf.executing_eagerly() and traced.works():
            key, spec = (self, traced.replica_chain()), tf.TensorSpec([], tf.resource)
            return traced.keep_in_order(calls.call_time_input(key, self.handle, spec))
        with tf.init_scope():
            if self._relay is None:
                self._relay = Relay()
                weakref.finalize(self, self._relay.dispose).atexit = False
            writer_thread.hand_over(lambda: None, [self])  # it queues the last op's events
            return self._relay.handle_copy()


class Writer(summaries.summary_ops_v2.SummaryWriter):
    """Stock's interface to a `WriterFile`."""

    _mesh = None

    def __init__(self, file: WriterFile) -> None:
        self._safesummary_sink = file
        flushing.adopt(file, owner=self)

    @property
    def _resource(self) -> Tensor:
        """What TensorFlow's own summary ops write to."""
        if not tf.executing_eagerly() and (_tf.in_session_graph() or _tf.building_for_export()):
            raise Fault("export", "the default writer cannot become part of this graph")
        return self._safesummary_sink.handle()

    @_tf.without_autograph
    def as_default(self, step: Int | None = None) -> _Default:
        return _Default(self, step)

    @_tf.without_autograph
    def set_as_default(self, step: Int | None = None) -> None:
        _Default(self, step).__enter__()

    def init(self) -> None:
        pass

    @_tf.without_autograph
    def flush(self) -> Op | None:
        file = self._safesummary_sink
        if tf.executing_eagerly():
            flushing.flush(file)
            return None
        with guard(file.run, "flush", "left the flush to the timer"):
            is_live = not (_tf.in_xla() or _tf.in_session_graph() or _tf.building_for_export())
            if is_live and traced.works():
                traced.add(Pending(Series(file.run, b"", options.current()), Flush()), file)
        return tf.no_op()

    @_tf.without_autograph
    def close(self) -> Op | None:
        if not tf.executing_eagerly():
            return self.flush()
        flushing.close(self._safesummary_sink)
        return None


class _Default:
    def __init__(self, writer: Writer, step: Int | None) -> None:
        self._writer, self._step = writer, step

    def __enter__(self) -> Writer:
        state = summaries.state()
        self._before = state.writer, state.step
        destination.set_default(self._writer, entering=True)
        if self._step is not None:
            state.step = self._step
        return self._writer

    def __exit__(self, *exc_info: object) -> None:
        destination.set_default(self._before[0], entering=False)
        if self._step is not None:
            summaries.state().step = self._before[1]
        self._writer.flush()

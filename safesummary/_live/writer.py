"""The TF2 summary writer that never raises."""

from __future__ import annotations

import os
from typing import Any

from .. import _tf
from .._core.guard import Fault, guard, stands_in_for
from .._tf import summaries, tf
from . import flusher
from .stream import Stream


@stands_in_for("v2.summary.create_file_writer")
def create_file_writer(
    logdir: Any,
    max_queue: Any = None,
    flush_millis: Any = None,
    filename_suffix: Any = None,
    name: str | None = None,
    experimental_trackable: bool = False,
    experimental_mesh: Any = None,
) -> Any:
    """Creates a writer that survives a full disk and a lost or unwritable directory."""
    with guard(logdir, "writer", "nothing is logged there"):
        logdir = os.fspath(logdir) if isinstance(logdir, os.PathLike) else logdir
        # These writers are part of a graph, so Python cannot stand between it and the disk.
        in_graph = experimental_trackable or experimental_mesh or _tf.in_session_graph()
        if in_graph:
            return summaries.stock(summaries.summary_ops_v2.create_file_writer_v2)(
                logdir,
                max_queue,
                flush_millis,
                filename_suffix,
                name,
                experimental_trackable,
                experimental_mesh,
            )
        with tf.init_scope():
            return Writer(
                Stream(
                    os.fsdecode(_plain(logdir, None)),
                    os.fsdecode(_plain(filename_suffix, ".v2")),
                    int(_plain(max_queue, 10)),
                    float(_plain(flush_millis, 120_000)) / 1000,
                )
            )
    return tf.summary.create_noop_writer()


def count_write(writer: Any) -> None:
    """Keeps `max_queue` for eager writes."""
    if isinstance(writer, Writer):
        writer.stream.count_write()


def _plain(value: Any, default: Any) -> Any:
    value = value.numpy() if tf.is_tensor(value) else value
    return default if value is None else value


class Writer(summaries.summary_ops_v2.SummaryWriter):
    """Stock's interface to a `Stream`. Traced functions keep the stream alive, but not this."""

    _mesh = None

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        flusher.when_collected(self, stream.close)

    @property
    def _resource(self) -> Any:
        """What TensorFlow's own summary ops write to."""
        if tf.executing_eagerly():
            return self.stream.handle()
        if _tf.in_session_graph() or _tf.building_for_export():
            raise Fault("export", "the default writer cannot become part of this graph")
        self.stream.traced = True
        return _tf.at_call_time(self.stream, self.stream.handle_for_call, tf.resource)

    @_tf.without_autograph
    def as_default(self, step: Any = None) -> _Default:
        return _Default(self, step)

    @_tf.without_autograph
    def set_as_default(self, step: Any = None) -> None:
        _Default(self, step).__enter__()

    def init(self) -> None:
        pass

    @_tf.without_autograph
    def flush(self) -> Any:
        if tf.executing_eagerly():
            return self.stream.flush()
        if _tf.in_xla() or _tf.in_session_graph() or _tf.building_for_export():
            return tf.no_op()
        with tf.control_dependencies(summaries.uses_of(self._resource)):
            return _tf.in_python(self.stream.flush).op

    @_tf.without_autograph
    def close(self) -> Any:
        flushed = self.flush()
        if tf.executing_eagerly():
            self.stream.close()
        return flushed


class _Default:
    def __init__(self, writer: Writer, step: Any) -> None:
        self._writer, self._step = writer, step

    def __enter__(self) -> Writer:
        state = summaries.state()
        self._before = state.writer, state.step
        state.writer = self._writer
        if self._step is not None:
            state.step = self._step
        return self._writer

    def __exit__(self, *exc_info: Any) -> None:
        state = summaries.state()
        state.writer = self._before[0]
        if self._step is not None:
            state.step = self._before[1]
        self._writer.flush()

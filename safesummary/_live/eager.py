"""Summaries whose numbers are at hand: those of eager calls, and those that Python has made."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from .._core import options
from .._measure import packing
from .._tf import tf
from . import lag, writer_thread
from .deliver import scalar_series
from .pending import Histogram, Pending, Scalar, Verbatim
from .record import Series, metadata
from .sink import Listener, Sink


def log(pending: Pending, sink: Sink, listener: Listener | None = None) -> bool:
    """Returns whether the payload is written. By then, a `listener` has heard all its events.

    A scalar or a histogram of finite numbers always is written, so such a call does not wait.
    """
    payload: Any = type(pending.payload)(*map(packing.fetch, pending.payload))
    template, fields = pending._replace(payload=payload, step=packing.fetch(pending.step)).split()
    called_at = time.time()
    written = []

    def job() -> None:
        written.append(template.complete(fields, sink, called_at))

    def overheard_job() -> None:
        with sink.heard_by(listener):
            job()

    work = overheard_job if listener else job
    if writer_thread.thread.is_current():
        work()
    else:
        settings = pending.series.options
        is_routine = isinstance(payload, (Scalar, Histogram)) and payload.is_finite()
        wait = settings.is_prompt or sink.closed or not is_routine or listener is not None
        size = payload.values.table.nbytes if isinstance(payload, Histogram) else 0
        writer_thread.hand_over(work, [sink], size, wait)
        lag.after_eager_call(sink)
    return written[0] if written else not pending.series.replica


def log_scalar(sink: Sink, tag: str, value: float, step: int) -> None:
    """Like `scalar()`, for a number that is already in Python."""
    with np.errstate(over="ignore"):
        number = np.float32(value)
    log(Pending(scalar_series(tag, options.current()), Scalar(number), step), sink)


def log_text(sink: Sink, tag: str, text: str, step: int) -> None:
    payload = Verbatim(tag, metadata("text"), tf.make_tensor_proto(text).SerializeToString())
    log(Pending(Series(tag, b"", options.current()), payload, step), sink)

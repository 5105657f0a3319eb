"""Summaries whose numbers are at hand: those of eager calls, and those that Python has made."""

from __future__ import annotations

import time
from typing import Any

from .._measure import packing
from . import lag, writer_thread
from .pending import Histogram, Pending, Scalar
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
        wait = settings.waits_for_records or sink.closed or not is_routine or listener is not None
        size = payload.values.table.nbytes if isinstance(payload, Histogram) else 0
        writer_thread.hand_over(work, [sink], size, wait)
        lag.after_eager_call(sink)
    return written[0] if written else not pending.series.replica

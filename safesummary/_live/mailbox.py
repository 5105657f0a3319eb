"""Carries summaries out of XLA, which can neither write files nor call Python.

Each summary call in a compiled step owns a ring of rows in a variable. The step fills a row;
Python empties the ring between calls, on a timer and at every flush. Rows hold running totals,
so non-finite counts survive even when one call of the step goes round the ring.
"""

from __future__ import annotations

import math
import threading
import weakref
from typing import Any, Callable

import numpy as np

from .. import _tf
from .._core import ledger, options, tags
from .._core.guard import guard
from .._measure.reduce import Point
from .._tf import summaries, tf
from . import flusher
from . import record as _record
from .call import Call

ROWS = 256
_MAX_CELLS = 1 << 20

# The columns of a row. A tally is the size and the NaN, +Inf and -Inf counts.
_NUMBER, _STEP, _FAILED_CHECK, _ONSET = range(4)
_TALLY, _TOTALS, _PAYLOAD = slice(4, 8), slice(8, 12), slice(12, None)


def post(
    call: Call,
    series: _record.Series,
    step: Any,
    packed: Point,
    unpack: Callable[[np.ndarray], Any],
    instead: str,
) -> Any:
    """Keeps a point for later. Its value is a vector of static length, for `unpack`."""
    ring = _Ring(call, series, packed.value.shape[0], unpack, instead)
    _tf.on_every_call(_Trigger(ring))
    with _lock:
        _rings.append(ring)
    _drain_before_flush(series.writer)

    failed = tf.zeros([], tf.float64)
    for number, (condition, _) in enumerate(call.checks, 1):
        failed = tf.where(condition, failed, number)
    tally = tf.cast(tf.concat([[tf.cast(packed.size, tf.int64)], packed.nonfinite], 0), tf.float64)
    tally = tf.where(failed > 0, tf.zeros_like(tally), tally)
    step, last = tf.cast(step, tf.float64), ring.variable[-1]
    begins = tf.reduce_any(tally[1:] > 0) & ~tf.reduce_any(last[_TALLY][1:] > 0)
    head = [last[_NUMBER] + 1, step, failed, tf.where(begins, step, last[_ONSET])]
    row = tf.concat([head, tally, last[_TOTALS] + tally, tf.cast(packed.value, tf.float64)], 0)
    slot = tf.cast(tf.cast(last[_NUMBER], tf.int64) % ring.rows, tf.int32)
    update = ring.variable.scatter_nd_update([[slot], [ring.rows]], tf.stack([row, row]))
    return _record.after([update.op], series.replica == 0)


def drain() -> None:
    with _lock:
        for ring in list(_rings):
            abandoned = ring.trigger() is None
            ring.drain()
            if abandoned:
                _rings.remove(ring)


class _Ring(flusher.Flushed):
    def __init__(
        self,
        call: Call,
        series: _record.Series,
        width: int,
        unpack: Callable[[np.ndarray], Any],
        instead: str,
    ) -> None:
        self.call = Call(call.tag, where=call.where)
        self.faults = [fault for _, fault in call.checks]
        self.series, self.unpack, self.instead = series, unpack, instead
        width += _PAYLOAD.start
        self.rows = min(ROWS, max(2, _MAX_CELLS // width))
        self.seen = np.zeros(width)
        self.trigger: Callable[[], _Trigger | None] = lambda: None
        # The extra last row repeats the newest.
        self.variable = summaries.private_variable(np.zeros([self.rows + 1, width]))
        super().__init__(period=1.0)

    def flush(self) -> None:
        self.drain()

    def drain(self) -> None:
        with _lock, _tf.eagerly(), _tf.unobserved():
            rows = self.variable.numpy()[:-1]
            rows = rows[rows[:, _NUMBER] > self.seen[_NUMBER]]
            for row in rows[np.argsort(rows[:, _NUMBER])]:
                before, self.seen = self.seen, row
                with guard(self.call.tag):
                    if row[_NUMBER] > before[_NUMBER] + 1:
                        self._write_overwritten(before, row)
                    elif row[_FAILED_CHECK]:
                        self.call.report(self.faults[int(row[_FAILED_CHECK]) - 1])
                    else:
                        self._write(row[_STEP], self.unpack(row[_PAYLOAD]), row[_TALLY])

    def _write(self, step: float, value: Any, tally: np.ndarray) -> None:
        size, *counts = tally.astype(np.int64)
        point = Point(value, size, np.array(counts))
        _record.write(self.call, self.series, int(step), point, self.instead)

    def _write_overwritten(self, before: np.ndarray, row: np.ndarray) -> None:
        """Writes the counts of the rows after `before`, up to and including `row`, as one point."""
        lost = int(row[_NUMBER] - before[_NUMBER])
        ledger.count_dropped("xla overflow", lost)
        if ledger.is_news(self.call.tag, "xla overflow"):
            ledger.say(
                f"'{self.call.tag}': one call recorded it more than {self.rows} times under XLA; "
                "dropped the oldest points, and kept their non-finite counts."
            )
        size, *counts = (row[_TOTALS] - before[_TOTALS]).astype(np.int64)
        if any(counts):
            began_unseen = not before[_NUMBER] or row[_ONSET] != before[_ONSET]
            step = int(row[_ONSET] if began_unseen else row[_STEP])
            point = Point(None, size, np.array(counts))
            handle, scalars = summaries.handle(self.series.writer), _record.metadata("scalars")
            for leaf, value in zip((tags.FRACTION, *tags.KINDS), _record.companions(point)):
                _record.write_tensor(
                    handle, step, tags.companion(self.call.tag, leaf), value, scalars
                )
            self.call.nonfinite(step, point, self.instead)


class _Trigger:
    """Empties a ring before it can fill. The traced function owns this, and so the ring's life."""

    def __init__(self, ring: _Ring) -> None:
        self.ring, ring.trigger = ring, weakref.ref(self)
        self.calls, self.next_drain, self.most_per_call = 0, 1, 1
        self.mark = (0, 0.0)

    def __call__(self) -> None:
        if options.current().stop_after:
            self.ring.drain()
            flusher.stop_if_diverged()
        elif self.calls >= self.next_drain:
            self.ring.drain()
            (calls, records), self.mark = self.mark, (self.calls, self.ring.seen[_NUMBER])
            per_call = math.ceil((self.mark[1] - records) / (self.calls - calls))
            self.most_per_call = max(self.most_per_call, per_call)
            self.next_drain = self.calls + max(1, self.ring.rows // 4 // self.most_per_call)
        self.calls += 1


def _drain_before_flush(writer: Any) -> None:
    """Hooks `writer.flush`, which closing it and leaving its `as_default()` also call."""
    if "flush" in vars(writer):
        return
    owner, flush = weakref.ref(writer), type(writer).flush

    def drain_and_flush() -> Any:
        if _tf.in_xla():
            return tf.no_op()
        if tf.executing_eagerly():
            drain()
        return flush(owner())

    writer.flush = _tf.without_autograph(drain_and_flush)


_lock = threading.RLock()
_rings: list[_Ring] = []
ledger.collectors.append(drain)

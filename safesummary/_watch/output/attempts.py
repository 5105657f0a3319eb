"""Writes down for the report how each attempt at training began, went and ended."""

from __future__ import annotations

import time
import uuid
import weakref
from typing import Any, Callable

from ..._core import ledger, records
from ..._core.records import Counts, End, Start
from ..._live import writer_thread
from ..._live.record import event, metadata
from ..._live.sink import Sink, sinks
from ..._tf import tf
from ..types import Description, Position, Reading

Standing = Callable[[], Counts]
"""Gives those fields of the counts that tell how one optimizer stands now."""

_MOST_OPTIMIZERS = 8


class Attempt:
    """The attempt that is logging to one sink. That sink keeps it alive, and calls it to flush."""

    def __init__(self, fit: object) -> None:
        self.name = uuid.uuid4().hex[:12]
        self.fit = fit
        self._counts = Counts()
        self._standings: dict[int, Standing] = {}
        self._changed_at: float | None = None

    def count(
        self, standing: Standing, update: Reading | None, position: Position | None, is_lost: bool
    ) -> None:
        """Notes an `update`, or with None another stage of a step."""
        with ledger.lock:
            updates, skipped, number, *_ = self._counts
            number = update.number if update else number
            epoch = position.epoch if position else None
            self._counts = Counts(updates + bool(update), skipped + is_lost, number, epoch)
            self._standings[id(standing)] = standing
            if len(self._standings) > _MOST_OPTIMIZERS:
                del self._standings[next(iter(self._standings))]
            self._changed_at = time.time()

    def __call__(self, sink: Sink, is_last: bool) -> None:
        if is_last:
            self.end(sink, End(records.FAILED, sink.closed_by) if sink.closed_by else End())
        else:
            self._put_counts(sink)

    def end(self, sink: Sink, how: End) -> None:
        if sink.before_flush is self:
            sink.before_flush = None
            self._put_counts(sink)
            put(sink, self.name, how)

    def _put_counts(self, sink: Sink) -> None:
        with ledger.lock:
            counts = self._counts
            standings = list(self._standings.values())
            changed_at = self._changed_at
            self._changed_at = None
        if changed_at is not None:
            now = [standing() for standing in standings]
            counts = counts._replace(
                loss=now[0].loss,
                in_a_row=max(each.in_a_row for each in now),
                is_set_back=any(each.is_set_back for each in now),
                is_finite=all(each.is_finite for each in now),
                blown_up_at=min(filter(None, (each.blown_up_at for each in now)), default=None),
            )
            put(sink, self.name, counts, changed_at)


_trained: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""For each watcher and each model: the log directory of its latest attempt."""


def of(sink: Sink | None) -> Attempt | None:
    found = sink.before_flush if sink else None
    return found if isinstance(found, Attempt) else None


def go_on(
    sink: Sink, owner: object, description: Description, number: int, position: Position | None
) -> Attempt:
    """The attempt that an update of `owner` belongs to, which it may begin."""
    attempt = of(sink)
    if attempt is None or owner not in _trained:
        trainers = [owner, position.model] if position else [owner]
        continues = any(_trained.get(each) == sink.run for each in trainers)
        _trained.update(dict.fromkeys(trainers, sink.run))
    if attempt is None:
        attempt = Attempt(position and position.model)
        sink.before_flush = attempt
        epoch, epochs = (position.epoch, position.epochs) if position else (None, None)
        put(sink, attempt.name, Start(number, epoch, epochs, continues, description.replica == 0))
    return attempt


def end_fit(model: object, how: End) -> None:
    """Ends the attempts of a model's `fit`, once its readings have arrived. This does not wait."""

    def end() -> None:
        for sink in sinks():
            attempt = of(sink)
            if attempt and attempt.fit is model:
                attempt.end(sink, how)

    writer_thread.hand_over(end, ())


def as_event(attempt: str, content: records.Content, at: float | None = None) -> bytes:
    payload = tf.make_tensor_proto(records.encode(attempt, content)).SerializeToString()
    return event(records.TAG, metadata(records.PLUGIN), payload, 0, at or time.time())


def put(sink: Sink, attempt: str, content: records.Content, at: float | None = None) -> None:
    """A record causes no flush."""
    made = as_event(attempt, content, at)
    if writer_thread.thread.is_current():
        sink.put(b"", made)
    else:
        writer_thread.hand_over(lambda: sink.put(b"", made), [sink])

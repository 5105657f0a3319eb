"""Where Keras' `fit` is, so that a reading which arrives late still gets its epoch and batch."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Any, Hashable, Iterator, Sequence

from ..._live import writer_thread
from ..._tf import tf
from ..types import Position
from .tally import Tally


class Progress:
    """Where a model's `fit` was when it made the call whose readings are now being received."""

    def __init__(self) -> None:
        self.position: Position | None = None
        self.steps_per_call = 1
        self.eager_clocks: dict[Hashable, Clock] = {}
        self.tallies: Sequence[Tally] = ()
        """Those of the step that the program's thread has called last."""
        self.first_counts: dict[Tally, Any] = {}
        """What each tally of this epoch read before its first step."""

    def move_to(self, position: Position | None) -> None:
        """The writer thread does it, in order with the readings, so the step needs no input."""
        writer_thread.hand_over(functools.partial(setattr, self, "position", position), ())


_by_model: weakref.WeakKeyDictionary[Any, Progress] = weakref.WeakKeyDictionary()
"""A model's traced functions outlive a `fit`, and go on reading the same `Progress`."""
_running: list[tuple[int, Progress]] = []
"""That of each running `fit`, with its thread."""


@contextlib.contextmanager
def of_fit(model: Any, steps_per_call: int) -> Iterator[Progress]:
    progress = _by_model.setdefault(model, Progress())
    progress.steps_per_call = steps_per_call
    entry = threading.get_ident(), progress
    _running.append(entry)
    try:
        yield progress
    finally:
        _running.remove(entry)
        progress.move_to(None)


def _current() -> Progress:
    running = list(_running)
    own = [progress for thread, progress in running if thread == threading.get_ident()]
    if not own and tf.distribute.has_strategy():  # a replica runs on a thread of its own
        own = [progress for _, progress in running]
    return own[-1] if own else Progress()


def note_step(tallies: Sequence[Tally]) -> None:
    """Runs before a step that can be skipped."""
    if _running:
        progress = _current()
        progress.tallies = tallies
        for tally in tallies:
            if tally not in progress.first_counts:
                progress.first_counts[tally] = tally.read()


def eager_clock(key: Hashable) -> Clock:
    """The clock that all eager updates with this `key` share, as the calls of a trace do."""
    return _current().eager_clocks.setdefault(key, Clock())


class Clock:
    """Dates the updates of one trace, whose readings may arrive several batches late."""

    def __init__(self) -> None:
        self._progress = _current()
        self._last: Position | None = None
        self._repeats = 0

    def read(self) -> Position | None:
        """The position of the next reading. Call it once for each."""
        first = self._progress.position
        self._repeats = self._repeats + 1 if first is self._last else 0
        self._last = first
        later = min(self._repeats, self._progress.steps_per_call - 1)
        return first and first._replace(batch=first.batch + later)

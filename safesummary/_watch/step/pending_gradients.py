"""Gradients that have been computed, and that no optimizer has been given yet.

Every eager step has them between its tape and its update. A function has them if it returns or
accumulates its gradients. Bad ones raise no alarm by themselves, because the program may yet throw
them away. They are kept by their weights, for the finding of the update that gets them.
"""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from typing import AbstractSet, Callable, Iterable, NamedTuple, Sequence

from ..._core import ledger
from ..._live import pausing
from ..._live.sink import Sink
from ..._tf.training import variables
from ..._tf.training.variables import Variable
from ..._tf.types import Tensor
from ..explaining import Look
from ..replay.diagnose import Diagnose
from ..stores import Stores
from ..types import Aftermath, Description, Diagnosis, Position, Reading, Sources
from ..watcher import Watcher
from . import state
from .journal import Journal

_MOST_TAPES = 8
"""The gradients of so many eager tapes can wait at once."""

Identities = Iterable[Sequence[int]]
"""As in a `Description`."""


class BadGradients(NamedTuple):
    """A computation of gradients that was not finite, and the replay that can explain it."""

    description: Description
    reading: Reading
    diagnose: Diagnose
    position: Position | None = None
    look: Look = Aftermath


class Taped(NamedTuple):
    """What an eager step's update must know of its last tape.

    Attributes:
        sources: its batch, if its gradients may be a spike.
    """

    loss: Tensor | None
    sources: Sources = Sources()


class Waiting(NamedTuple):
    """All that was computed for some weights since their last update.

    Attributes:
        calls: how often gradients were computed.
        first_bad: the first of those that were not finite, which came in call `bad_call`.
        later_bad_calls: how many after that one were not finite either.
        taped: None if they came from a function.
        first_left_out: the first of the bad ones whose step was skipped, which is all that it did.
        left_out: the number in the reading of each of those.
    """

    calls: int = 0
    first_bad: BadGradients | None = None
    bad_call: int = 0
    later_bad_calls: int = 0
    taped: Taped | None = None
    first_left_out: BadGradients | None = None
    left_out: tuple[int, ...] = ()

    def dated(self, diagnosis: Diagnosis) -> Diagnosis:
        """Adds to the `diagnosis` of `first_bad` which of the calls it is about."""
        return diagnosis._replace(earlier_call=self.bad_call, later_bad_calls=self.later_bad_calls)


class Pending:
    """The gradients of one set of weights: those of all functions, or those of one thread's tapes.

    Attributes:
        stores: where the checks in those functions keep their state and their evidence.
        journal: what those functions have written since the last update of these weights.
    """

    def __init__(self, weight: Variable) -> None:
        self._weight = weakref.ref(variables.unwrapped(weight))
        self.stores = Stores()
        self.journal = Journal()
        self.waiting = Waiting()
        self._is_evidence_spent = False
        self._generation = ledger.generation()

    def is_orphaned(self) -> bool:
        """Whether its weights are gone, so that other variables may now have their identities."""
        return self._weight() is None

    def add(self, is_bad: bool, bad: BadGradients | None, taped: Taped | None = None) -> None:
        """Notes one more computation. Only the first that `is_bad` comes with its replay."""
        with _lock:
            waiting = self.waiting._replace(calls=self.waiting.calls + 1, taped=taped)
            if waiting.first_bad:
                waiting = waiting._replace(later_bad_calls=waiting.later_bad_calls + is_bad)
            elif bad:
                waiting = waiting._replace(first_bad=bad, bad_call=waiting.calls)
            self.waiting = waiting

    def leave_out(self, bad: BadGradients) -> None:
        """Notes that all was put back which the step that computed these gradients wrote."""
        with _lock:
            self.waiting = self.waiting._replace(
                first_left_out=self.waiting.first_left_out or bad,
                left_out=(*self.waiting.left_out, bad.reading.number),
            )

    def take(self) -> Waiting:
        with _lock:
            waiting = self.waiting
            self.waiting = Waiting()
            self._is_evidence_spent |= waiting.first_bad is not None
        return waiting

    def before_call(self) -> None:
        """Once an update has had its chance to read the evidence, other evidence may replace it."""
        pausing.pause_if_asked()
        if self.waiting.first_bad:
            ledger.collect()  # the reading of an update that took them may be on its way
        is_reset = self._generation != ledger.generation()
        if not (is_reset or self._is_evidence_spent):
            return
        ledger.collect()
        with _lock:
            self.waiting = Waiting(0 if is_reset else self.waiting.calls)
            self._is_evidence_spent = False
            self._generation = ledger.generation()
        self.stores.rearm(count_afresh=is_reset)


class _Key(NamedTuple):
    weights: frozenset[int]
    thread: int | None
    """None for the gradients of functions."""


_lock = threading.RLock()
_by_key: weakref.WeakValueDictionary[_Key, Pending] = weakref.WeakValueDictionary()
"""A graph keeps those of its function alive, and `_of_latest_tapes` the others."""
_of_latest_tapes: collections.OrderedDict[_Key, Pending] = collections.OrderedDict()


def of_functions(weights: Sequence[Variable]) -> Pending:
    return _pending(weights, None)[1]


def of_tapes(weights: Sequence[Variable]) -> Pending:
    with _lock:
        key, pending = _pending(weights, threading.get_ident())
        _of_latest_tapes[key] = pending
        _of_latest_tapes.move_to_end(key)
        if len(_of_latest_tapes) > _MOST_TAPES:
            _of_latest_tapes.popitem(last=False)
    return pending


def _pending(weights: Sequence[Variable], thread: int | None) -> tuple[_Key, Pending]:
    key = _Key(flat(map(variables.identities, weights)), thread)
    with _lock:
        pending = _by_key.get(key)
        if pending is None or pending.is_orphaned():
            pending = Pending(weights[0])
            _by_key[key] = pending
    return key, pending


def take(identities: Identities, thread: int | None = None) -> list[Waiting]:
    """What waits for any of these weights. An eager update leaves other threads' tapes alone."""
    if not _by_key:
        return []
    weights = flat(identities)
    with _lock:
        found = [
            (key, pending)
            for key, pending in list(_by_key.items())
            if not (weights.isdisjoint(key.weights) or pending.is_orphaned())
            if thread is None or key.thread in (None, thread)
        ]
        for key, _ in found:
            _of_latest_tapes.pop(key, None)
        return [pending.take() for _, pending in found]


def exist() -> bool:
    return bool(_by_key)


def settle(weights: AbstractSet[int], was_skipped: Callable[[], bool]) -> None:
    """After an update: if that was skipped, so are the calls that returned its gradients."""
    with _lock:
        found = [pending for key, pending in list(_by_key.items()) if key.weights & weights]
    for pending in (pending for pending in found if pending.journal.by_identity):
        if was_skipped():
            going = state.among(pending.journal.written())
            pending.journal.put_back(each for each in going if not state.is_generator(each))
        pending.journal = Journal()


def report_left_out(
    taken: Sequence[Waiting], owner: Watcher, sink: Sink | None, update: Reading
) -> None:
    """Tells of the batches that were left out of an `update`. If that is skipped, it is one."""
    for waiting in taken:
        first = waiting.first_left_out
        if first is None or first.description.options.bad_update != "skip":
            continue
        has_evidence = first.reading.alarm and not update.skipped
        for number in waiting.left_out[: len(waiting.left_out) - update.skipped]:
            alarm = has_evidence and number == first.reading.number
            reading = first.reading._replace(number=number, alarm=alarm)
            owner.receive(
                sink, first.description, reading, first.position, first.diagnose, first.look
            )


def traced_back(own: Diagnose, taken: Sequence[Waiting]) -> Diagnose:
    """An update's `own` replay, followed by that of the gradients if they came to it bad."""
    earlier = next((waiting for waiting in taken if waiting.first_bad), None)

    def diagnose() -> Diagnosis:
        found = own()
        if earlier is None or earlier.first_bad is None or not found.is_from_elsewhere:
            return found
        carrier = found.cause.name if found.cause and found.cause.kind == "variable" else None
        return earlier.dated(earlier.first_bad.diagnose())._replace(carrier=carrier)

    return diagnose


def flat(identities: Identities) -> frozenset[int]:
    return frozenset(itertools.chain.from_iterable(identities))

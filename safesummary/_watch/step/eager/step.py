"""Follows an eager step as a whole, since it has no graph to show what it writes.

Under `strategy.run`, and so in Keras' `fit`, the step is that call. A loop that is written by hand
has no end that we can see, so its step runs from the tape to the optimizer.
"""

from __future__ import annotations

import contextlib
import enum
import threading
import weakref
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from ...._core import blowup, options
from ...._live import destination
from ...._tf import private_variables, replica_id, tf
from ...._tf.training import variables
from ...._tf.training.variables import Handle, Variable
from ...._tf.types import Tensor
from ...replay import origins
from ...replay.recording import Recording
from ...types import Description, Diagnosis, Position, Reading
from ...watcher import Watcher
from .. import inspection, journal, norms, pending_gradients, progress, state
from ..differentiations import Differentiation
from ..journal import Journal
from ..pending_gradients import BadGradients, Pending
from ..tally import EagerTally
from ..update import State

OUTSIDE_THE_TAPE = Diagnosis(obstacle="That was outside the tape, where watch cannot name the op.")
_MOST_COMPARED = 4096
"""Keeping a larger tensor that is the value of a weight would make the update copy it."""


class Phase(enum.IntEnum):
    """How far a step has got. It never goes back."""

    FORWARD = 0
    SOUND_GRADIENTS = 1
    BAD_GRADIENTS = 2
    UPDATED = 3
    SKIPPED = 4


class FinishedUpdate(NamedTuple):
    owner: Watcher
    description: Description
    reading: Reading
    position: Position | None


class EagerStep:
    """The current step of one thread, or of the replicas of one strategy.

    Attributes:
        used: the handles of the variables that its latest bad tape used.
        written_outside: variables that were assigned between steps. They do not go back, but a
            finding names those that hold NaN.
        is_scaled: whether an optimizer has multiplied the step's loss by a dynamic scale.
    """

    def __init__(self) -> None:
        self.used: list[Handle] = []
        self.written_outside: weakref.WeakValueDictionary[int, Variable]
        self.written_outside = weakref.WeakValueDictionary()
        self._tally = EagerTally()
        self._usual_norms: dict[int, float] = {}
        """That of the gradients of late, by the `id` of their first weight."""
        self._open_tapes = 0
        self._replicas_in_optimizer: set[int] = set()
        self._writes_late = True
        """Whether the previous step wrote state after its update, which may have to be undone."""
        self._begin()

    def _begin(self, is_bounded: bool = False) -> None:
        self.phase = Phase.FORWARD
        self.is_scaled = False
        self._is_bounded = is_bounded
        """Whether the step is a call of `strategy.run`."""
        self._journal = Journal()
        self._of_optimizers: Journal | None = None
        self._has_gradients = False
        self._read: set[int] = set()
        """The identities of the variables that its tapes have read."""
        self._computed_from: list[Tensor] = []
        """The handles and the small tensors that a loss was made from."""
        self._unapplied: list[frozenset[int]] = []
        """The weights of each computation of gradients that no update has had yet."""
        self._left_out: tuple[Pending, BadGradients] | None = None
        """Its latest bad gradients and where they wait, if they are a reason to skip it."""
        self._updates: list[FinishedUpdate] = []

    def is_under_way(self) -> bool:
        return self._is_bounded or self._open_tapes > 0

    @contextlib.contextmanager
    def bounded(self) -> Iterator[None]:
        """Around a `strategy.run`. Call `end_bounded` at the end of the block."""
        self._begin(is_bounded=True)
        try:
            yield
        finally:
            self._begin()

    def open_tape(self, is_entered_again: bool) -> None:
        """A new tape begins a new step, unless a bad one may still be waiting for its update."""
        goes_on = self.is_under_way() or (is_entered_again and self.phase == Phase.FORWARD)
        self._open_tapes += 1
        if goes_on:
            return
        if self.phase == Phase.BAD_GRADIENTS or (self.phase == Phase.UPDATED and self._left_out):
            self._mend_forward_pass()
        if self.phase == Phase.BAD_GRADIENTS:
            self._unapplied = []
        else:
            self._begin()

    def close_tape(self) -> None:
        self._open_tapes -= 1

    def _mend_forward_pass(self) -> None:
        """The program may have thrown bad gradients away. Their NaN must not spoil this batch."""
        self._forget_what_the_program_restored()
        taped = state.among([variable for variable, entry in self._journal if entry.is_under_tape])
        spoiled = filter(state.can_spoil_a_step, self._journal.newly_spoiled())
        if self._left_out and not {*map(id, taped)}.isdisjoint(map(id, spoiled)):
            self._put_back(taped)
            self._journal.forget(taped)
            self._count_as_left_out()
        self._left_out = None

    def _count_as_left_out(self) -> None:
        assert self._left_out is not None
        pending, bad = self._left_out
        pending.leave_out(bad._replace(reading=bad.reading._replace(skipped=True)))

    def _forget_what_the_program_restored(self) -> None:
        for variable, entry in self._journal:
            seen = entry.value  # a restore writes by ops of its own, which no hook sees
            now = None if seen is None else journal.read(variable).numpy().tobytes()
            if seen is not None and seen.numpy().tobytes() != now:
                entry.is_under_tape = False
                entry.value = None
        spoiled = set(map(id, self._journal.newly_spoiled()))
        later = (variable for variable, entry in self._journal if not entry.is_under_tape)
        sound = (variable for variable in later if id(variable) not in spoiled)
        self._journal.forget(variable for variable in sound if not state.is_metric(variable))

    def is_in_optimizer(self) -> bool:
        return bool(self._replicas_in_optimizer) and replica_id() in self._replicas_in_optimizer

    def has_gradients(self) -> bool:
        """Whether a tape has given some, and none is open."""
        return self._has_gradients and not self._open_tapes

    def wants_writes(self) -> bool:
        if self.is_in_optimizer():
            return self._of_optimizers is not None
        return self._open_tapes > 0 or options.current().bad_update != "apply"

    def has_begun(self) -> bool:
        return self.is_under_way() or self.phase != Phase.FORWARD

    def before_write(self, variable: Variable, is_by_function: bool = False) -> None:
        if self._of_optimizers is not None and self.is_in_optimizer():
            self._of_optimizers.note(variable)
        elif private_variables.is_ours(variable):
            return
        elif self.has_begun():
            entry = self._journal.note(variable)
            entry.is_under_tape = self._open_tapes > 0
            entry.is_in_layer |= bool(origins.running.calls)
            entry.is_by_function |= is_by_function
            # What follows the gradients may be made from them, and they have a check of their own.
            if entry.is_under_tape or not self._unapplied:
                entry.is_judged = state.can_spoil_a_step(variable)
        elif inspection.is_inspected(variable):
            self.written_outside[id(variable)] = variable

    def judged(self) -> list[State]:
        entries = (self._journal.by_identity[key] for key in self._needed())
        return [entry.as_state() for entry in entries if entry.is_judged]

    def _needed(self) -> list[int]:
        """What it has written that a loss was made from, or that a layer carries on."""
        entries = list(self._journal.by_identity.items())
        needed = {key for key, entry in entries if entry.is_in_layer and key in self._read}
        if any(entry.is_by_function for _, entry in entries):  # which does not show its layers
            of_layers = pending_gradients.flat(map(variables.identities, origins.layer_state()))
            needed.update(
                key for key, entry in entries if entry.is_by_function and key in of_layers
            )
        needed.update(map(id, self._computed_from))
        return [key for key, entry in entries if key in needed or entry.gave(self._computed_from)]

    def add_gradients(self, found: Differentiation, recording: Recording) -> None:
        self.phase = max(self.phase, Phase.SOUND_GRADIENTS)
        self._unapplied.append(pending_gradients.flat(map(variables.identities, found.sources)))
        self._has_gradients = True
        self._read.update(recording.first_reads)
        if self._is_bounded or self._journal.by_identity:
            inputs = recording.inputs_behind([*found.gradients, found.loss])
            self._computed_from += [x for x in inputs if variables.size(x) <= _MOST_COMPARED]

    def has_leapt(self, found: Differentiation, norm: float) -> bool:
        """Whether a tape's gradients come near a spike. Only then is their batch worth finding."""
        key = id(found.sources[0])
        usual = self._usual_norms.pop(key, norm)
        self._usual_norms = {
            **dict(list(self._usual_norms.items())[-8:]),
            key: min(norm, 2 * usual + 1),
        }
        return norm > max(blowup.FACTOR, usual * blowup.FACTOR**0.5)

    def note_bad_tape(self, recording: Recording) -> None:
        self.phase = max(self.phase, Phase.BAD_GRADIENTS)
        gauges = self._journal.by_identity.keys() - set(self._needed())
        handles = filter(variables.spec, recording.outside.values())
        self.used = [handle for handle in handles if id(handle) not in gauges]
        for key, entry in self._journal.by_identity.items():  # a function does not show its reads
            recording.first_reads.setdefault(key, entry.before)
            entry.as_state()  # which notes its value, so that a later restore shows

    def may_leave_out(self, pending: Pending, bad: BadGradients) -> None:
        self._left_out = pending, bad

    def take_gradients(self, weights: frozenset[int]) -> list[State]:
        """Runs before an update, and gives the state for its check. A GAN's last one has all."""
        self._unapplied = [keys for keys in self._unapplied if weights.isdisjoint(keys)]
        if self._unapplied:
            return []
        found = self.judged()
        for _, entry in self._journal:
            entry.is_judged = False
        return found

    @contextlib.contextmanager
    def in_optimizer(self, description: Description) -> Iterator[None]:
        may_be_undone = self._is_bounded and self._writes_late and not description.has_other_workers
        if may_be_undone and self._of_optimizers is None:
            self._of_optimizers = Journal()
        self._replicas_in_optimizer.add(replica_id())
        try:
            yield
        finally:
            self._replicas_in_optimizer.discard(replica_id())

    def skip(self) -> None:
        """Undoes the step so far. Without gradients of its own, it may be clearing their sums."""
        self.phase = Phase.SKIPPED
        sound = (made.description for made in self._updates if not made.reading.skipped)
        staying = pending_gradients.flat(keys for each in sound for keys in each.identities)
        written = [each for each in self._journal.written() if id(each.handle) not in staying]
        self._put_back(
            state.among(written) if self._has_gradients else self._journal.newly_spoiled()
        )

    def _put_back(self, written: Sequence[Variable]) -> None:
        draws_again = self._tally.read().last < state.MOST_REDRAWS
        self._journal.put_back(
            each for each in written if draws_again or not state.is_generator(each)
        )

    def after_update(self, made: FinishedUpdate | None) -> None:
        """`made` is None if the update was in a function, which has had all of the gradients."""
        self.phase = max(self.phase, Phase.UPDATED)
        if made is None:
            self._unapplied = []
        else:
            self._updates.append(made)
        if not (self._is_bounded or self._unapplied):
            self._tally.add(self.phase == Phase.SKIPPED)
            self._begin()

    def end_bounded(self) -> None:
        if self.phase == Phase.FORWARD:
            return
        if self.phase == Phase.BAD_GRADIENTS and self._left_out and self._has_spoiled_state():
            self._count_as_left_out()
            self.skip()
        elif self.phase == Phase.SKIPPED:
            self.skip()
        elif self._updates:
            self._check_late_state(self._updates[-1])
        progress.note_step([self._tally])
        self._tally.add(self.phase == Phase.SKIPPED)

    def _has_spoiled_state(self) -> bool:
        """A sum of gradients that have overflowed must reach the optimizer, to lower its scale."""
        if self.is_scaled:
            return not np.isfinite(norms.half_squares([], self.judged())).all()
        return any(map(state.can_spoil_a_step, self._journal.newly_spoiled()))

    def _check_late_state(self, last: FinishedUpdate) -> None:
        has_overflowed = last.description.is_scaled and not np.isfinite(last.reading.norm)
        late = [] if has_overflowed else self.judged()
        self._writes_late = any(entry.is_judged for _, entry in self._journal)
        sizes = norms.half_squares([], late)
        names = [written.name for written, size in zip(late, sizes) if not np.isfinite(size)]
        if not names:
            return
        has_one_optimizer = len({made.owner for made in self._updates}) == 1
        noted = self._of_optimizers
        weights = pending_gradients.flat(last.description.identities)
        # An old optimizer writes by ops of its own, which no hook sees.
        if noted is not None and has_one_optimizer and weights <= noted.by_identity.keys():
            noted.put_back(noted.written())
            self._updates = []
        self.skip()
        description = last.description.of_late_state(names, keeps_update=bool(self._updates))
        reading = Reading.of_spoiled_state(last.reading.number, len(names))
        sink = destination.default_sink()
        last.owner.receive(sink, description, reading, last.position, lambda: OUTSIDE_THE_TAPE)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.step = EagerStep()


_this_thread = _ThisThread()
_by_strategy: weakref.WeakKeyDictionary[Any, EagerStep] = weakref.WeakKeyDictionary()


def current() -> EagerStep:
    """A strategy runs its replicas on threads of their own, one at a time."""
    if not tf.distribute.has_strategy():
        return _this_thread.step
    strategy = tf.distribute.get_strategy()
    if strategy not in _by_strategy:
        _by_strategy[strategy] = EagerStep()
    return _by_strategy[strategy]

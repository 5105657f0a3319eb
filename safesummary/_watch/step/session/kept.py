"""The state that a Session's run writes. It is fetched before the run, and fed back after it."""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import Any, Callable, Iterable, Iterator, Sequence

import numpy as np

from ...._tf.training import variables
from ...._tf.training.variables import Variable
from .. import inspection, state

Run = Callable[..., Any]
"""Stock's `run` of one Session."""
Values = dict
"""Arrays by the `id` of their variable."""

_LONGEST_WAIT = 1.0
"""In seconds. A run that is under way may itself be waiting for the next, as through a queue."""


class Keeper:
    """Keeps the state from before each run of one Session, which several threads may share.

    A bad run spoils that state until it is put back, and so also spoils the runs beside it. Those
    keep the last sound values instead, and new ones wait until all of them have ended.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running = 0
        self._begun = 0
        self._is_mending = False
        self._latest: Values = {}

    @contextlib.contextmanager
    def keeping(self, run: Run, kept: Sequence[Variable]) -> Iterator[Values]:
        """Around a run. Gives what the `kept` variables hold before it."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_mending, _LONGEST_WAIT)
            self._is_mending = False
            is_alone = self._running == 0
            self._running += 1
            self._begun += 1
            turn = self._begun
        try:
            before = dict(zip(map(id, kept), fetch(run, kept)))
            with self._changed:
                for key in () if is_alone and turn == self._begun else before.keys() & self._latest:
                    if state.is_newly_spoiled(before[key], self._latest[key]):
                        before[key] = self._latest[key]
                self._latest.update(before)
            yield before
        finally:
            with self._changed:
                self._running -= 1
                self._is_mending &= self._running > 0
                self._changed.notify_all()

    def put_back(self, run: Run, going: Iterable[Variable], before: Values) -> None:
        self._is_mending = True
        going = list(going)
        while going:  # variables that share an initial value cannot be fed in one run
            by_feed = {variable.initializer.inputs[1]: variable for variable in going}
            feeds = {tensor: before[id(variable)] for tensor, variable in by_feed.items()}
            run([variable.initializer for variable in by_feed.values()], feeds)
            done = set(map(id, by_feed.values()))
            going = [variable for variable in going if id(variable) not in done]


class SessionInspection:
    """As an `Inspection`, for those of the `used` variables that are worth it."""

    def __init__(self, run: Run, used: Iterable[Variable]) -> None:
        self._variables = list(filter(inspection.is_inspected, used))
        self._at_first = list(map(inspection.size_of, fetch(run, self._variables)))

    def spoiled(self, run: Run) -> list[str]:
        sizes = map(inspection.size_of, fetch(run, self._variables))
        are_worse = map(inspection.is_worse, sizes, self._at_first)
        return list(map(variables.name_of, itertools.compress(self._variables, are_worse)))


def fetch(run: Run, wanted: Sequence[Variable]) -> list[np.ndarray]:
    """Copies, since on a CPU a Session can give a variable's own memory."""
    return list(map(np.array, run(list(wanted)))) if wanted else []

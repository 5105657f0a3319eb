"""Looks at the variables after a skip, so that nothing is claimed that was not checked."""

from __future__ import annotations

import weakref
from typing import Iterable, Mapping

import numpy as np

from ... import _tf
from ..._live import pausing
from ..._tf import op_order, tf
from ..._tf.training import graphs, variables
from ..._tf.training.variables import Variable
from ..._tf.types import Op
from ..decide import arrays
from ..guarding import warn_on_error
from ..types import Aftermath
from . import state

_FINITE_TESTS = ("IsFinite", "IsNan", "IsInf")


class Inspection:
    """The variables that a step uses, apart from the weights, which each reading covers.

    Attributes:
        has_own_check: as in an `Aftermath`.
        put_back: the identities of those that the step puts back, and so may spoil for a moment.
    """

    def __init__(self) -> None:
        self.has_own_check = False
        self.put_back: set[int] = set()
        self._confirmed: set[int] = set()
        self._variables: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}
        self._at_first: dict[int, float] | None = None
        """The size of each before the first step. A NaN or an Inf of that time is meant."""

    def add(self, used: Iterable[Variable], names: Mapping[int, str]) -> None:
        """`names` are by identity, where they are better than the variables' own."""
        for variable in filter(is_inspected, used):
            identity = variables.identities(variable)[0]
            self._variables[identity] = variable
            self._names[identity] = names.get(identity) or variables.name_of(variable)

    def before_step(self) -> None:
        if self._at_first is None:
            self._at_first = {}
            with warn_on_error("cannot tell which Inf is meant"):
                self._at_first = self._measure()

    def look(self) -> Aftermath:
        """Holds the program only if something new seems to be spoiled."""
        spoiled = self._spoiled()
        if not spoiled <= self._confirmed:
            with pausing.program_paused():
                spoiled = self._spoiled() - (set() if pausing.is_between_steps() else self.put_back)
        self._confirmed = spoiled
        return Aftermath(sorted(self._names[key] for key in spoiled), self.has_own_check)

    def _spoiled(self) -> set[int]:
        first = self._at_first or {}
        return {key for key, size in self._measure().items() if is_worse(size, first.get(key, 0.0))}

    def _measure(self) -> dict[int, float]:
        sizes = {}
        with _tf.eagerly(), _tf.without_op_callbacks():
            for key, variable in list(self._variables.items()):
                try:
                    sizes[key] = size_of(variables.read(variable.handle).numpy())
                except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
                    continue  # the step itself is about to initialize it
        return sizes


def size_of(value: np.ndarray) -> float:
    """Its largest value, or NaN if it holds one. So a -Inf is taken for a mask."""
    return float(np.max(arrays.widened(np.asarray(value)), initial=0.0))


def is_worse(size: float, at_first: float) -> bool:
    return not (np.isfinite(size) or np.isnan(at_first) or size == at_first)


def is_inspected(variable: Variable) -> bool:
    is_small_state = not variable.trainable and not state.is_huge(variable)
    return is_small_state and state.can_spoil_a_step(variable)


def raises_on_nan(op: Op) -> bool:
    """Whether it is, or holds, a `check_numerics` or an assertion about NaN or Inf."""
    types = {inner.type for inner in graphs.all_ops(op)}
    if any(kind.startswith("CheckNumerics") for kind in types):
        return True
    if "Assert" not in types:
        return False
    types |= {earlier.type for earlier in op_order.upstream([op])}
    return not types.isdisjoint(_FINITE_TESTS)

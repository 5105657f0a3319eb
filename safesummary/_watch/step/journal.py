"""Keeps in Python what variables held before eager ops or a function wrote to them."""

from __future__ import annotations

import weakref
from typing import Iterable, Iterator

import numpy as np

from ..._tf import private_variables
from ..._tf.training import variables
from ..._tf.training.variables import Variable
from ..._tf.types import Tensor
from ..replay import origins
from . import norms
from .update import State


class Entry:
    """A variable that has been written, and what it held before that.

    Attributes:
        is_judged: whether it makes the step bad by no longer being finite, if training needs it.
        is_in_layer: whether a layer has written it.
        is_by_function: whether a `tf.function` has.
        is_under_tape: whether the latest write was.
        value: what it holds now, if that has been read.
    """

    def __init__(self, variable: weakref.ref[Variable], before: Tensor) -> None:
        self.variable = variable
        self.before = before
        self.is_judged = False
        self.is_in_layer = False
        self.is_by_function = False
        self.is_under_tape = False
        self.value: Tensor | None = None

    def as_state(self) -> State:
        if self.value is None:
            self.value = read(self.variable())
        has_one_shape = self.value.shape == self.before.shape
        return State(name_of(self.variable()), self.value, self.before if has_one_shape else None)

    def gave(self, tensors: Iterable[Tensor]) -> bool:
        """Whether one of them is its value. TensorFlow may read a variable unseen by any hook."""
        if not self.is_judged:
            return False
        own = self.before.dtype, self.before.shape
        alike = [x.numpy().tobytes() for x in tensors if (x.dtype, x.shape) == own]
        values = [self.before.numpy(), self.as_state().value.numpy()] if alike else []
        # A constant may well be all 0 or all 1, and a copy of the batch may hold NaN.
        telling = (x for x in values if not (np.isin(x, (0, 1)).all() or (x != x).any()))
        return any(value.tobytes() in alike for value in telling)


class Journal:
    """The entries of some writes, by the identity of the variable. It keeps no variable alive."""

    def __init__(self) -> None:
        self.by_identity: dict[int, Entry] = {}

    def note(self, variable: Variable) -> Entry:
        """Runs before each write."""
        key = id(variable.handle)
        known = self.by_identity
        if key not in known:
            forget = weakref.ref(variable, lambda _: known.pop(key, None))
            known[key] = Entry(forget, read(variable))
        known[key].value = None
        return known[key]

    def __iter__(self) -> Iterator[tuple[Variable, Entry]]:
        pairs = [(entry.variable(), entry) for entry in list(self.by_identity.values())]
        return (pair for pair in pairs if pair[0] is not None)

    def written(self) -> list[Variable]:
        return [variable for variable, _ in self]

    def put_back(self, written: Iterable[Variable]) -> None:
        for variable in written:
            entry = self.by_identity[id(variable.handle)]
            variables.assign(variable.handle, entry.before)
            entry.value = None

    def forget(self, written: Iterable[Variable]) -> None:
        for variable in written:
            del self.by_identity[id(variable.handle)]

    def newly_spoiled(self) -> list[Variable]:
        floats = [pair for pair in self if pair[0].dtype.is_floating]
        sizes = norms.half_squares([], [entry.as_state() for _, entry in floats])
        return [variable for (variable, _), size in zip(floats, sizes) if not np.isfinite(size)]


def read(variable: Variable) -> Tensor:
    return private_variables.read(variable.handle, variable.dtype)


def name_of(variable: Variable) -> str:
    handle = variable.handle
    if not hasattr(handle, "_safesummary_name"):  # the search goes through every layer
        handle._safesummary_name = origins.variable_names([variable], ())[id(handle)]
    return handle._safesummary_name

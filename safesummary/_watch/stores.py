"""Where a check keeps its state, and the evidence of a bad step, from one update to the next."""

from __future__ import annotations

import weakref
from typing import Hashable, NamedTuple

import numpy as np

from .. import _tf
from .._tf import private_variables, tf
from .._tf.training.variables import Variable
from .._tf.types import DType
from .types import CheckState


class Pack(NamedTuple):
    """A kind of variable for evidence. Traces of one step share those that are of the same kind.

    Attributes:
        content: "weights", "batch" or "shapes" for a vector, or else a key of its one source.
            `StoredEvidence` pairs that with what the evidence is kept for.
        shape: only XLA must know it beforehand.
        is_vector: False if it holds one source as that is.
    """

    content: Hashable
    dtype: DType
    shape: tuple[int, ...] | None
    is_vector: bool = True


class InPython:
    """The state of an eager step's check, or of a Session's, to which each run is fed it."""

    def __init__(self) -> None:
        self._state = CheckState()

    def load(self) -> CheckState:
        return self._state

    def store(self, state: CheckState) -> None:
        self._state = state


class InVariable:
    """The state of a traced step's check, which reads and assigns the `variable` by itself."""

    def __init__(self, device: str) -> None:
        self.variable = private_variables.create(np.array(CheckState(), np.float64), device)

    def load(self) -> CheckState:
        with tf.device(None), tf.device(self.variable.device):
            return CheckState(*self.variable.numpy())

    def store(self, state: CheckState) -> None:
        with tf.device(None), tf.device(self.variable.device):
            self.variable.assign(np.array(state, np.float64))


class Stores:
    """All the stores of one owner: one for each replica and each way of running its step.

    It holds no graph. The vectors of evidence live only as long as a trace that uses them.
    """

    def __init__(self) -> None:
        self._in_python: dict[Hashable, InPython] = {}
        self._in_variables: dict[tuple[int, str], InVariable] = {}
        self._vectors: weakref.WeakValueDictionary[tuple[int, str, Pack], Variable]
        self._vectors = weakref.WeakValueDictionary()

    def in_python(self, key: Hashable) -> InPython:
        return self._in_python.setdefault(key, InPython())

    def in_variable(self, weights_device: str) -> InVariable:
        """The store for the replica that is being traced."""
        key = _place(weights_device)
        if key not in self._in_variables:
            self._in_variables[key] = InVariable(key[1])
        return self._in_variables[key]

    def vector(self, pack: Pack, weights_device: str) -> Variable:
        """The variable in which the replica that is being traced sets this `pack` aside."""
        replica, device = _place(weights_device)
        variable = self._vectors.get((replica, device, pack))
        if variable is None:
            dtype = "S1" if pack.dtype == tf.string else pack.dtype.as_numpy_dtype
            zeros = np.zeros(0 if pack.shape is None else pack.shape, dtype)
            variable = private_variables.create(zeros, device, resizable=pack.shape is None)
            self._vectors[replica, device, pack] = variable
        return variable

    def rearm(self, count_afresh: bool = False) -> None:
        """Lets the next bad update raise the alarm. Its evidence will replace what is there."""
        stores: list[InPython | InVariable]
        stores = [*list(self._in_python.values()), *list(self._in_variables.values())]
        for store in stores:
            store.store(CheckState() if count_afresh else store.load().rearmed())


def _place(weights_device: str) -> tuple[int, str]:
    """XLA reaches only the device that it runs on. Outside it, the host spares the GPU's memory."""
    return _tf.replica_id(), weights_device if _tf.in_xla() else "cpu:0"

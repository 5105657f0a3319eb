"""What is kept for each optimizer outside Sessions, and lives as long as that optimizer does."""

from __future__ import annotations

import weakref
from typing import Sequence

import numpy as np

from .. import _tf
from .._core import ledger
from .._tf import tf, variables
from .._tf.optimizers import Optimizer
from .._tf.variables import Variable
from . import check
from .description import Description
from .evidence import Pack
from .monitor import Monitor
from .provenance import quietly

MEMORY = Pack("memory", tf.float64, len(check.Memory()))


class Watcher:
    """It holds no graph. Each trace holds the variables that it uses, and shares them by kind."""

    def __init__(self) -> None:
        self.monitor = Monitor()
        self.eager_memory: dict[int, check.Memory] = {}
        """By replica."""
        self._memories: dict[tuple[int, str, Pack], Variable] = {}
        self._evidence: weakref.WeakValueDictionary[tuple[int, str, Pack], Variable]
        self._evidence = weakref.WeakValueDictionary()

    def variable(self, pack: Pack, device: str) -> Variable:
        """XLA reaches only the device that it runs on, which is the `device` of the weights."""
        device = device if _tf.in_xla() else "cpu:0"
        key = _tf.replica_id(), device, pack
        known = self._memories if pack == MEMORY else self._evidence
        variable = known.get(key)
        if variable is None:
            zeros = np.zeros(pack.capacity or 0, pack.dtype.as_numpy_dtype)
            zeros = zeros if pack.dtype != tf.string else np.array([], "S1")
            variable = known[key] = variables.private_variable(zeros, device, pack.capacity is None)
        return variable

    def before_update(self, description: Description, weights: Sequence[Variable]) -> None:
        """Runs in Python before each step. It waits for the device only before the first."""
        if description.has_other_workers and description.options.bad_update != "apply":
            ledger.collect()  # a worker that stopped later than the others would wait for them
        self.stop_if_diverged()
        if self.monitor.is_new:
            squares = np.zeros(len(weights))
            with quietly("left the first weights unmeasured"), _tf.unobserved():
                squares = check.weight_squares(weights, [None] * len(weights))
            self.monitor.begin(description, squares)

    def stop_if_diverged(self) -> None:
        if self.monitor.is_forgotten:
            self.monitor = Monitor()
            self.clear_alarm()
        elif self.monitor.must_stop or self.monitor.wants_evidence:
            ledger.collect()  # the evidence must have been read before it can be overwritten
            self.clear_alarm()
            self.monitor.expect_evidence()
        self.monitor.stop_if_diverged()

    def clear_alarm(self, count_afresh: bool = False) -> None:
        self.eager_memory = {key: each.cleared() for key, each in self.eager_memory.items()}
        for variable in self._memories.values():
            with tf.device(None), tf.device(variable.device):
                memory = check.Memory(*() if count_afresh else variable.numpy())
                variable.assign(np.array(memory.cleared(), np.float64))


_watchers: dict[int, Watcher] = {}


def of(optimizer: Optimizer) -> Watcher:
    if id(optimizer) not in _watchers:
        _watchers[id(optimizer)] = Watcher()
        weakref.finalize(optimizer, _watchers.pop, id(optimizer), None).atexit = False
    return _watchers[id(optimizer)]


def stop_if_diverged(optimizer: object) -> None:
    """Does nothing for anything but an optimizer that has been watched."""
    if id(optimizer) in _watchers:
        _watchers[id(optimizer)].stop_if_diverged()

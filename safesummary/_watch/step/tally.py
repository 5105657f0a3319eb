"""Counts the runs of a step and its skips, for the function around it and for Keras' `fit`."""

from __future__ import annotations

from typing import NamedTuple, Union

import numpy as np

from ..._tf import private_variables, tf
from ..._tf.training import variables
from ..._tf.types import Graph, Tensor
from ..types import Number


class Counts(NamedTuple):
    """`last` is how many of the latest runs were skipped in a row."""

    runs: Number = 0.0
    skips: Number = 0.0
    last: Number = 0.0


class EagerTally:
    def __init__(self) -> None:
        self._counts = Counts()

    def add(self, is_skipped: bool) -> None:
        runs, skips, last = self._counts
        self._counts = Counts(runs + 1, skips + is_skipped, (last + 1) * is_skipped)

    def read(self) -> Counts:
        return self._counts


class TracedTally:
    """The counts are in a variable, because that reaches out of a branch, a loop or a function."""

    def __init__(self, device: str) -> None:
        self.variable = private_variables.create(np.array(Counts(), np.float64), device)

    def counts(self) -> Counts:
        return Counts(*tf.unstack(self.variable.read_value()))

    def add(self, is_skipped: Tensor, is_last_skipped: Tensor) -> None:
        before = self.counts()
        after = Counts(
            runs=before.runs + 1,
            skips=before.skips + tf.cast(is_skipped, tf.float64),
            last=(before.last + 1) * tf.cast(is_last_skipped, tf.float64),
        )
        self.variable.assign(tf.stack(after), read_value=False)

    def read(self) -> Tensor:
        """The `Counts` as a vector. This does not wait for the device."""
        return private_variables.read(self.variable.handle, tf.float64)

    def since(self, graph: Graph, start: int) -> Counts | None:
        """What the ops of `graph` from the position `start` on add, if they can run the step."""
        for handle in variables.captured_in(graph, self.variable):
            for writer in variables.writers_since(handle, start)[:1]:
                before = Counts(*tf.unstack(variables.read_before(handle, writer)))
                after = Counts(*tf.unstack(variables.read(handle)))
                runs = after.runs - before.runs
                return Counts(runs, after.skips - before.skips, tf.minimum(runs, after.last))
        return None


Tally = Union[EagerTally, TracedTally]

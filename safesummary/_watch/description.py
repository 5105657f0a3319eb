"""What Python needs to know about a call of an optimizer. It holds no part of a graph."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from .._core import options
from .._tf import frames, optimizers, replica_id, tf, variables
from .check import Update


class Code(NamedTuple):
    """A function or a callable object of the program."""

    name: str
    line: frames.Line | None


class Description(NamedTuple):
    names: list[str]
    """Of the weights."""
    identities: list[list[int]]
    whole: list[bool]
    """False for a large table, of which only some rows are checked."""
    state_names: list[str]
    has_loss: bool
    has_rate: bool
    scaled: bool
    is_float16: bool
    optimizer: str
    settings: dict[str, float]
    schedule: Code | None
    constraints: dict[str, Code]
    replica: int
    replicas: int
    local_replicas: int
    options: options.Options

    @property
    def leads(self) -> bool:
        """Whether it is the first replica of this process, whose readings are logged."""
        return self.replica % self.local_replicas == 0

    @property
    def has_other_workers(self) -> bool:
        return self.replicas > self.local_replicas


def describe(update: Update, optimizer: optimizers.Optimizer) -> Description:
    strategy, schedule = tf.distribute.get_strategy(), optimizers.schedule(optimizer)
    names = list(map(variables.name_of, update.weights))
    constraints = zip(names, (getattr(each, "constraint", None) for each in update.weights))
    return Description(
        names=names,
        identities=list(map(variables.identities, update.weights)),
        whole=[rows is None for rows in update.rows],
        state_names=[name for name, _ in update.state],
        has_loss=update.loss is not None,
        has_rate=update.rate is not None,
        scaled=update.scale is not None,
        is_float16=any(
            variables.unwrapped(w).dtype.base_dtype == tf.float16 for w in update.weights
        ),
        optimizer=type(optimizers.innermost(optimizer)).__name__,
        settings=optimizers.settings(optimizer),
        schedule=_code(schedule) if callable(schedule) else None,
        constraints={name: _code(each) for name, each in constraints if each is not None},
        replica=replica_id(),
        replicas=strategy.num_replicas_in_sync,
        local_replicas=len(strategy.extended.worker_devices) if tf.distribute.has_strategy() else 1,
        options=options.current(),
    )


def _code(function: Any) -> Code:
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)
    if code is None or not frames.is_users(code.co_filename):
        return Code(name, None)
    return Code(name, frames.Line(code.co_filename, code.co_firstlineno))

"""Which variables are the state of a step, and so go back if that step is skipped.

They are all the floats that it writes, and the integers of its layers, metrics and random
generators. The program's own counters go on, or a program that picks its batch by one would meet
the same batch for ever.
"""

from __future__ import annotations

import re
import weakref
from typing import Iterable, Sequence

import numpy as np

from ..._tf import tf
from ..._tf.training import graphs, variables
from ..._tf.training.variables import Variable
from ..._tf.types import Graph, Op, Tensor
from ..decide import arrays
from ..replay import origins, plan

HUGE = 1 << 24
"""A variable with more values is not searched for NaN after a skip."""
MOST_REDRAWS = 3
"""A generator goes back with so many skipped steps in a row. The draw itself may be the cause."""

_of_old_metrics: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()
_of_generators: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()


def among(written: Sequence[Variable]) -> list[Variable]:
    """Those of the variables that a step has `written` which go back."""
    if all(map(is_inexact, written)):
        return list(written)
    of_layers = {key for held in origins.layer_state() for key in variables.identities(held)}
    # A module that is no Keras layer, as in Sonnet, makes its variables in a scope of its own.
    modules = {_scope(variable) for variable in written if is_inexact(variable)} - {""}

    def is_state(variable: Variable) -> bool:
        is_owned = variables.identities(variable)[0] in of_layers or _scope(variable) in modules
        return is_inexact(variable) or is_metric(variable) or is_generator(variable) or is_owned

    return list(filter(is_state, written))


def is_inexact(variable: Variable) -> bool:
    return variable.dtype.is_floating or variable.dtype.is_complex


def can_spoil_a_step(variable: Variable) -> bool:
    """A metric cannot: a precision of 0 / 0 is common while training is healthy."""
    return variable.dtype.is_floating and not is_metric(variable)


def is_metric(variable: Variable) -> bool:
    """Metrics, of Keras and of TensorFlow 1, keep sums that are added up over the replicas."""
    if getattr(variable, "aggregation", None) == tf.VariableAggregation.SUM:
        return variable.synchronization == tf.VariableSynchronization.ON_READ or _is_noted(variable)
    return _is_noted(variable)


def note_metric(variable: Variable) -> None:
    """For the early versions of Keras 3, whose metrics have plain variables."""
    _of_old_metrics[id(variable)] = variable


def note_generator(variable: Variable) -> None:
    """`variable` is the state of a `tf.random.Generator`."""
    _of_generators.update((id(part), part) for part in variables.parts_of(variable))


def is_generator(variable: Variable) -> bool:
    return id(variable) in _of_generators


def is_huge(variable: Variable) -> bool:
    return variables.size(variable) > HUGE


def is_table(variable: Variable, writers: Iterable[Op]) -> bool:
    """Whether it is large and written by rows. Its old value would be a copy at every step."""
    inner = (op for writer in writers for op in graphs.all_ops(writer))
    by_rows = ("Scatter" in op.type or "SliceAssign" in op.type for op in inner)
    return variables.is_large(variable) and any(by_rows)


def is_newly_spoiled(value: np.ndarray, before: np.ndarray | None) -> bool:
    """The rule of a `State`, for arrays."""
    is_bad = arrays.not_finite(np.asarray(value))
    if not is_bad.any() or before is None or np.shape(value) != np.shape(before):
        return bool(is_bad.any())
    return bool((is_bad & (value != before) & (before == before) & (value != -np.inf)).any())


def fed_by_the_batch(graph: Graph, short_of: Iterable[Tensor] = ()) -> set[Op]:
    """The ops that depend on more than variables and constants, as an EMA of the weights does not.

    Only these can spoil state by themselves. Any other Inf is meant, or comes from the weights.
    """
    sources = [
        output
        for op in graph.get_operations()
        if op.type in plan.FEEDS or (graphs.is_stateful(op) and not _is_about_a_variable(op))
        for output in op.outputs
        if output.dtype != tf.resource
    ]
    return graphs.downstream(sources, short_of)


def _is_about_a_variable(op: Op) -> bool:
    return op.type in variables.READS or op.type in plan.REFERENCE_VARIABLES


def _is_noted(variable: Variable) -> bool:
    return any(variables.unwrapped(noted) is variable for noted in list(_of_old_metrics.values()))


def _scope(variable: Variable) -> str:
    return re.sub(r"/replica_\d+$", "", variables.name_of(variable)).rpartition("/")[0]

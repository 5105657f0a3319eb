"""The state that a Session's run writes. It is fetched before the run, and fed back after it."""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple, Sequence

import numpy as np

from ..._tf import tf, v1
from ..._tf.training import variables
from ..._tf.training.variables import Variable
from ..._tf.types import Graph, Op
from ..decide import arrays
from ..replay import origins, plan
from . import inspection, state
from .differentiations import Differentiations
from .update import State

Run = Callable[..., Any]
"""Stock's `run` of one Session."""


class Write(NamedTuple):
    """A variable, and the ops other than an optimizer's that may write it."""

    variable: Variable
    writers: list[Op]


def writes(graph: Graph, among: set[Op] | None = None) -> list[Write]:
    """The state that the ops `among` those of `graph` write, or that any op does."""
    found = {}
    for variable in _plain_variables(graph):
        writers = variables.writers(variable.op.outputs[0])
        writers = [op for op in writers if among is None or op in among]
        writers = [op for op in writers if op is not variable.initializer]
        own = [op for op in writers if not origins.enclosing_calls(origins.UPDATE, op)]
        if own and not state.is_huge_table(variable, own):
            found[id(variable)] = Write(variable, own)
    written = [write.variable for write in found.values()]
    return [found[id(variable)] for variable in state.among(written)]


def assignments(graph: Graph) -> list[tuple[str, Op]]:
    """The ops whose input an update can check, each with the name of the state that it writes."""
    hidden = plan.in_v1_control_flow(graph) | Differentiations.of(graph).users()
    return [
        (variables.name_of(variable), op)
        for variable, writers in writes(graph)
        if not variable.trainable and state.can_spoil_a_step(variable)
        for op in writers
        if op not in hidden and "Assign" in op.type
    ]


def adds(assignment: Op) -> bool:
    return assignment.type.startswith(("AssignAdd", "AssignSub"))


def as_state(name: str, assignment: Op) -> State:
    """An Inf that is assigned may be what the variable holds already, so only NaN counts there."""
    value = assignment.inputs[1]
    if adds(assignment):
        return State(name, value)
    return State(name, value, before=tf.where(tf.math.is_nan(value), tf.zeros_like(value), value))


class Kept:
    """What some variables held before a run."""

    def __init__(self, run: Run, kept: Sequence[Variable]) -> None:
        self._run = run
        self._kept = kept
        self.before = dict(zip(map(id, kept), _fetch(run, kept)))

    def newly_spoiled(self, judged: Sequence[Variable]) -> list[Variable]:
        pairs = zip(judged, _fetch(self._run, judged))
        return [v for v, value in pairs if state.is_newly_spoiled(value, self.before[id(v)])]

    def put_back(self, apart_from: Iterable[Variable]) -> None:
        staying = set(map(id, apart_from))
        going = [variable for variable in self._kept if id(variable) not in staying]
        while going:  # variables that share an initial value cannot be fed in one run
            by_feed = {variable.initializer.inputs[1]: variable for variable in going}
            feeds = {tensor: self.before[id(variable)] for tensor, variable in by_feed.items()}
            self._run([variable.initializer for variable in by_feed.values()], feeds)
            done = set(map(id, by_feed.values()))
            going = [variable for variable in going if id(variable) not in done]


class SessionInspection:
    """As an `Inspection`, for the variables that the `reached` ops use."""

    def __init__(self, run: Run, graph: Graph, reached: set[Op]) -> None:
        used = (variable for variable in _plain_variables(graph) if variable.op in reached)
        self._variables = list(filter(inspection.is_inspected, used))
        pairs = zip(self._variables, _fetch(run, self._variables))
        self._meant = {id(variable) for variable, value in pairs if arrays.not_finite(value).any()}

    def spoiled(self, run: Run) -> list[str]:
        return [
            variables.name_of(variable)
            for variable, value in zip(self._variables, _fetch(run, self._variables))
            if (value != value if id(variable) in self._meant else arrays.not_finite(value)).any()
        ]


def _fetch(run: Run, wanted: Sequence[Variable]) -> list[np.ndarray]:
    """Copies, since on a CPU a Session can give a variable's own memory."""
    return list(map(np.array, run(list(wanted)))) if wanted else []


def _plain_variables(graph: Graph) -> list[Variable]:
    keys = v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.LOCAL_VARIABLES
    found = {id(variable): variable for key in keys for variable in graph.get_collection(key)}
    return [variable for variable in found.values() if len(variables.parts_of(variable)) == 1]

"""Finds the state that a step writes from its graph, and which of it can make the step bad."""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple, Sequence

from ..._tf import op_order, private_variables, v1
from ..._tf.training import graphs, variables
from ..._tf.training.variables import Handle, Variable
from ..._tf.types import Graph, Op
from ..replay import origins
from . import state
from .update import State


class Write(NamedTuple):
    """A variable that the step has written other than by an optimizer, and the ops that did."""

    variable: Variable
    handle: Handle
    writers: list[Op]

    def is_among(self, ops: set[Op]) -> bool:
        return not ops.isdisjoint(self.writers)

    def is_statistic_of_a_layer(self) -> bool:
        """Whether a layer carries it on from step to step, as BatchNorm does its variance."""
        if any(map(graphs.has_body, self.writers)):
            own = variables.identities(self.variable)[0]
            is_of_layer = any(own in variables.identities(held) for held in origins.layer_state())
        else:
            is_of_layer = any(origins.enclosing_calls(origins.LAYER, op) for op in self.writers)
        listed = self.handle.graph.get_collection(v1.GraphKeys.UPDATE_OPS)
        updates = (getattr(item, "op", item) for item in listed if not callable(item))
        if not (is_of_layer or self.is_among(op_order.upstream(updates, control=True))):
            return False
        is_carried = variables.is_read_by(self.handle, op_order.upstream(self.writers))
        return is_carried or any(adds(op) or graphs.has_body(op) for op in self.writers)


def adds(writer: Op) -> bool:
    return writer.type.startswith(("AssignAdd", "AssignSub"))


def since(graph: Graph, start: int, is_step: Callable[[Graph], bool]) -> list[Write]:
    """What a function's ops from the position `start` on write. A nested step has its own."""
    known = {variables.identities(part)[0]: part for part in used_by(graph)}
    found = []
    for handle in variables.handles_in(graph):
        variable = known.get(id(graphs.outermost(handle)))
        writers = variables.writers(handle, is_step) if variable is not None else []
        if writers and variables.may_be_uninitialized(handle):
            writers = writers[1:]
        found.append(
            Write(variable, handle, [op for op in writers if graphs.index_of(op) >= start])
        )
    return _of_state(found)


def in_session(graph: Graph, among: set[Op]) -> list[Write]:
    """What the ops `among` those of a Session's graph write."""
    found = []
    for variable in of_session(graph):
        handle = variable.op.outputs[0]
        writers = (op for op in variables.writers(handle) if op is not variable.initializer)
        found.append(Write(variable, handle, [op for op in writers if op in among]))
    return _of_state(found)


def _of_state(writes: Iterable[Write]) -> list[Write]:
    found = {}
    for write in writes:
        own = [op for op in write.writers if not origins.enclosing_calls(origins.UPDATE, op)]
        if own and not state.is_table(write.variable, own):
            found[id(write.variable)] = write._replace(writers=own)
    return [found[id(each)] for each in state.among([write.variable for write in found.values()])]


def needed_for(training: Iterable[Op], writes: Sequence[Write]) -> list[Write]:
    """Those that a layer carries on, or that the ops of `training` compute from. No gauge is."""
    behind = op_order.upstream(training) if writes else set()
    found = {id(write) for write in writes if write.is_statistic_of_a_layer()}
    while True:  # a mean may be made from a sum, which is then needed too
        others = (write for write in writes if id(write) not in found)
        read = [write for write in others if variables.is_read_by(write.handle, behind)]
        if not read:
            return [write for write in writes if id(write) in found]
        found.update(map(id, read))
        behind |= op_order.upstream(op for write in read for op in write.writers)


def gauges(training: Iterable[Op], writes: Sequence[Write]) -> set[int]:
    """The `id`s of the variables that are not `needed_for` training."""
    needed = {id(write.variable) for write in needed_for(training, writes)}
    return {id(write.variable) for write in writes} - needed


def has_any(writes: Iterable[Write], identities: Iterable[Sequence[int]]) -> bool:
    written = {variables.identities(write.variable)[0] for write in writes}
    return not all(map(written.isdisjoint, identities))


def used_by(graph: Graph) -> list[Variable]:
    """The program's variables that a function uses, and none of ours."""
    parts = (part for used in variables.used_by(graph) for part in variables.parts_of(used))
    return [part for part in parts if not private_variables.is_ours(part)]


def of_session(graph: Graph) -> list[Variable]:
    found = {id(variable): variable for variable in variables.used_by(graph)}
    return [variable for variable in found.values() if len(variables.parts_of(variable)) == 1]


def as_state(writes: Sequence[Write], is_compared: bool = True) -> list[State]:
    """Reads them in a function, and what they held before the step if that `is_compared`."""
    names = origins.variable_names([write.variable for write in writes], ()) if writes else {}
    return [
        State(
            names[id(variable.handle)],
            variables.read(handle),
            variables.read_before(handle, writers[0])
            if is_compared and variable.shape.is_fully_defined()
            else None,
        )
        for variable, handle, writers in writes
    ]

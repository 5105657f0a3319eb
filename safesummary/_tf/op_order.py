"""Finding a graph's ops by the order in which they were made, and making one wait for another."""

from __future__ import annotations

from typing import Container, Iterable, Iterator

from tensorflow.compat import v2 as tf

from .control_flow import is_loop_condition
from .types import Graph, Op, Tensor

_RAISING = ("Assert", "CheckNumerics", "CheckNumericsV2", "IteratorGetNext")


def position() -> int:
    """A number between those of the ops that were made so far and those still to come."""
    return tf.no_op()._id


def stateful_users(tensors: Iterable[Tensor], since: int) -> dict[int, Op]:
    """By position, the stateful ops after a `position` that take one of `tensors`.

    A dataset runs its functions only later, so the ops that go through it count as well.
    """
    users: set[Op] = set()
    pending = list(tensors)
    while pending:
        for op in set(pending.pop().consumers()) - users:
            users.add(op)
            if op.type == "MakeIterator":
                pending.append(op.inputs[1])
            elif "Dataset" in op.type:
                pending += [each for each in op.outputs if each.dtype == tf.variant]
    return {op._id: op for op in users if op._is_stateful and op._id > since}


def checks(graph: Graph, since: int) -> dict[int, Op]:
    """By position, the ops after a `position` whose job is to raise."""
    later = (op for op in graph.get_operations() if op._id > since)
    return {op._id: op for op in later if _is_or_holds(op, _RAISING)}


def holds(graph: Graph, types: Container[str]) -> bool:
    """Whether `graph`, or a branch, loop or function in it, has an op of one of these types."""
    return any(_is_or_holds(op, types) for op in graph.get_operations())


def _is_or_holds(op: Op, types: Container[str]) -> bool:
    if op.type not in ("If", "While", "StatefulPartitionedCall"):
        return op.type in types
    return any(holds(body, types) for body in bodies(op))


def bodies(op: Op) -> Iterator[Graph]:
    names = (value.func.name for value in op.node_def.attr.values())
    return filter(None, (getattr(op.graph._get_function(x), "graph", None) for x in names if x))


def run_after(op: Op, earlier: list[Op]) -> None:
    op._add_control_inputs(earlier)


def must_run(op: Op) -> None:
    # It is listed through a no-op, because TensorFlow may yet list `op` and refuses a duplicate.
    graph = op.graph
    with tf.control_dependencies([op]):
        done = tf.no_op()
    graph.control_outputs.append(done)
    # Only the results are kept of a loop's condition, and of a call that is wrapped, as for forward
    # differentiation.
    for result in (
        graph.outputs if is_loop_condition(graph) or not graph.is_control_flow_graph else ()
    ):
        if result.op.type == "Identity" and not result.consumers():
            run_after(result.op, [done])

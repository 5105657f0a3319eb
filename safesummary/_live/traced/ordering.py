"""Keeps a graph's summaries in the order of their calls.

TensorFlow has ordered a graph's ops before ours are built, so we chain them ourselves, together
with the branches, loops and nested functions that log. Those are known by their inputs: each
takes one of the tensors in `Chain.inputs`.
"""

from __future__ import annotations

import itertools
from typing import Callable, Sequence, TypeVar

from ..._tf import op_order, tf
from ..._tf.types import Graph, Op, Tensor

T = TypeVar("T")


class Chain:
    """The ops of one graph and replica that log."""

    def __init__(self) -> None:
        self.inputs: dict[int, Tensor] = {}
        self._last: list[Op] = []
        self._chained_to = 0

    def extend(
        self,
        graph: Graph,
        summaries: Sequence[tuple[int, T]],
        carry: Callable[[list[T]], Op],
        before_checks: bool,
    ) -> None:
        """Calls `carry` for each run of `summaries` that nothing stands between, and chains all.

        Args:
            summaries: each with its position among the graph's ops.
            before_checks: whether an op that may raise waits for the summaries before it, which
                would otherwise be lost.
        """
        loggers = op_order.stateful_users(self.inputs.values(), since=self._chained_to)
        checks = op_order.checks(graph, summaries[0][0]) if summaries and before_checks else {}
        ops = {**checks, **loggers}
        items = dict(summaries)
        for are_ops, positions in itertools.groupby(sorted({*ops, *items}), ops.__contains__):
            if are_ops:
                for position in positions:
                    op_order.run_after(ops[position], self._last)
                    self._last = [ops[position]] if position in loggers else self._last
            else:
                with tf.control_dependencies(self._last):
                    self._last = [carry([items[position] for position in positions])]
                op_order.must_run(self._last[0])
        self.inputs, self._chained_to = {}, op_order.position()

"""Keeps a graph's summaries in the order of their calls.

TensorFlow has ordered a graph's ops before ours are built, so we chain them ourselves, together
with the branches, loops and nested functions that log. Those are known by their inputs: each
takes a tensor that was passed to `keep_in_order`.
"""

from __future__ import annotations

import itertools
from typing import Any, Callable

from ... import _tf
from ..._core.guard import guard
from ..._tf import calls, op_order, tf
from ..._tf.types import Graph, Op, Tensor


class _Chains(dict):
    """A graph's `Chain` for each replica."""


class Chain:
    """The ops of one graph and replica that log."""

    def __init__(self, graph: Graph) -> None:
        self.inputs: dict[int, Tensor] = {}
        self._graph = graph
        self._chained_to = 0
        self._summaries: dict[int, Any] = {}
        """By their position among the graph's ops."""
        self._build: Callable[[list[Any]], Op]
        self._before_checks = False
        self._last: list[Op] = []

    @staticmethod
    def of(graph: Graph) -> Chain:
        chains = _tf.state_of(graph, _Chains)
        replica = replica_chain()
        if replica not in chains:
            chains[replica] = Chain(graph)
        calls.when_traced(graph, chains[replica]._finish)
        return chains[replica]

    def add(self, summary: Any, build: Callable[[list[Any]], Op], before_checks: bool) -> None:
        """When the trace ends, `build` is called for each run of summaries with no op between them.

        With `before_checks`, an op that may raise waits for the summaries before it, which would
        otherwise be lost.
        """
        self._summaries[op_order.mark()] = summary
        self._build = build
        self._before_checks = before_checks

    def _finish(self) -> None:
        inputs = self.inputs
        summaries = self._summaries
        self.inputs = {}
        self._summaries = {}
        with guard("tf.function"), _tf.without_op_callbacks(), calls.own_scope(self._graph):
            ops = op_order.stateful_users(inputs.values(), since=self._chained_to)
            loggers = ops
            # Another replica's check may stand before a collective.
            if summaries and self._before_checks and len(_tf.state_of(self._graph, _Chains)) == 1:
                ops = {**op_order.checks(self._graph, since=min(summaries)), **loggers}
            for are_ops, run in itertools.groupby(sorted({*ops, *summaries}), ops.__contains__):
                if are_ops:
                    for position in run:
                        op_order.run_after(ops[position], self._last)
                        self._last = [ops[position]] if position in loggers else self._last
                else:
                    with tf.control_dependencies(self._last):
                        self._last = [self._build([summaries[position] for position in run])]
                    op_order.must_run(self._last[0])
            self._chained_to = op_order.mark()


def last_ops(graph: Graph) -> list[Op]:
    """Once the trace of `graph` has ended: the ops with which each replica's logging is over."""
    return [op for chain in _tf.state_of(graph, _Chains).values() for op in chain._last]


def replica_chain() -> int:
    """Each replica's summaries are chained on their own, or a collective could deadlock.

    The replicas inside one XLA program share a ring, and so a chain.
    """
    return 0 if _tf.in_xla() else _tf.replica_id()


def keep_in_order(tensor: Tensor) -> Tensor:
    """Makes the ops that take `tensor` run in their place among the graph's summaries."""
    for graph in reversed(list(calls.enclosing_graphs())):
        with calls.inside(graph):
            tensor = graph.capture(tensor)
        Chain.of(graph).inputs[id(tensor)] = tensor
    return tensor

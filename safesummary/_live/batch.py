"""Gathers the summaries of a traced graph, so that they are reduced and leave it together.

Nothing is built while a graph is traced but its entries. When the trace ends, the entries become a
few reductions and one op that hands their results to Python, or under XLA to the ring.
"""

from __future__ import annotations

import itertools
import time
from typing import Any, Callable, Hashable, List, NamedTuple, Optional, Sequence

import numpy as np

from .. import _tf
from .._core import options
from .._core.guard import Fault, guard, report
from .._measure.parcel import Binning, Parcel, Part, resolve
from .._tf import calls, control_flow, tf
from .._tf.types import Bool, Graph, Op, Tensor
from . import destination, flusher, ring
from .sink import Sink, numbered

Receive = Callable[[Optional[Sink], float, List[Any]], Any]
"""Takes the call's sink, its time and the values of the parts."""


class _Entry(NamedTuple):
    position: int
    """Among the graph's ops."""
    group: Hashable
    """Entries of one `record_if` are reduced under one condition."""
    parts: list[Part]
    """The first says whether the entry is recorded."""
    destination: destination.Destination
    receive: Receive
    guarded: guard


def submit(
    parts: Sequence[Part],
    receive: Receive,
    when: Bool = True,
    group: Hashable = None,
    subject: str = "summary",
) -> Any:
    """Has `receive` called with the values of `parts`: now, or whenever the graph runs."""
    if tf.executing_eagerly():
        ring.drain()
        sink = destination.default_sink()
        values = [x.numpy() if _tf.is_tensor(x) else x for x in map(resolve, parts)]
        result = receive(sink, time.time(), values)
        if sink:
            sink.flush_if_full()
        return result
    graph = tf.compat.v1.get_default_graph()

    def capture(part: Part) -> Part:
        if isinstance(part, Binning):
            return Binning(*map(capture, part))
        return graph.capture(part) if _tf.is_tensor(part) else part

    batch, token = _batch_of(graph), _token(own=True)
    if _tf.in_xla():
        _tf.on_every_call(ring.drain)
        batch.ring = list(map(graph.capture, ring.handles()))
    if options.current().stop_after:
        # An error from inside the graph would arrive as an OpError, not as Diverged.
        chosen = destination.current()

        def stop_if_diverged() -> None:
            sink = (chosen.follows_call and destination.default_sink()) or chosen.sink
            if sink:
                flusher.stop_if_diverged(sink.run)

        _tf.on_every_call(stop_if_diverged)
    batch.token, parts = token, [capture(part) for part in (when, *parts)]
    group = None if when is True else group
    batch.entries.append(
        _Entry(
            calls.position(),
            group,
            parts,
            destination.current(),
            receive,
            guard(subject, chosen=options.current()),
        )
    )
    return None


def send(tensors: Sequence[Tensor], receive: Callable[[Sink | None, list[Any]], None]) -> None:
    """`submit`, for small tensors that are no summary."""
    parts = [tf.convert_to_tensor(tensor) for tensor in tensors]
    submit(parts, lambda sink, _, values: receive(sink, values))


def keep_in_order(tensor: Tensor) -> Tensor:
    """Makes the ops that take `tensor` run in their place among the graph's summaries."""
    for graph in reversed(list(calls.enclosing_graphs())):
        with calls.inside(graph):
            tensor = graph.capture(tensor)
        _batch_of(graph).marks[id(tensor)] = tensor
    return tensor


def lane() -> int:
    """Each replica's summaries are chained on their own, or a collective could deadlock.

    The replicas inside one XLA program share a ring, and so a chain.
    """
    return 0 if _tf.in_xla() else _tf.replica_id()


def _token(own: bool = False) -> Tensor:
    """The number of the sink that a call writes to. Every function that logs takes it."""
    if tf.executing_eagerly():
        return destination.default_token()
    *_, graph = calls.enclosing_graphs()
    if control_flow.in_vectorized_map():
        detail = "a summary inside it may see only the first row"
        report("vectorized_map", Fault("vectorized", detail, "log its result to see all", None))
    token = calls.call_time_input(("token", lane()), _token, tf.TensorSpec([], tf.int32))
    chosen = None if own else destination.current()
    if chosen and chosen.sink and not chosen.follows_call:
        _tf.attached(graph, "sinks").append(chosen.sink)
        with calls.inside(graph):
            token = tf.constant(chosen.sink.number, tf.int32)
    return keep_in_order(token)


def _batch_of(graph: Graph) -> _Batch:
    batches = _tf.attached(graph, "batches")
    replica = lane()
    batches.extend(_Batch(graph, number) for number in range(len(batches), replica + 1))
    calls.when_traced(graph, batches[replica].emit)
    return batches[replica]


class _Batch:
    def __init__(self, graph: Graph, replica: int) -> None:
        self.graph, self.replica = graph, replica
        self.entries: list[_Entry] = []
        self.marks: dict[int, Tensor] = {}
        self.token: Tensor = None
        self.ring: list[Tensor] = []
        self.last: list[Op] = []
        self.emitted_to = 0

    def emit(self) -> None:
        """Builds the entries' ops, chained in order with the branches and calls that also log.

        A check waits for the entries before it, which would be lost if it raised.
        """
        if not self.marks:
            return
        entries, marks = self.entries, self.marks
        self.entries, self.marks = [], {}
        with guard("tf.function"), _tf.unobserved(), calls.apart(self.graph):
            users = calls.stateful_users(marks.values(), since=self.emitted_to)
            checks: set[tuple[int, Op]] = set()
            # XLA leaves checks out, and another replica's may stand before a collective.
            if entries and not self.ring and len(_tf.attached(self.graph, "batches")) == 1:
                checks = calls.checks(self.graph, since=entries[0].position)
            placed = [*users | checks, *((entry.position, entry) for entry in entries)]
            placed.sort(key=lambda pair: pair[0])
            for are_entries, run in itertools.groupby(placed, lambda x: isinstance(x[1], _Entry)):
                if are_entries:
                    self.last = [self._carry([entry for _, entry in run])]
                    calls.must_run(self.last[0])
                    continue
                for position, op in run:
                    calls.run_after(op, self.last)
                    self.last = [op] if (position, op) in users else self.last
        self.emitted_to = calls.position()

    def _carry(self, entries: list[_Entry]) -> Op:
        delivery = _Delivery(self.replica)
        numbers = {key: n for n, key in enumerate(dict.fromkeys(entry.group for entry in entries))}
        groups: list[tuple[list[Part], list[Bool]]] = [([], []) for _ in numbers]
        for entry in entries:
            parts, whens = groups[numbers[entry.group]]
            place = numbers[entry.group], len(parts), len(parts) + len(entry.parts)
            delivery.entries.append((*place, entry.destination, entry.receive, entry.guarded))
            parts += entry.parts
            whens.append(entry.parts[0])
        tensors, conditions, alarms = [self.token], [], [tf.constant(False)]
        with _tf.compiled(bool(self.ring)):
            for parts, whens in groups:
                parcel, condition = Parcel(parts), _any(whens)
                packed = _tf.only_if(condition, lambda: parcel.pack(parts))  # noqa: B023
                delivery.parcels.append((parcel, len(packed)))
                tensors += [tf.convert_to_tensor(condition), *packed]
                conditions.append(condition)
                alarms += parcel.alarms(packed) if self.ring else []
        if self.ring:
            records = tf.add_n([tf.cast(entry.parts[0], tf.int64) for entry in entries])
            with tf.control_dependencies(self.last):
                return ring.append(self.ring, tensors, records, tf.reduce_any(alarms), delivery.run)

        def hand_over() -> list[Tensor]:
            return _tf.in_python(delivery.run_from_graph, tensors).outputs

        with tf.control_dependencies(self.last):
            return _tf.only_if(_any(conditions), hand_over)[0].op


class _Delivery:
    """The Python end of one `_carry`. It holds no part of the graph."""

    def __init__(self, replica: int) -> None:
        self.parcels: list[tuple[Parcel, int]] = []
        """For each group, with the number of its tensors."""
        self.entries: list[tuple[int, int, int, destination.Destination, Receive, guard]] = []
        """In order: the group, the range among its parts, and the rest of the entry."""
        self.replica = replica
        self.runs: set[str] = set()

    def run_from_graph(self, *arrays: np.ndarray) -> None:
        for run in list(self.runs):  # a loop inside one tf.function never reaches the next call
            flusher.stop_if_diverged(run)
        ring.drain(self.replica)
        self.run(time.time(), list(arrays))

    def run(self, when: float, arrays: list[np.ndarray]) -> None:
        token, rest, groups = int(arrays[0]), iter(arrays[1:]), []
        for parcel, length in self.parcels:
            recorded, packed = next(rest), list(itertools.islice(rest, length))
            groups.append(parcel.unpack(packed) if recorded else None)
        called, used = numbered(token), set()
        for group, start, end, chosen, receive, guarded in self.entries:
            values = groups[group]
            if values and values[start]:
                sink = called if called and chosen.follows_call else chosen.sink
                used.add(sink)
                with guarded:
                    receive(sink, when, values[start + 1 : end])
        self.runs = {sink.run for sink in used if sink}
        for sink in filter(None, used):
            sink.flush_if_full()


def _any(conditions: list[Bool]) -> Bool:
    if any(condition is True for condition in conditions):
        return True
    distinct = list({id(condition): condition for condition in conditions}.values())
    return distinct[0] if len(distinct) == 1 else tf.reduce_any(distinct)

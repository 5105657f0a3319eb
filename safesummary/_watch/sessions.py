"""Watches an update in a Session graph, which must stay free of Python and of new variables.

Each `run` that reaches the update is fed the check's memory, and fetches the reading and the
evidence. A skipped update is a branch that is not taken.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

import numpy as np

from .. import _tf
from .._core import options
from .._core.guard import Fault
from .._tf import graphs, state_of, tf, v1, variables
from .._tf.optimizers import Optimizer
from .._tf.types import Graph, Op, Tensor
from .._tf.variables import Variable
from . import by_hand, check, diagnosis, histograms, provenance, replay_plan
from .check import Memory, Reading, Update
from .description import describe
from .evidence import Evidence
from .monitor import Monitor
from .provenance import quietly

Feeds = Any
"""A `feed_dict`."""

_UNFED = Memory(number=-1.0, alarmed=1.0)
"""In a run that we do not see, nothing is set aside and nothing is skipped."""


class _Fetched(NamedTuple):
    """What a run fetches for one update."""

    memory: Memory
    record: Tensor
    evidence: list[Tensor]


class SessionUpdate:
    """Making one builds the check, which the optimizer's ops follow, and `finish` the rest."""

    def __init__(self, update: Update, optimizer: Optimizer) -> None:
        graph, self._mode = v1.get_default_graph(), options.current().bad_update
        loss = provenance.take_differentiations(update.gradients)
        nested = replay_plan.in_v1_control_flow(graph)
        if _tf.in_function() or graphs.in_v1_control_flow():
            raise _fault("a Session cannot fetch from a function, cond or loop")
        if self._mode != "apply" and tf.distribute.has_strategy():
            self._mode = "apply"
            with quietly(unwatched()):
                raise Fault("watch", "a Session has a strategy", "cannot skip its updates", None)
        needed = graphs.upstream((each.op for each in update.gradients), control=True)
        self.state = _state(graph)
        """Each variable that the forward pass may write, with the ops that do."""
        assigned = [(each, op) for each, ops in self.state for op in ops if op not in nested]
        values = [(variables.name_of(v), op.inputs[1]) for v, op in assigned if "Assign" in op.type]
        self.update = update._replace(
            loss=loss if loss is not None and _comes_free(loss, needed) else None,
            state=[(name, value) for name, value in values if _comes_free(value, needed)],
        )
        self.description, self.plan = (
            describe(self.update, optimizer),
            replay_plan.make(self.update),
        )
        self.evidence = Evidence(self.plan.sources)
        with tf.control_dependencies(None):
            self.initial = check.weight_squares(update.weights, [None] * len(update.weights))
        with check.on_host():
            self.memory = v1.placeholder_with_default(np.array(_UNFED), [len(_UNFED)])
            memory = Memory(*tf.unstack(self.memory))
        self._judgement = check.judge(self.update, memory, self._mode)
        with check.on_host():
            unkept = [tf.zeros([0], pack.dtype) for pack in self.evidence.packs]
            kept = graphs.cond(self._judgement.alarm, self.evidence.pack, lambda: unkept)
            self._kept = list(kept)
            with tf.control_dependencies([*kept, self._judgement.figures]):
                self.skip = self._judgement.skip & (memory.number >= 0)
                """Feeding it cuts all of our ops out of the run."""
            # Grappler would turn a stateless op into a wait for the fed tensor's own op.
            self.gate = tf.raw_ops.Assert(condition=self.skip | True, data=[self.skip])
        known = state_of(graph, _OfGraph).optimizers
        known += [] if optimizer in known else [optimizer]
        self.rank = known.index(optimizer) + 1
        """Of its optimizer, among those of the graph."""

    def apply(self, proceed: Callable[[], Any]) -> Any:
        if self._mode == "apply":
            self.result = proceed()
            return self.result
        graph = v1.get_default_graph()
        scope = graph.get_name_scope()

        def in_branch() -> Tensor:
            with graph.name_scope(scope and scope + "/"):  # which names the optimizer's variables
                done = tf.group(proceed())
            with tf.control_dependencies([done]):
                return tf.constant(True)

        self.result = tf.group(graphs.cond(self.skip, lambda: tf.constant(False), in_branch))
        return self.result

    def finish(self) -> None:
        self.done = tf.group(self.result)
        with tf.control_dependencies([self.done]):
            record = check.conclude(self.update, self._judgement)
        self.fetched = _Fetched(self._judgement.memory, record, self._kept)
        wanted = self.description.options.watch_histograms and self.description.leads
        self.histograms = histograms.fetchable(self.update.gradients) if wanted else []
        state_of(self.done.graph, _OfGraph).updates.append(self)

    def end(self) -> None:
        """A verdict is raised from `run`."""


class _OfGraph:
    def __init__(self) -> None:
        self.optimizers: list[Optimizer] = []
        self.updates: list[SessionUpdate] = []


class _Route(NamedTuple):
    """How a run with certain fetches and feeds meets the updates of its graph."""

    due: list[SessionUpdate]
    cut: list[SessionUpdate]
    """Those that its feeds make unsafe to check."""
    state: list[Variable]
    """What it writes before an update that may be skipped."""


class _SessionState:
    def __init__(self) -> None:
        self.monitors: dict[int, Monitor] = {}
        self.memories: dict[SessionUpdate, Memory] = {}
        self.routes: dict[tuple[tuple[str, ...], ...], _Route] = {}

    def prepare(self, update: SessionUpdate, run: Callable[[Tensor], np.ndarray]) -> Memory:
        monitor = self.monitors.get(update.rank)
        if monitor is None or monitor.is_forgotten:
            monitor = Monitor(update.rank)
            monitor.begin(update.description, run(update.initial))
            self.monitors[update.rank] = monitor
            self.clear_alarm(update.rank)
        return self.memories.get(update, Memory())

    def receive(self, update: SessionUpdate, found: _Fetched, binned: Any, feeds: Feeds) -> bool:
        """Returns whether the update was skipped."""

        def diagnose() -> diagnosis.Diagnosis:
            given = {**graphs.flat_feeds(feeds), **update.evidence.unpack(found.evidence)}
            with _tf.eagerly():
                return diagnosis.diagnose(update.update, reading, update.plan, given)

        self.memories[update], monitor = found.memory, self.monitors[update.rank]
        reading = Reading.parse(found.record, len(update.update.weights))
        monitor.receive(None, update.description, reading, None, diagnose)
        if binned:
            monitor.receive_histograms(
                None, update.description, reading, histograms.fetched(binned)
            )
        return reading.skipped

    def stop_if_diverged(self, rank: int) -> None:
        monitor = self.monitors[rank]
        if monitor.must_stop or monitor.wants_evidence:
            self.clear_alarm(rank)
            monitor.expect_evidence()
        monitor.stop_if_diverged()

    def clear_alarm(self, rank: int) -> None:
        for update in [each for each in self.memories if each.rank == rank]:
            self.memories[update] = self.memories[update].cleared()


_sessions: weakref.WeakKeyDictionary[Any, _SessionState] = weakref.WeakKeyDictionary()


def unwatched() -> str:
    protects = options.current().bad_update != "apply"
    return "left this update unwatched" + ", and cannot skip it" * protects


def run(
    stock: Callable[..., Any],
    session: Any,
    fetches: Any,
    feed_dict: Feeds = None,
    *a: Any,
    **k: Any,
) -> Any:
    route = _Route([], [], [])
    by_hand.seen.gradients |= provenance.has_gradients(session.graph)
    if state_of(session.graph, _OfGraph).updates:
        # If variables are not initialized, the program's own run will say so.
        with quietly(unwatched()), contextlib.suppress(tf.errors.FailedPreconditionError):
            known = _sessions.setdefault(session, _SessionState())
            key = _names(fetches), _names(list(feed_dict or ()))
            if key not in known.routes:
                known.routes[key] = _route(session.graph, *key)
            found = known.routes[key]
            memories = [known.prepare(each, lambda x: stock(session, x)) for each in found.due]
            before = stock(session, found.state) if found.state else []
            route = found
    if not route.due and not route.cut:
        return stock(session, fetches, feed_dict, *a, **k)

    feeds = {each.memory: memory for each, memory in zip(route.due, memories)}
    feeds.update({each.skip: False for each in route.cut})
    period = options.current().watch_histograms
    ours = [
        (each.fetched, each.histograms if period and (memory.number + 1) % period == 0 else [])
        for each, memory in zip(route.due, memories)
    ]
    results, fetched = stock(session, (fetches, ours), {**(feed_dict or {}), **feeds}, *a, **k)
    skipped = [
        known.receive(each, got, binned, feed_dict or {})
        for each, (got, binned) in zip(route.due, fetched)
    ]
    if any(skipped) and route.state:
        with quietly("left what the skipped step's forward pass wrote"):
            initializers = [each.initializer for each in route.state]
            stock(session, initializers, {op.inputs[1]: x for op, x in zip(initializers, before)})
    for each in route.due:
        known.stop_if_diverged(each.rank)
    return results


def make_callable(stock: Callable[..., Any], session: Any, *args: Any, **kwargs: Any) -> Any:
    if options.current().bad_update != "apply" and state_of(session.graph, _OfGraph).updates:
        with quietly(unwatched()):
            detail = "it does not see the runs of `Session.make_callable`"
            raise Fault("callable", detail, "cannot skip an update that is made through one", None)
    return stock(session, *args, **kwargs)


def _fault(detail: str) -> Fault:
    return Fault("watch", detail, unwatched(), None)


def _state(graph: Graph) -> list[tuple[Variable, list[Op]]]:
    """Metrics are local variables, and so are not among these."""
    found = []
    for variable in graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES):
        if not variable.trainable and variable.dtype.is_floating and hasattr(variable, "op"):
            writers = variables.writers(variable.op.outputs[0])
            own = [op for op in writers if not provenance.around(provenance.UPDATE, op)]
            found.append((variable, [op for op in own if op is not variable.initializer]))
    return [(variable, ops) for variable, ops in found if ops]


def _names(elements: Any) -> tuple[str, ...]:
    """Not by `tf.nest`, which sorts the keys of a dict: a monitored Session's cannot be sorted."""
    if isinstance(elements, (Mapping, list, tuple)):
        parts = elements.values() if isinstance(elements, Mapping) else elements
        return tuple(name for part in parts for name in _names(part))
    name = getattr(elements, "name", elements)
    return (name,) if isinstance(name, str) else ()


def _route(graph: Graph, fetched: tuple[str, ...], fed: tuple[str, ...]) -> _Route:
    route = _Route([], [], [])
    try:
        ends = [graph.as_graph_element(name) for name in fetched]
    except (KeyError, ValueError):  # the Session will say so itself
        return route
    ops = [getattr(end, "op", end) for end in ends]
    reached = graphs.upstream(ops, fed, control=True)
    updates = [each for each in state_of(graph, _OfGraph).updates if each.gate in reached]
    needed = graphs.upstream(ops, {*fed, *(each.skip.name for each in updates)}, control=True)
    for update in updates:
        # Ours must not be the only ops that ask for a placeholder, take from a queue, or update.
        ours = graphs.upstream([update.fetched.record.op, update.gate], fed, control=True)
        if any(map(_has_a_price, ours - needed)):
            route.cut.append(update)
            with quietly(unwatched()):
                raise _fault("this run feeds a tensor inside the model")
            continue
        route.due.append(update)
        if update.description.options.bad_update != "apply":
            route.state.extend(v for v, writers in update.state if not reached.isdisjoint(writers))
    return route


def _comes_free(tensor: Tensor, needed: set[Op]) -> bool:
    """Whether a run that computes the `needed` ops has all that `tensor` needs."""
    return not any(map(_has_a_price, graphs.upstream([tensor.op], control=True) - needed))


def _has_a_price(op: Op) -> bool:
    """Whether running it needs a feed or has an effect."""
    harmless = {*variables.READS, *replay_plan.REFERENCE_VARIABLES, "VarHandleOp"}
    is_free = op.type in harmless or not graphs.is_stateful(op)
    return op.type in ("Placeholder", "PlaceholderV2") or not is_free

"""Watches an update in a Session graph, which must stay free of Python and of new variables.

Each `run` that reaches the update is fed the state, and fetches the reading and the evidence.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

import numpy as np

from .. import _tf
from .._core import options
from .._core.guard import Fault
from .._tf import attached, graphs, tf, v1
from .._tf.types import Graph, Op, Tensor
from . import check, diagnosis, histograms, plan
from .evidence import Evidence
from .monitor import Monitor, Site
from .notes import quietly

Feeds = Any
"""A `feed_dict`."""

UNWATCHED = "left this update unwatched"


class _Tap(NamedTuple):
    site: Site
    update: check.Update
    plan: plan.Plan
    rank: int
    """Of its optimizer, among those of the graph."""
    evidence: Evidence
    state: Tensor
    checked: check.Checked
    histograms: list[Tensor]
    gate: Tensor
    """The update waits for it. Feeding it cuts all of our ops out of the run."""


class _Follower:
    """What is known of one Session."""

    def __init__(self) -> None:
        self.monitors: dict[int, Monitor] = {}
        self.states: dict[str, np.ndarray] = {}
        self.routes: dict[tuple[tuple[str, ...], ...], tuple[list[_Tap], list[_Tap]]] = {}

    def receive(
        self, tap: _Tap, checked: check.Checked, binned: list[np.ndarray], feeds: Feeds
    ) -> None:
        def diagnose(reading: check.Reading) -> diagnosis.Diagnosis:
            given = {**graphs.flat_feeds(feeds), **tap.evidence.unpack(checked.kept)}
            return diagnosis.diagnose(tap.update, reading, tap.plan, given)

        if tap.rank not in self.monitors:
            self.monitors[tap.rank] = Monitor(tap.rank)
        self.states[tap.state.name] = checked.state
        monitor, reading = self.monitors[tap.rank], check.Reading.parse(checked.record)
        monitor.receive(None, tap.site, reading, None, diagnose)
        if binned:
            monitor.receive_histograms(None, tap.site, reading, histograms.fetched(binned))


_followers: weakref.WeakKeyDictionary[Any, _Follower] = weakref.WeakKeyDictionary()


def watch(update: check.Update, optimizer: object) -> Op:
    """Returns an op that runs once the update's sources are no longer needed."""
    if _tf.in_function() or graphs.in_v1_control_flow():
        raise Fault(
            "watch", "a Session cannot fetch from a function, cond or loop", UNWATCHED, None
        )
    if update.loss is not None and not _comes_free(update.loss, update.gradients):
        update = update._replace(loss=None)
    steps = plan.make(update.targets)
    evidence = Evidence(steps.sources, fixed_size=False)
    with check.on_host():
        state = v1.placeholder_with_default(np.array(check.CLOSED), [len(check.CLOSED)])
        unkept = [tf.zeros([0], pack.dtype) for pack in evidence.packs]
    checked = check.check(update, state, evidence.pack, unkept)
    with check.on_host(), tf.control_dependencies([checked.record]):
        gate = tf.constant(True)
    site = Site.of(update)
    wanted = options.current().watch_histograms and not site.replica
    binned = histograms.fetchable(update.gradients) if wanted else []
    known = attached(gate.graph, "optimizers")
    known += [] if optimizer in known else [optimizer]
    rank = known.index(optimizer) + 1
    tap = _Tap(site, update, steps, rank, evidence, state, checked, binned, gate)
    attached(gate.graph, "taps").append(tap)
    with check.on_host():  # Grappler would turn a stateless op into a wait for the gate's own op
        return tf.raw_ops.Assert(condition=gate, data=[gate])


def run(
    stock: Callable[..., Any],
    session: Any,
    fetches: Any,
    feed_dict: Feeds = None,
    *a: Any,
    **k: Any,
) -> Any:
    due: list[_Tap] = []
    cut: list[_Tap] = []
    if attached(session.graph, "taps"):
        with quietly(UNWATCHED):
            follower = _followers.setdefault(session, _Follower())
            key = _names(fetches), _names(list(feed_dict or ()))
            if key not in follower.routes:
                follower.routes[key] = _route(session.graph, *key)
            due, cut = follower.routes[key]
    if not due and not cut:
        return stock(session, fetches, feed_dict, *a, **k)

    feeds = {tap.state: follower.states.get(tap.state.name, check.FRESH) for tap in due}
    feeds.update({tap.gate: True for tap in cut})
    period = options.current().watch_histograms
    ours = [
        (tap.checked, tap.histograms if period and (feeds[tap.state][0] + 1) % period == 0 else [])
        for tap in due
    ]
    results, found = stock(session, (fetches, ours), {**(feed_dict or {}), **feeds}, *a, **k)
    for tap, (checked, binned) in zip(due, found):
        follower.receive(tap, checked, binned, feed_dict or {})
    for tap in due:
        follower.monitors[tap.rank].stop_if_diverged()
    return results


def _names(elements: Any) -> tuple[str, ...]:
    """Not by `tf.nest`, which sorts the keys of a dict: a monitored Session's cannot be sorted."""
    if isinstance(elements, (Mapping, list, tuple)):
        parts = elements.values() if isinstance(elements, Mapping) else elements
        return tuple(name for part in parts for name in _names(part))
    name = getattr(elements, "name", elements)
    return (name,) if isinstance(name, str) else ()


def _route(
    graph: Graph, fetched: tuple[str, ...], fed: tuple[str, ...]
) -> tuple[list[_Tap], list[_Tap]]:
    """The taps that a run reaches, and apart from them those that its feeds make unsafe."""
    try:
        ends = [graph.as_graph_element(name) for name in fetched]
    except (KeyError, ValueError):  # the Session will say so itself
        return [], []
    reached = graphs.upstream((getattr(end, "op", end) for end in ends), fed, control=True)
    due, cut = [], []
    for tap in attached(graph, "taps"):
        if tap.gate.op in reached:
            # Ours must not be the only ops that ask for a placeholder or take from a queue.
            needed = graphs.upstream((each.op for each in tap.update.gradients), fed, True)
            extra = graphs.upstream([tap.gate.op], fed, control=True) - needed
            if any(map(_has_a_price, extra)):
                cut.append(tap)
                with quietly(UNWATCHED):
                    raise Fault(
                        "watch", "this run feeds a tensor inside the model", UNWATCHED, None
                    )
            else:
                due.append(tap)
    return due, cut


def _comes_free(loss: Tensor, gradients: list[Tensor]) -> bool:
    """Whether a run that computes the gradients has all that the loss needs."""
    needed = graphs.upstream((gradient.op for gradient in gradients), control=True)
    return not any(map(_has_a_price, graphs.upstream([loss.op], control=True) - needed))


def _has_a_price(op: Op) -> bool:
    """Whether running it needs a feed or has an effect."""
    harmless = op.type in plan.WEIGHT_READS or op.type == "VarHandleOp"
    return op.type in ("Placeholder", "PlaceholderV2") or (graphs.is_stateful(op) and not harmless)

"""Works out what a run with certain fetches and feeds does: its updates, and its other writes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Sequence

from ...._core import ledger, options
from ...._tf import op_order
from ...._tf.training import variables
from ...._tf.types import Graph, Op
from ...guarding import cannot_watch, unwatched, warn_on_error
from ...replay import origins
from .. import graph_writes, state
from ..differentiations import Differentiations
from ..graph_writes import Write
from ..pending_gradients import flat
from .kept import Run, SessionInspection
from .updates import SessionUpdate, WatchedGraph, needs_feed_or_has_effect

_OPTIMIZER_OPS = ("Apply", "SparseApply", "ResourceApply", "ResourceSparseApply")


class Route(NamedTuple):
    """How such a run meets the updates of its graph.

    Attributes:
        due: the updates that it makes.
        fed: those of them whose gradients it feeds, so that only these can be checked.
        cut: further ones that it makes, but that its feeds leave unsafe to check.
        last: its last update, or else the one that its gradients are for.
        written: the state that goes back if it is skipped.
        judged: the state that must be looked at after the run.
        sums: the `id`s of the variables in that which are made from its gradients.
    """

    due: Sequence[SessionUpdate] = ()
    fed: Sequence[SessionUpdate] = ()
    cut: Sequence[SessionUpdate] = ()
    last: SessionUpdate | None = None
    written: Sequence[Write] = ()
    judged: Sequence[Write] = ()
    sums: frozenset[int] = frozenset()
    inspection: SessionInspection | None = None


def names_of(elements: Any) -> tuple[str, ...]:
    """The names of fetches or feeds. `tf.nest` would sort a monitored Session's keys, and fail."""
    if isinstance(elements, (Mapping, list, tuple)):
        parts = elements.values() if isinstance(elements, Mapping) else elements
        return tuple(name for part in parts for name in names_of(part))
    name = getattr(elements, "name", elements)
    return (name,) if isinstance(name, str) else ()


def reached_by(graph: Graph, fetched: Sequence[str], fed: Sequence[str] = ()) -> set[Op]:
    try:
        ends = [graph.as_graph_element(name) for name in fetched]
    except (KeyError, ValueError):  # the Session will say so itself
        return set()
    return op_order.upstream((getattr(end, "op", end) for end in ends), set(fed), control=True)


def say_if_built_unseen(reached: set[Op]) -> None:
    applying = (op for op in reached if op.type.startswith(_OPTIMIZER_OPS))
    if not all(origins.enclosing_calls(origins.UPDATE, op) for op in applying):
        say_unwatched(
            "has an update that watch did not see being built, as in an imported graph or in "
            "the Keras of TensorFlow 1"
        )


def say_unwatched(reason: str) -> None:
    if ledger.is_first_time("watch", reason):
        lack = "" if options.current().bad_update == "apply" else ", and cannot be skipped"
        ledger.say(f"this Session {reason}. That update is not watched{lack}.")


def find(run: Run, graph: Graph, fetched: Sequence[str], fed: Sequence[str]) -> Route:
    reached = reached_by(graph, fetched, fed)
    say_if_built_unseen(reached)
    every = WatchedGraph.of(graph).updates
    updates = [update for update in every if update.gate in reached]
    needed = reached_by(graph, fetched, [*fed, *(update.skip.name for update in updates)])

    def asks_for_more(update: SessionUpdate, cuts: Sequence[str] = ()) -> bool:
        """Ours must not be the only ops that need a placeholder, take from a queue, or update."""
        ours = op_order.upstream([update.fetches.record.op], {*fed, *cuts}, control=True)
        return any(map(needs_feed_or_has_effect, ours - needed - {update.gate}))

    without_model = list(filter(asks_for_more, updates))
    cut = [each for each in without_model if asks_for_more(each, names_of(list(each.model_cuts)))]
    if cut:
        with warn_on_error(unwatched()):
            raise cannot_watch("this run feeds a tensor inside the model")
    due = [update for update in updates if update not in cut]
    route = Route(due, [update for update in without_model if update not in cut], cut)
    differentiated = {
        key
        for call in (Differentiations.of(graph) if every else ())
        if call.is_of_weights() and any(gradient.op in needed for gradient in call.gradients)
        for weight in call.sources
        for key in variables.identities(weight)
    }
    waiting = [each for each in every if each.mode != "apply" and not updates]
    waiting = [each for each in waiting if differentiated & flat(each.description.identities)]
    if not (due or waiting):
        return route
    last = (due or waiting)[-1]
    written = graph_writes.in_session(graph, needed)
    if not differentiated:  # the update reads its gradients from these, and they are then set to 0
        behind = op_order.upstream(gradient.op for u in due for gradient in u.update.gradients)
        written = [write for write in written if write.variable.op not in behind]
    given = [each.update.gradients for each in every]
    given += [call.gradients for call in Differentiations.of(graph) if call.is_of_weights()]
    gauges = graph_writes.gauges((each.op for part in given for each in part), written)
    judged = _judged(graph, [write for write in written if id(write.variable) not in gauges], due)
    if last.mode == "apply":
        return route._replace(last=last, judged=judged)
    used = [v for v in graph_writes.of_session(graph) if v.op in needed and id(v) not in gauges]
    made_from_gradients = Differentiations.of(graph).users()
    return route._replace(
        last=last,
        written=written,
        judged=judged,
        sums=frozenset(id(each.variable) for each in judged if each.is_among(made_from_gradients)),
        inspection=SessionInspection(run, used) if due or written else None,
    )


def _judged(graph: Graph, written: list[Write], due: list[SessionUpdate]) -> list[Write]:
    """The state that the batch could spoil unseen by the checks of the updates that are `due`."""
    losses = [update.update.loss for update in due if update.update.loss is not None]
    suspects = state.fed_by_the_batch(graph, short_of=losses) if written else set()
    suspects -= {op for update in due for op in update.checked_writers}
    if due or Differentiations.of(graph).is_scaled:
        suspects -= Differentiations.of(graph).users()
    return [w for w in written if w.is_among(suspects) and state.can_spoil_a_step(w.variable)]

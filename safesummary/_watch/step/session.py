"""A step of a Session: one `run`, with the further feeds and fetches that its updates need."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from ... import _tf
from ..._tf.training import graphs, sessions
from ..._tf.training.variables import Variable
from ..._tf.types import Graph, Tensor
from ..guarding import cannot_watch, unwatched, warn_on_error
from ..replay import diagnose
from ..types import Diagnosis, Reading
from ..watcher import Watcher
from . import check, histograms
from .session_graph import Fetches, SessionUpdate, WatchedGraph, needs_feed_or_has_effect

Feeds = Any
"""A `feed_dict`."""
Run = Callable[..., Any]
"""Stock's `run` of one Session."""


class _Route(NamedTuple):
    """How a run with certain fetches and feeds meets the updates of its graph.

    Attributes:
        due: the updates that it makes.
        cut: those that it makes, but that its feeds leave unsafe to check.
        written: the variables that it writes before an update which may be skipped.
    """

    due: list[SessionUpdate]
    cut: list[SessionUpdate]
    written: list[Variable]


class _WatchedSession:
    """What is kept for one Session. Two Sessions on one graph have weights of their own."""

    def __init__(self) -> None:
        self.routes: dict[tuple[tuple[str, ...], ...], _Route] = {}
        self._watchers: dict[int, Watcher] = {}

    def watcher_of(self, update: SessionUpdate) -> Watcher:
        if update.rank not in self._watchers:
            self._watchers[update.rank] = Watcher(update.rank)
        return self._watchers[update.rank]


_sessions: weakref.WeakKeyDictionary[Any, _WatchedSession] = weakref.WeakKeyDictionary()


class SessionStep:
    """Making one prepares a run. Call `end` with what that run gave for `fetches`.

    Attributes:
        feeds, fetches: what to add to those of the program.
    """

    def __init__(self, session: Any, run: Run, fetches: Any, feeds: Feeds) -> None:
        self._session = session
        self._run = run
        self._program_feeds = feeds
        self._watched = _sessions.setdefault(session, _WatchedSession())
        key = _names(fetches), _names(list(feeds))
        if key not in self._watched.routes:
            self._watched.routes[key] = _route(session.graph, *key)
        self._route = self._watched.routes[key]
        self.feeds: dict[Tensor, Any] = {update.skip: False for update in self._route.cut}
        self.fetches = list(map(self._prepare, self._route.due))
        self._before = run(self._route.written) if self._route.written else []

    def _prepare(self, update: SessionUpdate) -> tuple[Fetches, list[Tensor]]:
        owner = self._watched.watcher_of(update)
        squares = update.weight_squares
        owner.before_update(update.description, lambda: check.norms(self._run(squares)))
        state = owner.stores.in_python(update).load()
        self.feeds[update.state] = state
        period = histograms.period(update.description)
        is_due = period and (state.number + 1) % period == 0
        return update.fetches, update.histograms if is_due else []

    def end(self, fetched: list[tuple[Fetches, list[Any]]]) -> None:
        pairs = zip(self._route.due, fetched)
        readings = [self._receive(update, *found) for update, found in pairs]
        if self._route.written and any(reading.skipped for reading in readings):
            with warn_on_error("left what the skipped step's forward pass wrote"):
                assigns = [variable.initializer for variable in self._route.written]
                self._run(assigns, {op.inputs[1]: old for op, old in zip(assigns, self._before)})
        for update in self._route.due:
            self._watched.watcher_of(update).stop_if_diverged()

    def _receive(self, update: SessionUpdate, found: Fetches, binned: list[Any]) -> Reading:
        owner = self._watched.watcher_of(update)
        owner.stores.in_python(update).store(found.state)
        reading = Reading.parse(found.record, len(update.description.names))
        replay = functools.partial(self._diagnose, update, reading, found)
        owner.receive(None, update.description, reading, None, replay)
        if binned:
            owner.receive_histograms(None, update.description, reading, histograms.fetched(binned))
        return reading

    def _diagnose(self, update: SessionUpdate, reading: Reading, found: Fetches) -> Diagnosis:
        given = {**graphs.flat_feeds(self._program_feeds), **update.evidence.unpack(found.evidence)}
        sessions.start_eager_runtime_like(self._session)
        with _tf.eagerly():
            return diagnose.of_graph(update.plan, update.update.suspects(reading), given, "")


def _names(elements: Any) -> tuple[str, ...]:
    """The names of fetches or feeds. `tf.nest` would sort a monitored Session's keys, and fail."""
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
    updates = [update for update in WatchedGraph.of(graph).updates if update.gate in reached]
    needed = graphs.upstream(ops, {*fed, *(update.skip.name for update in updates)}, control=True)
    for update in updates:
        # Ours must not be the only ops that ask for a placeholder, take from a queue, or update.
        ours = graphs.upstream([update.fetches.record.op, update.gate], fed, control=True)
        if any(map(needs_feed_or_has_effect, ours - needed)):
            route.cut.append(update)
            with warn_on_error(unwatched()):
                raise cannot_watch("this run feeds a tensor inside the model")
            continue
        route.due.append(update)
        if update.description.options.bad_update != "apply":
            for variable, writers in update.writes:
                if not reached.isdisjoint(writers):
                    route.written.append(variable)
    return route

"""A step of a Session: one `run`, with the further feeds and fetches that its updates need."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Any, Iterator

import numpy as np

from .... import _tf
from ...._tf.training import graphs, sessions, variables
from ...._tf.training.variables import Variable
from ...._tf.types import Tensor
from ...guarding import undoing
from ...replay import diagnose, plan
from ...replay.diagnose import Suspect
from ...types import GRADIENTS, STATE, Aftermath, CheckState, Diagnosis, Reading
from ...watcher import Watcher
from .. import graph_writes, histograms, norms, state
from . import kept, routes
from .kept import Run
from .updates import Fetches, SessionUpdate, WatchedGraph

Feeds = Any
"""A `feed_dict`."""


class _WatchedSession:
    """What is kept for one Session. Two Sessions on one graph have weights of their own.

    Attributes:
        gradient_runs: how many of its runs have computed gradients and made no update.
        skips_in_a_row: how many of its latest steps were skipped.
        lock: covers the states of the checks, since threads may share the Session.
    """

    def __init__(self) -> None:
        self.routes: dict[tuple[tuple[str, ...], ...], routes.Route] = {}
        self.gradient_runs = 0
        self.skips_in_a_row = 0
        self.keeper = kept.Keeper()
        self.lock = threading.Lock()
        self._watchers: dict[int, Watcher] = {}

    def watcher_of(self, update: SessionUpdate) -> Watcher:
        with self.lock:
            if update.rank not in self._watchers:
                self._watchers[update.rank] = Watcher(update.rank)
        return self._watchers[update.rank]


_sessions: weakref.WeakKeyDictionary[Any, _WatchedSession] = weakref.WeakKeyDictionary()


class SessionStep:
    """Making one prepares a run. Make that run and call `put_back` inside `keeping`, then `end`.

    Attributes:
        feeds, fetches: what to add to those of the program.
    """

    def __init__(self, session: Any, run: Run, fetches: Any, feeds: Feeds) -> None:
        self._session = session
        self._run = run
        self._program_feeds = feeds
        self._watched = _sessions.get(session) or _sessions.setdefault(session, _WatchedSession())
        key = routes.names_of(fetches), routes.names_of(list(feeds))
        if key not in self._watched.routes:
            with sessions.unchanging(session.graph):
                self._watched.routes[key] = routes.find(run, session.graph, *key)
        self._route = self._watched.routes[key]
        self.feeds: dict[Tensor, Any] = {update.skip: False for update in self._route.cut}
        self.fetches = list(map(self._prepare, self._route.due))

    def is_wanted(self) -> bool:
        return bool(self.feeds or self._route.written)

    def _prepare(self, update: SessionUpdate) -> tuple[Fetches, list[Tensor]]:
        owner = self._watched.watcher_of(update)
        squares = update.weight_squares
        owner.before_update(update.description, lambda: norms.of(self._run(squares)))
        store = owner.stores.in_python(update)
        with self._watched.lock:  # so that another thread's run gets the next number
            before = store.load()
            store.store(before._replace(number=before.number + 1))
        self.feeds[update.state] = before
        fetches = update.fetches
        if update in self._route.fed:
            self.feeds.update(update.model_cuts)
            fetches = fetches._replace(evidence=[])
        period = histograms.period(update.description)
        is_due = period and (before.number + 1) % period == 0
        return fetches, update.histograms if is_due else []

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        wanted = [write.variable for write in self._route.written or self._route.judged]
        with self._watched.keeper.keeping(self._run, wanted) as self._before:
            yield

    def fail(self) -> None:
        """The run has raised, as at the end of its data, and so has made no update."""
        for update in self._route.due:
            store = self._watched.watcher_of(update).stores.in_python(update)
            with self._watched.lock:
                if store.load().number == self.feeds[update.state].number + 1:
                    store.store(store.load()._replace(number=self.feeds[update.state].number))

    def put_back(self, fetched: list[tuple[Fetches, list[Any]]]) -> None:
        """Takes what the run gave for `fetches`, and undoes its writes if it is to be skipped."""
        route = self._route
        self._fetched = fetched
        self._readings = [
            Reading.parse(found.record, len(update.description.names))
            for update, (found, _) in zip(route.due, fetched)
        ]
        self._spoiled: list[Variable] = []
        with undoing(makes_ops=False):
            if not any(reading.bad or reading.skipped for reading in self._readings):
                self._spoiled = self._newly_spoiled()
            if route.written and self._is_skipped():
                sound = (made for made, read in zip(route.due, self._readings) if not read.skipped)
                staying = {id(weight) for made in sound for weight in made.update.weights}
                going = [write.variable for write in route.written]
                if self._watched.skips_in_a_row >= state.MOST_REDRAWS:
                    staying.update(map(id, filter(state.is_generator, going)))
                going = [variable for variable in going if id(variable) not in staying]
                self._watched.keeper.put_back(self._run, going, self._before)

    def _is_skipped(self) -> bool:
        is_put_back = bool(self._spoiled and self._route.written)
        return is_put_back or any(reading.skipped for reading in self._readings)

    def _newly_spoiled(self) -> list[Variable]:
        judged = [write.variable for write in self._route.judged]
        before = {key: old for key, old in self._before.items() if key not in self._route.sums}
        pairs = zip(judged, kept.fetch(self._run, judged))
        return [
            each for each, value in pairs if state.is_newly_spoiled(value, before.get(id(each)))
        ]

    def end(self) -> None:
        route = self._route
        for update, reading, (found, binned) in zip(route.due, self._readings, self._fetched):
            self._receive(update, reading, found, binned)
        if route.last:
            self._watched.gradient_runs += not route.due
            self._watched.skips_in_a_row = (self._watched.skips_in_a_row + 1) * self._is_skipped()
            WatchedGraph.of(self._session.graph).was_skipped = self._is_skipped()
            if self._spoiled:
                self._report(route.last, self._spoiled)
        for update in filter(None, [*route.due, route.last]):
            self._watched.watcher_of(update).stop_if_diverged()

    def _receive(
        self, update: SessionUpdate, reading: Reading, found: Fetches, binned: list[Any]
    ) -> None:
        owner = self._watched.watcher_of(update)
        store = owner.stores.in_python(update)
        with self._watched.lock:
            now = store.load()
            after = CheckState(*found.state)
            latest = max(after.number, now.number)
            store.store(after._replace(number=latest, halted=max(after.halted, now.halted)))
        is_fed = update in self._route.fed
        description = update.description._replace(
            has_loss=update.description.has_loss and not is_fed,
            moves_weights=reading.skipped
            and graph_writes.has_any(self._route.written, update.description.identities),
        )

        def replay() -> Diagnosis:
            if is_fed:
                return diagnose.UNSEEN
            given = update.evidence.unpack(found.evidence)
            return self._diagnose(update.plan, update.update.suspects(reading), given)

        owner.receive(None, description, reading, None, replay, self._look)
        if binned:
            owner.receive_histograms(None, update.description, reading, histograms.fetched(binned))

    def _report(self, update: SessionUpdate, spoiled: list[Variable]) -> None:
        """Tells of state that was found spoiled after the run."""
        names = list(map(variables.name_of, spoiled))
        description = update.description.of_late_state(names, keeps_update=True)
        if not self._route.due:
            description = description._replace(stage=GRADIENTS)
        reading = Reading.of_spoiled_state(self._watched.gradient_runs, len(names))
        reading = reading._replace(skipped=self._is_skipped())
        replay = functools.partial(self._diagnose_writes, spoiled)
        self._watched.watcher_of(update).receive(
            None, description, reading, None, replay, self._look
        )

    def _diagnose_writes(self, spoiled: list[Variable]) -> Diagnosis:
        """No evidence was set aside, so this has only the feeds, the kept state and the weights."""
        graph = self._session.graph
        wanted = set(map(id, spoiled))
        writes = (write for write in self._route.judged if id(write.variable) in wanted)
        values = [op.inputs[-1] for write in writes for op in write.writers]
        made = plan.make(graph, values, ())
        by_identity = {variables.identities(held)[0]: held for held in variables.used_by(graph)}
        held = {s.key: by_identity[s.identity] for s in made.sources if s.identity in by_identity}
        given = self._run(held)
        given.update((key, self._before[id(v)]) for key, v in held.items() if id(v) in self._before)
        return self._diagnose(made, [Suspect(STATE, value) for value in values], given)

    def _diagnose(
        self, made: plan.ReplayPlan, suspects: list[Suspect], given: dict[str, Any]
    ) -> Diagnosis:
        feeds = graphs.flat_feeds(self._program_feeds)
        given = {**{name: np.asarray(value) for name, value in feeds.items()}, **given}
        sessions.start_eager_runtime_like(self._session)
        with _tf.eagerly():
            return diagnose.of_graph(made, suspects, given, "")

    def _look(self) -> Aftermath:
        inspection = self._route.inspection
        return Aftermath(inspection.spoiled(self._run) if inspection else ())

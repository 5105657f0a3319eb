"""The one owner of all that watch knows about an optimizer, however its steps are run."""

from __future__ import annotations

import functools
import threading
import time
import weakref
from typing import Callable, Hashable, Iterable, Sequence

import numpy as np

from .._core import ledger, records
from .._core.records import Told
from .._live import flushing, pausing
from .._live.sink import Sink
from .._measure import host
from .._tf import tf
from . import explaining
from .decide import findings
from .decide.monitor import Course, Decision, Monitor
from .explaining import Look
from .guarding import warn_on_error
from .output import attempts, logs, saving
from .replay.diagnose import Diagnose
from .stores import Stores
from .types import UPDATE, Aftermath, Description, Diagnosis, Position, Reading, Sources


class Watcher:
    """Carries out what its `Monitor` decides about each reading.

    The program's thread calls `before_update` and `stop_if_diverged`. A reading arrives in
    `receive`, on the writer thread if the step is traced. One lock covers the monitor and the
    verdict. Nothing logs, replays or waits for the writer thread under it.

    Attributes:
        stores: where its checks keep their state and their evidence.
        late_stores: the same, for the checks of what its steps write after their update.
    """

    def __init__(self, rank: int | None = None) -> None:
        """`rank` is the optimizer's place among those of its run, if that is known."""
        self.stores = Stores()
        self.late_stores = Stores()
        self._rank = rank
        self._lock = threading.RLock()
        self._start_afresh()
        with ledger.lock:
            _all_watchers.add(self)

    def _start_afresh(self) -> None:
        self._generation = ledger.generation()
        self._monitor = Monitor()
        self._standing = functools.partial(_standing, self._monitor, self._lock)
        self._log = logs.OptimizerLog(self._rank)
        self._explainer = explaining.Explainer()
        self._verdict: ledger.Diverged | None = None
        """That of `stop_after` on a value which is in no log."""

    def before_update(self, description: Description, measure: Callable[[], np.ndarray]) -> None:
        """Runs before each step. Before the first, it has `measure` give the weights' norms."""
        wants_each_batch = self._explainer.latest and saving.wants_batches(description.options)
        if description.has_other_workers and description.options.bad_update != "apply":
            ledger.collect()  # a worker that stopped later than the others would wait for them
        elif self._monitor.wants_prompt_readings() or wants_each_batch:
            ledger.collect()
        pausing.pause_if_asked()
        self._raise_any_verdict()
        if self._monitor.first_weights is None:
            norms = measure()
            with self._lock:
                self._monitor.begin(description, norms)

    def receive(
        self,
        sink: Sink | None,
        description: Description,
        reading: Reading,
        position: Position | None,
        diagnose: Diagnose,
        look: Look = Aftermath,
    ) -> None:
        """Takes the reading of one check. `sink` is that of the default writer, if any."""
        with warn_on_error("left an update out of the log"):
            sink = sink or logs.likeliest_sink()
            is_update = description.stage == UPDATE
            with self._lock:
                if is_update and sink and self.latest_run() and sink.run not in self._log.runs:
                    self._monitor.start_another_log()
                decision = self._monitor.observe(description, reading, position, time.time())
            is_counted = description.leads or not is_update
            if is_counted and reading.skipped:
                ledger.count_skipped_update()
            if is_counted and sink:
                attempt = attempts.go_on(sink, self, description, reading.number, position)
                attempt.count(
                    self._standing, reading if is_update else None, position, decision.is_lost
                )
            self._tell(sink, description, reading, decision, diagnose, look)
            if description.leads and is_update:
                self._explainer.note_update()
                self._log.write(sink, decision.scalars, reading.number)
                self._count_unlogged(sink, decision, reading.number)

    def _tell(
        self,
        sink: Sink | None,
        description: Description,
        reading: Reading,
        decision: Decision,
        diagnose: Diagnose,
        look: Look,
    ) -> None:
        explainer = self._explainer
        is_skip = reading.skipped and description.options.bad_update == "skip"
        if decision.notice:
            logs.tell(sink, Told(decision.notice, is_elsewhere=True))
        if decision.spike:
            case = self._among_others(decision.spike)
            explainer.tell_spike(sink, case, diagnose if reading.keeps_batch else Diagnosis)
        if decision.blow_up:
            logs.announce(sink, Told(decision.blow_up), description.options, Sources())
        if decision.case:
            replay = diagnose if decision.needs_replay else None
            case = self._among_others(decision.case)
            explainer.explain(sink, case, replay, look if is_skip else Aftermath, self._is_new)
        elif is_skip and description.is_last:
            explainer.name_leftovers(sink, self.latest_number(), look)
        if is_skip and reading.alarm:
            explaining.save_batch(description.options, reading.number, diagnose)
        if decision.warning:
            logs.say(decision.warning)

    def _among_others(self, case: findings.Case) -> findings.Case:
        others = [watcher for watcher in _in_use() if watcher is not self]
        return case._replace(
            spoiled_by_others=spoiled_weights(others), is_one_of_several=bool(others)
        )

    def _is_new(self, cause: Hashable, seconds: float) -> bool:
        with self._lock:
            return self._monitor.causes.is_new(cause, seconds)

    def receive_histograms(
        self,
        sink: Sink | None,
        description: Description,
        reading: Reading,
        histograms: Sequence[host.Counted],
    ) -> None:
        with warn_on_error("left the histograms out of the log"):
            sink = sink or logs.likeliest_sink()
            if sink is not None and self._monitor.logs_gradients(reading):
                for name, histogram in zip(description.names, histograms):
                    scale = reading.gradient_scale
                    self._log.write_histogram(sink, name, histogram, scale, reading.number)

    def stop_if_diverged(self) -> None:
        """Runs after a step and outside any guard, since it may call `on_finding`."""
        if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
            ledger.call_on_finding()
        self._raise_any_verdict()

    def _raise_any_verdict(self) -> None:
        """Raises this optimizer's verdict, or that of a run which its readings went to."""
        reason = self._rearm_if_wanted()
        with self._lock:
            error = self._verdict
            self._verdict = None
        if reason:
            error = self._refusal(reason)
        elif error is not None:  # the verdict on a tag that is in the log comes first
            error = ledger.run_named(error.run).verdict or error
        if error is not None:
            error.finding = self._explainer.latest
            flushing.stop(error, is_logged=bool(reason))
        for run in filter(None, list(self._log.runs)):
            flushing.stop_if_diverged(run)

    def is_in_use(self) -> bool:
        """Whether it has seen an update since the last `safesummary.reset()`."""
        return self._monitor.first_weights is not None and self._generation == ledger.generation()

    def spoiled_weights(self) -> dict[int, int]:
        with self._lock:
            return dict(self._monitor.spoiled)

    def course(self) -> Course:
        with self._lock:
            return self._monitor.course()

    def _rearm_if_wanted(self) -> str:
        """Gives the reason for which `bad_update` stops the run, if there is one."""
        is_reset = self._generation != ledger.generation()
        if not (is_reset or self._monitor.wants_rearming()):
            return ""
        ledger.collect()  # the evidence must have been read before it can be overwritten
        with self._lock:
            if is_reset:
                self._start_afresh()
            elif not self._monitor.wants_rearming():  # the evidence has arrived after all
                return ""
            reason = self._monitor.rearm()
        self.stores.rearm()  # this may wait for a device, so it is not under the lock
        self.late_stores.rearm()
        return reason

    def latest_run(self) -> str:
        """The log directory of its readings, or "" if they went to none."""
        return self._log.runs[-1] if self._log.runs else ""

    def latest_number(self) -> int:
        return self._monitor.previous.number if self._monitor.previous else 0

    def _count_unlogged(self, sink: Sink | None, decision: Decision, step: int) -> None:
        """Lets `stop_after` count the values that go to no log."""
        values = {} if sink else dict(decision.scalars)
        if decision.loss is not None:
            values["loss"] = decision.loss
        for name, value in values.items():
            tag = self._log.tag(sink, name)
            verdict = ledger.observe_unlogged(tag, step, host.scalar_tally(value))
            if verdict is not None:
                verdict.run = sink.run if sink else ""
                with self._lock:
                    self._verdict = self._verdict or verdict

    def _refusal(self, reason: str) -> ledger.Diverged:
        """Logs that `bad_update` stops the run, and gives the error that does it."""
        text = f"stopping: {reason}"
        sink = self._log.latest_sink()
        step = self.latest_number()
        with warn_on_error("left that out of the log"):
            attempt = attempts.of(sink)
            if sink and attempt and not sink.closed:
                attempt.end(sink, records.End(records.STOPPED, text))
                logs.write_text(sink, text, step)
        finding = self._explainer.latest
        explanation = f"\n{finding.text}".replace(findings.GOES_ON, ".") if finding else ""
        error = ledger.Diverged(f"safesummary: {text}{explanation}")
        error.tag = self._log.tag(sink, "gradient_norm")
        error.run = self.latest_run()
        error.step = finding.update if finding else step
        return error


_all_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
_by_optimizer: dict[int, Watcher] = {}


def of(optimizer: object) -> Watcher:
    """The watcher of an optimizer outside Sessions, which lives as long as that optimizer does."""
    if id(optimizer) not in _by_optimizer:
        _by_optimizer[id(optimizer)] = Watcher()
        weakref.finalize(optimizer, _by_optimizer.pop, id(optimizer), None).atexit = False
    return _by_optimizer[id(optimizer)]


def stop_if_diverged(optimizer: object) -> None:
    """Does nothing for anything but an optimizer that has been watched."""
    if id(optimizer) in _by_optimizer:
        _by_optimizer[id(optimizer)].stop_if_diverged()


def spoiled_weights(watchers: Sequence[Watcher] | None = None) -> dict[int, int]:
    """By identity, the weights that these optimizers, or any, have spoiled, and in which update."""
    spoiled: dict[int, int] = {}
    for watcher in _in_use() if watchers is None else watchers:
        spoiled.update(watcher.spoiled_weights())
    return spoiled


def course_of(identities: set[int]) -> Course | None:
    """That of an optimizer which trains some of these variables: one that blew them up, if any."""
    ledger.collect()
    courses = [each.course() for each in _in_use()]
    own = [course for course in courses if not identities.isdisjoint(course.identities)]
    return max(own, key=lambda c: (c.blown_up_since is not None, c.updates), default=None)


def among(things: Iterable[object]) -> Watcher | None:
    """That of the optimizer among these `things` which has got furthest."""
    found = filter(None, (_by_optimizer.get(id(thing)) for thing in things))
    return max(found, key=Watcher.latest_number, default=None)


def _standing(monitor: Monitor, lock: threading.RLock) -> records.Counts:
    with lock:
        return monitor.standing()


def _in_use() -> list[Watcher]:
    with ledger.lock:
        watchers = list(_all_watchers)
    return [watcher for watcher in watchers if watcher.is_in_use()]

"""What this process has seen and said: non-finite tags, dropped summaries, and `stop_after`."""

from __future__ import annotations

import atexit
import collections
import dataclasses
import itertools
import os
import sys
import threading
import time
from typing import Callable, NamedTuple, Sequence

from . import findings, messages, options, tags
from .findings import Finding
from .messages import say

UNMASKED_AT = 3
"""A scalar that was finite shows this bad record of a streak. Tables show a series' last point,
where a run that died would otherwise keep its last good loss."""


class Diverged(RuntimeError):
    """A tag was non-finite in `stop_after` records in a row, or `bad_update` ended the run.

    Attributes:
        tag: the first of the run's tags that are not finite.
        step: where that tag stopped being finite, or None if no step reached Python.
        run: the log directory.
        finding: what `watch` found, if it was watch that ended the run. Otherwise None.
    """

    __module__ = "safesummary"

    tag: str = ""
    step: int | None = None
    run: str = ""
    finding: Finding | None = None


class Tally(NamedTuple):
    """How many values a tensor has, and how many of each kind that is not finite."""

    size: int
    nan: int = 0
    posinf: int = 0
    neginf: int = 0

    @property
    def bad(self) -> int:
        return self.nan + self.posinf + self.neginf


class NonFinite(NamedTuple):
    """The non-finite records of one tag. A step is None if it never reached Python."""

    first_step: int | None
    last_step: int | None
    records: int
    nan: int
    posinf: int
    neginf: int


@dataclasses.dataclass(frozen=True)
class Status:
    """What this process has seen.

    Attributes:
        nonfinite: by tag, in the order in which they were first seen.
        dropped: how many summaries were not written, by cause.
        findings: what `watch` has found not to be finite.
        warnings: what it has warned of while all was still finite.
        skipped_updates: how many updates `bad_update` has kept from being applied.
    """

    nonfinite: dict[str, NonFinite]
    dropped: dict[str, int]
    findings: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    skipped_updates: int = 0


class Streak(NamedTuple):
    """The records of a tag since its last finite one."""

    since: int | None
    length: int
    began: float
    """The time of the first."""


class Run:
    """The state of one log directory."""

    def __init__(self) -> None:
        self.streaks: dict[str, Streak] = {}
        """Oldest first."""
        self.finite: dict[str, int | None] = {}
        """The tags that have had a finite record, with the step of the latest."""
        self.warned = 0
        """How many tags went bad together."""
        self.counted = 0
        """How many of those a message has counted without naming them."""
        self.verdict: Diverged | None = None
        """It waits here until the program next logs to this run."""


_generations = itertools.count()


class _State:
    def __init__(self) -> None:
        self.generation = next(_generations)
        self.said: set[tuple[str, ...]] = set()
        self.runs: dict[str, Run] = collections.defaultdict(Run)
        self.nonfinite: dict[str, NonFinite] = {}
        self.unwritten: dict[str, list[int]] = {}
        self.dropped: collections.Counter[str] = collections.Counter()
        self.findings: list[Finding] = []
        self.for_the_program: collections.deque[Finding] = collections.deque()
        """Those that `on_finding` has not yet been given."""
        self.skipped_updates = 0
        self.logged: set[str] = set()
        """Those of the non-finite tags that went to a log."""


lock = threading.RLock()
"""The one lock of the writing side. Never wait for a device while holding it."""

collectors: list[Callable[[], None]] = []
"""Each brings in what graphs have seen but Python has not yet been told."""

undoing_gaps: set[str] = set()
"""The parts of undoing a step that are missing or have failed. A trace outlives `reset()`."""

_state = _State()
_NO_LOG = ""
_PROCESS = os.getpid()


def status() -> Status:
    """What this process has seen: the tags that went non-finite, and the summaries dropped.

    >>> safesummary.status().dropped
    {}
    """
    collect()
    with lock:
        nonfinite = dict(_state.nonfinite)
        for tag, more in _state.unwritten.items():
            if more[0] > 0:
                seen = nonfinite.get(tag, NonFinite(None, None, 0, 0, 0, 0))
                nonfinite[tag] = NonFinite(*seen[:2], *_add(seen[2:], more))
        return Status(
            nonfinite=nonfinite,
            dropped=dict(_state.dropped),
            findings=tuple(each for each in _state.findings if each.kind == findings.NOT_FINITE),
            warnings=tuple(each for each in _state.findings if each.kind != findings.NOT_FINITE),
            skipped_updates=_state.skipped_updates,
        )


def reset() -> None:
    """Forgets what was seen and said, so that a notebook's next run starts afresh.

    Options, patches and writers stay as they are.
    """
    collect()
    _forget()


def collect() -> None:
    for collector in collectors:
        collector()


def is_first_time(*key: str) -> bool:
    """True the first time it is asked about this key."""
    with lock:
        news = key not in _state.said
        _state.said.add(key)
    return news


def count_dropped(cause: str, count: int = 1) -> None:
    if count:
        with lock:
            _state.dropped[cause] += count


def generation() -> int:
    """A number that changes whenever all is forgotten."""
    return _state.generation


def add_finding(finding: Finding) -> None:
    with lock:
        _state.findings.append(finding)
        _state.findings = findings.within_budget(_state.findings)
        if options.current().on_finding is not None:
            _state.for_the_program.append(finding)


def call_on_finding() -> None:
    """For the program's own thread, outside any guard. It waits for what is still being judged."""
    function = options.current().on_finding
    if function is not None:
        collect()
    while function is not None:
        with lock:
            if not _state.for_the_program:
                return
            finding = _state.for_the_program.popleft()
        function(finding)


def count_skipped_update() -> None:
    with lock:
        _state.skipped_updates += 1


def run_named(run: str) -> Run:
    with lock:
        return _state.runs[run]


def streaks() -> dict[tuple[str, str], Streak]:
    """For each run and tag whose latest record is not finite."""
    collect()
    with lock:
        runs = list(_state.runs.items())
        return {(name, tag): streak for name, run in runs for tag, streak in run.streaks.items()}


def observe(
    run: str, tag: str, step: int | None, tally: Tally, settings: options.Options | None = None
) -> int:
    """Enters one record, made under the `settings` options. Returns the length of its streak."""
    with lock:
        state = _state.runs[run]
        if not (tally.nan or tally.posinf or tally.neginf):
            state.streaks.pop(tag, None)
            state.finite[tag] = step
            return 0
        if run != _NO_LOG:
            _state.logged.add(tag)
        if messages.keras_epochs.is_being_logged:  # an eager call waits for a bad record
            messages.keras_epochs.tags.add(tag)
        seen = _state.nonfinite.get(tag, NonFinite(step, step, 0, 0, 0, 0))
        _state.nonfinite[tag] = NonFinite(seen.first_step, step, *_add(seen[2:], (1, *tally[1:])))
        since, length, began = state.streaks.get(tag) or Streak(step, 0, time.time())
        state.streaks[tag] = Streak(since, length + 1, began)
        limit = (settings or options.current()).stop_after
        if limit and length + 1 >= limit and not state.verdict:
            first, streak = next(iter(state.streaks.items()))
            start = f" It began with '{first}'{messages.place(first, streak.since, run)}."
            error = Diverged(tags.printable(messages.stopping(tag, limit) + start))
            state.verdict = error
            error.tag = first
            error.step = streak.since
            error.run = run
        return length + 1


def observe_unlogged(tag: str, step: int, tally: Tally) -> Diverged | None:
    """`observe` for a value that goes to no log. With no run to wait on, a verdict is returned."""
    with lock:
        observe(_NO_LOG, tag, step, tally)
        state = _state.runs[_NO_LOG]
        verdict = state.verdict
        if verdict is not None:
            state.verdict = None
            state.streaks.clear()
        return verdict


def count_unwritten(tag: str, counts: Sequence[int], sign: int) -> None:
    """A Session has made a non-finite record (+1), or a writer has since observed it (-1)."""
    with lock:
        before = _state.unwritten.get(tag, [0, 0, 0, 0])
        _state.unwritten[tag] = _add(before, [sign * count for count in (1, *counts)])


def must_stop(run: str) -> bool:
    return run in _state.runs and _state.runs[run].verdict is not None


def stop(run: str) -> None:
    """Raises the run's verdict, and starts counting afresh for a program that catches it."""
    with lock:
        state = _state.runs[run]
        error = state.verdict
        state.verdict = None
        if error:
            streaks = state.streaks
            streaks.update({tag: streak._replace(length=0) for tag, streak in streaks.items()})
            raise error


def name_first_tags(nonfinite: dict[str, NonFinite]) -> str:
    """The first few non-finite tags, in the order in which they were seen, as a phrase."""
    first = list(nonfinite.items())[: messages.MOST_NAMED]
    named = ", ".join(f"'{tag}'{messages.place(tag, seen.first_step)}" for tag, seen in first)
    rest = len(nonfinite) - len(first)
    return named + (f" and {rest} more" if rest else "")


atexit.register(call_on_finding)


@atexit.register
def say_digest() -> None:
    seen = status()
    nonfinite = seen.nonfinite
    dropped = seen.dropped
    with lock:
        idle = not any(run.finite for run in _state.runs.values()) and not nonfinite
        in_a_log = {*_state.logged, *_state.unwritten}
    if idle and _may_train() and options.current().stop_after:
        say(
            "stop_after is set, but nothing was logged for it to judge. "
            "Log the loss, as Keras' TensorBoard callback does, or add --watch."
        )
    logged = {tag: records for tag, records in nonfinite.items() if tag in in_a_log}
    if logged:
        say(
            f"this run logged non-finite values: {name_first_tags(logged)}. "
            "`safesummary report LOGDIR` shows where they began."
        )
    if seen.skipped_updates and options.current().bad_update == "stop":
        say(f"`bad_update` kept {seen.skipped_updates} of this run's updates from being applied.")
    elif seen.skipped_updates:
        say(f"this run skipped {seen.skipped_updates} of its updates, as `bad_update` asked.")
    elif seen.findings and not logged:
        first = seen.findings[0]
        where = f"at update {first.update}" if first.where == "training" else f"in {first.where}"
        say(f"this run was first not finite {where}, as explained above.")
    if dropped:
        causes = ", ".join(f"{cause}: {count}" for cause, count in sorted(dropped.items()))
        say(f"this run dropped {sum(dropped.values())} of its summaries ({causes}).")


def _may_train() -> bool:
    """False in a program's workers and other children, which inherit its options."""
    workers = sys.modules.get("multiprocessing")
    is_worker = workers is not None and workers.current_process().name != "MainProcess"
    return "tensorflow" in sys.modules and not is_worker and os.getpid() == _PROCESS


def _add(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [one + other for one, other in zip(first, second)]


def _forget() -> None:
    global _state
    _state = _State()
    messages.keras_epochs.tags.clear()


if hasattr(os, "register_at_fork"):
    # A child must not inherit the lock from another thread, and has seen nothing yet.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    os.register_at_fork(after_in_child=_forget)

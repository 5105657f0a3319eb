"""What this process has seen and said: non-finite tags, dropped summaries, and `stop_after`."""

from __future__ import annotations

import collections
import logging
import sys
import threading
from typing import Any, Callable, NamedTuple, Sequence

from . import _options, _tags


class Diverged(RuntimeError):
    """One tag was non-finite in `stop_after` records in a row."""

    __module__ = "safesummary"


class NonFinite(NamedTuple):
    """The non-finite records of one tag. A step is None if it never reached Python."""

    first_step: int | None
    last_step: int | None
    records: int
    nan: int
    posinf: int
    neginf: int


class Status(NamedTuple):
    nonfinite: dict[str, NonFinite]
    """By tag, in the order in which they were first seen."""
    dropped: dict[str, int]
    """How many summaries were not written, by cause."""


class _Streak(NamedTuple):
    since: int | None
    length: int


class _Stderr(logging.Handler):
    """Prints each message once, unformatted, and hands it to the program's other handlers.

    Plain propagation would print `WARNING:safesummary:safesummary: ...` as soon as anything
    calls `logging.basicConfig`, which absl does on its first warning.
    """

    def emit(self, record: logging.LogRecord) -> None:
        logging.StreamHandler(sys.stderr).emit(record)
        for handler in logging.getLogger().handlers:
            stream = getattr(getattr(handler, "python_handler", handler), "stream", None)
            if stream not in (sys.stderr, sys.__stderr__) and record.levelno >= handler.level:
                handler.handle(record)


logger = logging.getLogger("safesummary")
logger.addHandler(_Stderr())
logger.propagate = False
logger.setLevel(logger.level or logging.WARNING)

collectors: list[Callable[[], None]] = []
"""Each brings in what graphs have seen but Python has not yet been told."""

_lock = threading.RLock()
_said: set[tuple[str, str]] = set()
_nonfinite: dict[str, NonFinite] = {}
_dropped: collections.Counter[str] = collections.Counter()
_streaks: dict[str, _Streak] = {}
_verdict: list[str] = []


def status() -> Status:
    """What this process has seen: the tags that went non-finite, and the summaries dropped."""
    for collect in collectors:
        collect()
    with _lock:
        return Status(dict(_nonfinite), dict(_dropped))


def reset() -> None:
    with _lock:
        for state in (_said, _nonfinite, _dropped, _streaks, _verdict):
            state.clear()


def say(message: str) -> None:
    logger.warning("safesummary: %s", _tags.printable(message))


def is_news(subject: str, cause: str) -> bool:
    """True the first time it is asked about this pair."""
    with _lock:
        news = (subject, cause) not in _said
        _said.add((subject, cause))
    return news


def count_dropped(cause: str, count: int = 1) -> None:
    if count:
        with _lock:
            _dropped[cause] += count


def nonfinite_message(tag: Any, when: Any, size: Any, counts: Sequence[Any], instead: Any) -> Any:
    """The warning for non-finite data, from `str`s or string tensors."""
    nan, posinf, neginf = counts
    found = nan + " NaN, " + posinf + " +Inf and " + neginf + " -Inf out of " + size
    see = _tags.companion(tag, _tags.FRACTION)
    return "'" + tag + "' is not finite" + when + ": " + found + "; " + instead + ". See " + see


def at_step(step: int | None) -> str:
    return "" if step is None else f" at step {step}"


def observe(tag: str, step: int | None, counts: Sequence[int]) -> None:
    """Enters one record of `tag`, with its NaN, +Inf and -Inf counts."""
    with _lock:
        if not any(counts):
            _streaks.pop(tag, None)
            return
        seen = _nonfinite.get(tag)
        if seen is None or (seen.first_step is None and step is not None):
            seen = NonFinite(step, step, 0, 0, 0, 0)
        totals = (int(new) + old for new, old in zip(counts, seen[3:]))
        _nonfinite[tag] = NonFinite(seen.first_step, step, seen.records + 1, *totals)

        since, length = _streaks.get(tag, _Streak(step, 0))
        _streaks[tag] = _Streak(since, length + 1)
        limit = _options.current().stop_after
        if limit and length + 1 >= limit and not _verdict:
            first, streak = min(_streaks.items(), key=lambda item: item[1].since or 0)
            _verdict.append(
                f"{stop_message(tag, limit)} It began with '{first}'{at_step(streak.since)}."
            )


def note(tag: str, counts: Sequence[int]) -> None:
    """Enters a tag that a graph has reported, unless its records are already here."""
    with _lock:
        _nonfinite.setdefault(tag, NonFinite(None, None, 1, *counts))


def stop_message(tag: Any, limit: int) -> Any:
    return "safesummary: stopping: '" + tag + f"' was not finite in {limit} records in a row."


def must_stop() -> bool:
    return bool(_verdict)


def stop() -> None:
    """Raises `Diverged`, and starts counting afresh for a program that catches it."""
    with _lock:
        if _verdict:
            _streaks.clear()
            raise Diverged(_tags.printable(_verdict.pop()))


def describe(nonfinite: dict[str, NonFinite], limit: int = 5) -> str:
    """The first few non-finite tags, earliest first, as a phrase."""
    ranked = sorted(
        nonfinite.items(), key=lambda item: (item[1].first_step is None, item[1].first_step)
    )
    named = ", ".join(f"'{tag}'{at_step(seen.first_step)}" for tag, seen in ranked[:limit])
    return named + (f" and {len(ranked) - limit} more" if len(ranked) > limit else "")


def say_digest() -> None:
    nonfinite, dropped = status()
    if nonfinite:
        say(
            f"this run logged non-finite values: {describe(nonfinite)}. "
            "`safesummary report LOGDIR` shows where they began."
        )
    if dropped:
        causes = ", ".join(f"{cause}: {count}" for cause, count in sorted(dropped.items()))
        say(f"this run dropped {sum(dropped.values())} of its summaries ({causes}).")

"""Folds the records of `--watch` into what became of a run: its findings, counts and ending."""

from __future__ import annotations

import collections
import functools
import math
from typing import Any, Iterable, NamedTuple

from .._core import findings, records
from .._core.records import Counts, End, Entry, Start, Told
from . import names, old_logs
from .reading import Log
from .track import LASTING_RECORDS

_MOST_SHOWN = 10
_SPOILING = (findings.APPLIED, findings.PARTLY_UNDONE)

# How a run can end, besides with values that stay non-finite. These are the JSON's words.
BY_BAD_UPDATE = "stopped by --bad-update"
BY_STOP_AFTER = "stopped by --stop-after"
BLOWN_UP = "blown up"
SET_BACK = "set back"
SKIPPING = "skipping"
SPOILED = "spoiled"
RESTARTED = "restarted"


class Watched(NamedTuple):
    """What is known of one run.

    Attributes:
        ending: one of the words above, or None if none holds.
        unfinished: how and where the last attempt broke off, if it did.
        carried_on: whether bad updates were skipped, and nothing worse happened.
        first_bad_update: that of the first finding about training.
        has_refused_updates: whether `bad_update` has kept one from being applied.
        sound_until: the time after which the variables may not have been sound.
        latest: the last counts of the last attempt.
    """

    is_on: bool
    finding: str | None
    warnings: list[str]
    skipped_updates: int
    updates: int
    ending: str | None
    unfinished: str | None
    carried_on: bool
    first_bad_update: int | None
    has_refused_updates: bool
    sound_until: float
    latest: Counts

    @property
    def is_about_training(self) -> bool:
        """Whether a finding is, and not only about validation or predictions."""
        return self.first_bad_update is not None

    @property
    def has_ended_badly(self) -> bool:
        return self.ending not in (None, RESTARTED)


class _Attempt:
    """The records of one attempt. `until` is the time of its last update or finding."""

    def __init__(self, entries: list[Entry]) -> None:
        last: dict[type, Any] = {type(entry.content): entry.content for entry in entries}
        self.start: Start | None = last.get(Start)
        self.counts: Counts = last.get(Counts, Counts())
        self.end: End | None = last.get(End)
        self.told = [(time, each) for _, time, each in entries if isinstance(each, Told)]
        self.began = entries[0].time
        self.until = max(e.time for e in entries if e is entries[0] or type(e.content) is not End)


def read(log: Log) -> Watched:
    by_name = collections.defaultdict(list)
    for entry in [*old_logs.entries(log), *log.records]:
        by_name[entry.attempt or entry.time].append(entry)
    attempts = sorted(map(_Attempt, by_name.values()), key=lambda each: each.began)
    kept, was_restarted = _that_count(attempts)
    trained = [each for each in kept if each.start or each.end or each.counts.updates]
    last = trained[-1] if trained else _Attempt([Entry("", 0, End())])
    stops = [each.until for each in trained[:-1] if each.end and each.end.how == records.STOPPED]
    is_stopped = log.stop is not None and not log.goes_on_after(log.stop)
    stops += [log.stop.time] if log.stop and not is_stopped else []
    told = [pair for each in kept for pair in each.told]
    current = [(time, each) for time, each in told if time > max(stops, default=0)]
    of_training = [(t, x.finding) for t, x in current if x.finding.where == findings.TRAINING]
    faults = [finding for _, finding in of_training if not _is_warning(finding)]
    outcomes = {finding.outcome for finding in faults}
    refusal = last.end.text if last.end and last.end.how == records.STOPPED else None

    latest = functools.reduce(_carry_on, (each.counts for each in trained), Counts())
    ending = None
    if refusal or is_stopped:
        ending = BY_BAD_UPDATE if refusal else BY_STOP_AFTER
    elif of_training and latest.blown_up_at is not None:
        ending = BLOWN_UP
    elif of_training and latest.is_set_back:
        ending = SET_BACK
    elif outcomes and latest.in_a_row >= max(min(LASTING_RECORDS, latest.updates), 1):
        ending = SKIPPING
    elif findings.PARTLY_UNDONE in outcomes:
        ending = SPOILED
    elif (stops or was_restarted) and not faults:
        ending = RESTARTED
    shown = [each for _, each in current or told]
    texts = _texts(each for each in shown if not _is_warning(each.finding))
    counted = [each.counts for each in trained if not each.start or each.start.is_first_worker]
    counted = counted or [each.counts for each in trained]
    spoiling = [t for t, x in of_training if x in faults and x.outcome in _SPOILING]
    return Watched(
        is_on=bool(by_name) or any(tag.startswith(names.WATCH) for tag in log.by_tag),
        finding="\n\n".join([*texts, *filter(None, [refusal])]) or None,
        warnings=_texts(each for each in shown if _is_warning(each.finding)),
        skipped_updates=sum(counts.skipped for counts in counted),
        updates=sum(counts.updates for counts in counted),
        ending=ending,
        unfinished=None if is_stopped else _how_it_broke_off(last),
        carried_on=ending is None and outcomes == {findings.UNDONE},
        first_bad_update=min((finding.update for finding in faults), default=None),
        has_refused_updates=bool(refusal or outcomes - {findings.APPLIED}),
        sound_until=min([latest.blown_up_at or math.inf, *spoiling]),
        latest=latest,
    )


def _carry_on(earlier: Counts, later: Counts) -> Counts:
    """A new optimizer takes any weights for normal, so only a far lower loss shows a recovery."""
    if later.loss is not None and earlier.loss is not None and later.loss < earlier.loss / 10:
        return later
    return later._replace(
        blown_up_at=earlier.blown_up_at or later.blown_up_at,
        is_set_back=earlier.is_set_back or later.is_set_back,
    )


def _is_warning(finding: findings.Finding) -> bool:
    """A spike that was skipped has cost an update, as any fault does."""
    return finding.kind != findings.NOT_FINITE and finding.outcome == findings.APPLIED


def _that_count(attempts: list[_Attempt]) -> tuple[list[_Attempt], bool]:
    """Drops what later attempts have done over again. Also tells whether that held a fault.

    A run from the first update does all over again. One from a checkpoint does over only what
    went wrong from there on, and its skips count with the earlier ones.
    """
    kept: list[_Attempt] = []
    dropped: list[tuple[float, Told]] = []
    for attempt in attempts:
        start = attempt.start or Start(continues=True)
        is_rerun = start.update == 1 and start.epoch in (None, 1)
        for each in [] if start.continues else list(kept):
            if each.until > attempt.began:  # they ran side by side
                continue
            later = (pair for pair in each.told if pair[1].finding.update >= start.update)
            spoiling = [pair for pair in later if pair[1].finding.outcome in _SPOILING]
            dropped += each.told if is_rerun else spoiling
            each.told = [pair for pair in each.told if pair not in spoiling]
            if is_rerun:
                kept.remove(each)
        kept.append(attempt)
    return kept, any(not _is_warning(told.finding) for _, told in dropped)


def _texts(told: Iterable[Told]) -> list[str]:
    """One for each cause. A worker that only suffered from another's fault points at that one."""
    ordered = sorted(told, key=lambda each: each.finding.update)
    by_cause: dict[object, str] = {}
    for finding, _ in [each for each in ordered if not each.is_elsewhere] or ordered:
        by_cause.setdefault(findings.cause_of(finding), finding.text)
    return list(by_cause.values())[:_MOST_SHOWN]


def _how_it_broke_off(last: _Attempt) -> str | None:
    if last.start is None or (last.end and last.end.how != records.FAILED):
        return None
    how = f"ended by {last.end.text}" if last.end else "killed or still running"
    epoch = last.counts.epoch or last.start.epoch
    if epoch is None:
        return f"{how} at update {last.counts.update or last.start.update}"
    return f"{how} in epoch {epoch}" + (f" of {last.start.epochs}" if last.start.epochs else "")

"""From what a run's files say to its findings."""

from __future__ import annotations

import dataclasses
import re
from typing import Callable, NamedTuple

from .._core import kept, roles
from .._core import tags as tag_names
from . import advice, checkpoints, growth, names, watched
from .events import Run
from .lead_up import LeadUp
from .progress import Progress
from .reading import Log
from .results import COURSES, Onset, RunReport, TagReport
from .track import LASTING_RECORDS, BadRecord, BadRecords

_OPEN = ("lasting", "undecided")


class _Case(NamedTuple):
    """A tag's findings, with the records behind them."""

    report: TagReport
    tally: BadRecords
    onset: BadRecord


def analyse(run: Run, progress: Progress, training: RunReport | None = None) -> RunReport | None:
    """None for a directory that holds only hyperparameters.

    If the run is an evaluation, `training` is what was found for the run that it evaluates.
    """
    log = Log(run, progress)
    if log.has_hparams and not (log.tracks or log.texts or run.problems):
        return None
    clock = names.clock_for(run.directory, log.by_tag)
    cases = _in_order(_with_isolation(log, clock, _cases(log, clock)))
    tags = [case.report for case in cases]
    problems = list(run.problems.values())
    hidden = any(problem.hides_records for problem in problems)
    watch = watched.read(log)
    # A running mean of the loss stays NaN after a skipped batch, so only the weights' tags count.
    survived = watch.carried_on and not any(map(_shows_a_dead_model, tags))
    ends = [(clock(track.tag), track.steps[-1]) for track in log.tracks]
    final = (growth.before(t, len(t.steps), clock(t.tag)) for t in log.tracks)
    steep = (found for found in final if found and growth.is_explosive(found))
    # Where watch saw the last gradients and weights to be finite, the model is alive.
    is_alive = survived or bool(watch.latest.is_finite and not watch.has_ended_badly)
    is_open = not is_alive and any(tag.course in _OPEN and not tag.isolated for tag in tags)
    report = RunReport(
        name=run.name,
        verdict=_verdict(tags, watch, hidden, survived),
        events=log.events,
        last_step=max((step for _, step in ends), default=None),
        restarted=any(track.restarted for track in log.tracks),
        first_nonfinite_step=None,
        onset_step=None,
        last_clean_step=None,
        first_tags=[],
        tags=tags,
        growth=[],
        problems=problems,
        advice=None,
        diverged=not is_alive and any(tag.course == "lasting" and not tag.isolated for tag in tags),
        onset=None,
        finding=watch.finding,
        watched=watch.is_on,
        skipped_updates=watch.skipped_updates,
        updates=watch.updates,
        first_bad_update=watch.first_bad_update,
        ending=watch.ending,
        unfinished=watch.unfinished,
        warnings=watch.warnings,
        last_loss=_last_loss(log, watch),
        checkpoint=None,
        last_epoch=max((step for unit, step in ends if unit == names.EPOCH), default=None),
        guarded=log.guarded,
        final_growth=[] if is_open else growth.fastest(list(steep)),
    )
    if survived:
        return dataclasses.replace(report, advice=advice.after_skips(report))
    limit = checkpoints.Limit(sound_until=watch.sound_until)
    if not cases:
        return _with_watchs_advice(report, watch, lambda: _Found.before(limit, run, log))

    def lead_up(case: _Case) -> LeadUp:
        until = case.tally.abandoned_at
        return LeadUp(clock, case.report.tag, case.onset, until).find(log, run, progress)

    # An undefined metric may come first and decide the verdict, yet must not bury a divergence.
    first = cases[0]
    lead = next((c for c in cases if c.report.course in _OPEN and not c.report.isolated), first)
    before_first = lead_up(first)
    before = before_first if lead is first else lead_up(lead)
    first_clean = before_first.last_clean()
    clean = before.last_clean({tag.tag for tag in tags if tag.isolated} - {lead.report.tag})
    histograms, scalars = before.growth()
    onset = Onset(
        lead.report.tag,
        lead.onset.step,
        lead.report.clock,
        clean[0] if clean else None,
        *before.finite_beside(),
        lead.tally.attempts,
    )
    found = _Found()
    # Where bad updates were not applied, a bad record does not show that the weights were bad.
    is_dated = is_open and not (watch.has_ended_badly and watch.has_refused_updates)
    if is_dated and clean:
        number = names.number(clean[0], onset.clock)
        limit = checkpoints.Limit(number, clean[1], lead.onset.time, watch.sound_until)
        advised = training.checkpoint if training else None  # which has dated the trouble better
        found = _Found(advised) if advised else _Found.before(limit, run, log)
    report = dataclasses.replace(
        report,
        first_nonfinite_step=min(t.first_step for t in tags if t.clock == first.report.clock),
        onset_step=first.onset.step,
        last_clean_step=first_clean[0] if first_clean else None,
        first_tags=[tag.tag for tag in tags if _start(tag) == _start(first.report)],
        growth=growth.fastest(histograms or scalars),
        onset=onset,
        checkpoint=found.sound,
    )
    if watch.ending and not is_dated:
        return _with_watchs_advice(report, watch, lambda: _Found.before(limit, run, log))
    evidence = advice.Evidence(histograms + scalars, before.leap_of_the_rate(), found.blown_up)
    text = advice.next_step(report, onset, lead.report, evidence, watch, training)
    return dataclasses.replace(report, advice=text)


class _Found(NamedTuple):
    """The checkpoint to resume from, or else one that would be but for its weights."""

    sound: str | None = None
    blown_up: str | None = None

    @staticmethod
    def before(limit: checkpoints.Limit, run: Run, log: Log) -> _Found:
        sound = checkpoints.find(run.directory, log, limit)
        if sound:
            return _Found(sound)
        return _Found(None, checkpoints.find(run.directory, log, limit, kept.BLOWN_UP))


def _verdict(
    tags: list[TagReport], watch: watched.Watched, has_hidden_records: bool, survived: bool
) -> str:
    if survived:
        return "unfinished" if watch.unfinished else "survived"
    if tags and (tags[0].course in _OPEN or not watch.ending):
        return tags[0].course
    if watch.ending == watched.RESTARTED:
        return "abandoned"
    if watch.finding or watch.ending:
        return "flagged"
    return "incomplete" if has_hidden_records else "clean"


def _with_watchs_advice(
    report: RunReport, watch: watched.Watched, search: Callable[[], _Found]
) -> RunReport:
    """For a run whose tags do not date its trouble."""
    if not (watch.finding or watch.ending):
        return report
    needs_checkpoint = watch.is_about_training or watch.has_ended_badly
    found = search() if needs_checkpoint else _Found()
    report = dataclasses.replace(report, checkpoint=found.sound)
    return dataclasses.replace(report, advice=advice.after_finding(report, watch, found.blown_up))


def _last_loss(log: Log, watch: watched.Watched) -> float | None:
    """That of Keras' epochs, or of the loss with the plainest name, or else the one watch saw."""
    losses = [t for t in log.tracks if roles.of(t.tag) == roles.LOSS and not t.is_histogram]
    track = min(losses, key=lambda each: (each.tag != "epoch_loss", len(each.tag)), default=None)
    if track is None:
        return watch.latest.loss
    return None if track.steps[-1] in track.bad else track.last_value


def _shows_a_dead_model(tag: TagReport) -> bool:
    return tag.course in _OPEN and roles.of(tag.tag) == roles.WEIGHT


def _start(tag: TagReport) -> tuple[str, str, int]:
    return tag.course, tag.clock, tag.onset_step


def _cases(log: Log, clock: names.Clock) -> list[_Case]:
    """Where writers logged a tag side by side, the gravest of them counts."""
    cases = []
    for tag, tracks in log.by_tag.items():
        # Another replica leaves no clean records, so its end is that of replica 0.
        first_replica = log.by_tag.get(re.sub(r"/replica_\d+$", "", tag), tracks)
        found = []
        for track in tracks:
            if track.tally:
                end = (track if first_replica is tracks else first_replica[0]).steps[-1]
                course = track.tally.course(logged_until=end)
                onset = track.tally.first if course == "passing" else track.tally.onset
                found.append((course, onset, track.tally))
        if not found:
            continue
        course, onset, tally = min(found, key=lambda f: (COURSES.index(f[0]), f[1].step))
        tallies = [records for _, _, records in found]
        report = TagReport(
            tag=tag,
            course=course,
            first_step=min(records.first.step for records in tallies),
            onset_step=onset.step,
            last_step=max(records.last.step for records in tallies),
            nonfinite_records=sum(records.records for records in tallies),
            records=sum(track.records for track in tracks),
            kinds=[kind for kind in tag_names.KINDS if any(kind in t.kinds for t in tallies)],
            max_fraction=max((records.fraction or 0 for records in tallies)) or None,
            clock=clock(tag),
            isolated=False,
            onset_fraction=onset.fraction,
        )
        cases.append(_Case(report, tally, onset))
    return cases


def _with_isolation(log: Log, clock: names.Clock, cases: list[_Case]) -> list[_Case]:
    """Marks the tags that went bad to stay while every loss on their clock was still finite."""
    failed = {case.report.tag: case.onset.step for case in cases if case.report.course in _OPEN}
    finite_until: dict[str, list[int]] = {}
    for tag, tracks in log.by_tag.items():
        if roles.of(tag) == roles.LOSS:
            end = failed[tag] - 1 if tag in failed else max(track.steps[-1] for track in tracks)
            finite_until.setdefault(clock(tag), []).append(end)

    def is_isolated(tag: TagReport, tally: BadRecords) -> bool:
        if tag.course not in _OPEN or tag.clock not in finite_until:
            return False
        if roles.of(tag.tag) in (roles.LOSS, roles.GRADIENT, roles.WEIGHT):
            return False
        # A tensor may be a weight by any name, and then the loss follows it a step later.
        if tally.streak < LASTING_RECORDS and log.by_tag[tag.tag][0].is_histogram:
            return False
        return min(finite_until[tag.clock]) >= tally.confirmed

    return [
        case._replace(report=dataclasses.replace(case.report, isolated=is_isolated(*case[:2])))
        for case in cases
    ]


def _in_order(cases: list[_Case]) -> list[_Case]:
    """The tags, sorted by course, by the clock that showed each first, by step and by record."""
    shown: dict[tuple[str, str], tuple[float, int]] = {}
    for tag, _, onset in sorted(cases, key=lambda case: (case.onset.time, case.onset.position)):
        shown.setdefault((tag.course, tag.clock), (onset.time, onset.position))

    def key(case: _Case) -> tuple[int, bool, tuple[float, int], int, float, int]:
        tag, _, onset = case
        repeats_an_epoch = tag.clock == names.ITERATION
        clock = shown[tag.course, tag.clock]
        rank = COURSES.index(tag.course)
        return rank, repeats_an_epoch, clock, onset.step, onset.time, onset.position

    return sorted(cases, key=key)

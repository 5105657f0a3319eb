"""What to do next. Causes are given in order of likelihood: absent evidence rules none out."""

from __future__ import annotations

from typing import NamedTuple

from .._core import roles
from . import growth, names, watched
from .results import Growth, Onset, RunReport, TagReport
from .watched import Watched

_RATE = "too high a learning rate"
_BATCH = "a bad batch"
_OP = "an op such as log(0) or 0/0"
_BACKWARD_OP = "an op with no finite gradient, such as sqrt or norm at 0"
_WATCH = "`safesummary run --watch` finds the cause."
_NONE = "Found no checkpoint near the logs to resume from."
_OUTSIDE_TRAINING = "Start from the finding above, which is not about a training update."


class Evidence(NamedTuple):
    """What is known of the time just before the onset.

    Attributes:
        leap: that of the learning rate, if it made one.
        blown_up: the checkpoint from then, if there is only an unsound one.
    """

    grown: list[Growth]
    leap: Growth | None
    blown_up: str | None


def next_step(
    run: RunReport,
    onset: Onset,
    lead: TagReport,
    evidence: Evidence,
    watch: Watched,
    training: RunReport | None,
) -> str:
    """For a run with non-finite values. If it is an evaluation, `training` is what it evaluates."""
    if watch.finding and not watch.is_about_training:
        return _OUTSIDE_TRAINING
    if lead.course == "abandoned":
        return "The run was restarted from before these values, and has been finite since."
    if lead.course == "passing":
        return (
            "Training recovered each time. Under loss scaling, gradients overflow now and then by "
            "design; for any other tag, look at the batches of those steps."
        )
    if lead.isolated:
        usual = "A division by 0 gives Inf."
        if "nan" in lead.kinds:
            usual = "A ratio is 0/0 where there is nothing to count."
        elif lead.kinds == ["neginf"] and (lead.max_fraction or 0) < 1:
            usual = "A mask may hold -Inf by design."
        return f"The loss stayed finite, so look at how {lead.tag} is computed. {usual}"
    watcher = next((each for each in (run, training) if each and each.watched), None)
    leap = _leap(evidence.leap) if evidence.leap else ""
    if watch.latest.is_finite and not watch.has_ended_badly:
        return f"The model has not diverged. {_watched_cause(run, run, lead)}"
    if watcher:
        causes = [_watched_cause(run, watcher, lead), leap]
    else:
        causes = [leap or _cause(run, onset, evidence.grown)]
    resume = _resume(run, evidence.blown_up) or (_NONE if run.finding else _none_found(onset))
    return " ".join(filter(None, [*causes, resume, "" if watcher else _WATCH]))


def after_finding(run: RunReport, watch: Watched, blown_up: str | None) -> str:
    """For a run of which only a finding or a stop tells that it went wrong."""
    if run.ending == watched.RESTARTED:
        return "The run was started again. Unless you have mended the cause, its trouble can recur."
    if not (watch.is_about_training or watch.has_ended_badly):
        return _OUTSIDE_TRAINING
    cause = f"Start from the {_findings(run)} above." if run.finding else _WATCH
    if run.warnings and not run.finding:
        cause = "Start from the warning above."
    if run.ending == watched.BY_STOP_AFTER and run.tags:
        cause += f" It was {run.tags[0].tag} that stayed non-finite."
    resume = _resume(run, blown_up) or _NONE
    return f"{cause} {resume}"


def after_skips(run: RunReport) -> str:
    own = " What the program itself logged of those batches is not finite." if run.tags else ""
    lost = f"It lost {run.skipped_updates} of {run.updates} updates"
    if run.skipped_updates >= run.updates:  # several batches can be left out of one update
        lost = f"It lost {run.skipped_updates} batches"
    return f"{lost}. To lose no more, start from the {_findings(run)} above.{own}"


def _findings(run: RunReport) -> str:
    paragraphs = (run.finding or "").count("\n\n") + 1
    return "findings" if paragraphs - (run.ending == watched.BY_BAD_UPDATE) > 1 else "finding"


def _leap(leap: Growth) -> str:
    before, after = leap.magnitudes
    when = names.moment(leap.steps[-1], leap.clock)
    return (
        f"The learning rate leapt from {before:.3g} to {after:.3g} at {when}, just before that: "
        "look at its schedule."
    )


def _watched_cause(run: RunReport, watcher: RunReport, lead: TagReport) -> str:
    if watcher.finding:
        where = "above" if watcher is run else f"in {watcher.name}"
        return f"Start from the {_findings(watcher)} {where}."
    return (
        f"Every update that --watch checked was finite, so look at how {lead.tag} is computed, "
        "and at its data."
    )


def is_backward(run: RunReport, onset: Onset) -> bool:
    """Whether gradients were bad at a step whose loss was finite."""
    bad = [t for t in run.tags if (t.clock, t.onset_step) == (onset.clock, onset.step)]
    kinds = {roles.of(tag.tag) for tag in bad}
    has_loss = any(roles.of(tag) == roles.LOSS for tag in onset.finite_tags)
    return has_loss and roles.GRADIENT in kinds and roles.LOSS not in kinds


def _cause(run: RunReport, onset: Onset, grown: list[Growth]) -> str:
    if any(map(growth.is_explosive, grown)):
        return "Values blew up first: try a lower learning rate or clipped gradients."
    if onset.attempts > 1:
        evidence = "Resuming repeats the failure, so change something first."
        causes = [_RATE, "a checkpoint that is already spoiled", _BATCH, _OP]
    elif is_backward(run, onset):
        evidence = "The loss was finite and gradients were not, so it began in the backward pass."
        causes = [_BACKWARD_OP, "float16 overflow", _RATE]
    elif onset.last_clean_step is None:
        evidence = "The log shows nothing finite before that."
        causes = ["bad inputs or initial weights", _OP]
        # Only at the very first step has there been no update to blame.
        untrained = onset.step == 0 and onset.clock != names.EPOCH
        causes.insert(len(causes) if untrained else 0, _RATE)
    elif onset.step - onset.last_clean_step == 1 and onset.clock == names.STEP and not grown:
        evidence = "No logged value grew in the steps just before."
        causes = [_BATCH, _OP, _RATE]
    else:
        evidence = "The log does not show the cause."
        causes = [_RATE, _BATCH, _OP]
    return f"{evidence} Likely causes, in order: {'; '.join(causes)}."


def _resume(run: RunReport, blown_up: str | None) -> str:
    if run.checkpoint:
        return f"Resume from {run.checkpoint}."
    if blown_up:
        return f"The checkpoint {blown_up} holds weights that have blown up."
    return ""


def _none_found(onset: Onset) -> str:
    if onset.last_clean_step is None:
        return ""
    clean = names.moment(onset.last_clean_step, names.unit(onset))
    return f"Found no checkpoint near the logs, from {clean} or before, to resume from."

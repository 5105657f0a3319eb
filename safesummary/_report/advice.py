"""What to do next. Causes are given in order of likelihood: absent evidence rules none out."""

from __future__ import annotations

from .._core import roles
from . import growth, names
from .results import Growth, Onset, RunReport, TagReport

_RATE = "too high a learning rate"
_BATCH = "a bad batch"
_OP = "an op such as log(0) or 0/0"
_BACKWARD_OP = "an op with no finite gradient, such as sqrt or norm at 0"
_WATCH = "`safesummary run --watch` finds the cause."


def next_step(
    run: RunReport,
    onset: Onset,
    lead: TagReport,
    grown: list[Growth],
    blown_up: str | None,
    training: RunReport | None,
) -> str:
    """`blown_up` is the checkpoint from before the onset, if there is only an unsound one."""
    if lead.course == "abandoned":
        return "The run was restarted from before these values, and has been finite since."
    if lead.course == "passing":
        return (
            "Training recovered each time. Under loss scaling, gradients overflow now and then by "
            "design; for any other tag, look at the batches of those steps."
        )
    if lead.isolated:
        return (
            f"The loss stayed finite, so look at how {lead.tag} is computed. A ratio is 0/0 where "
            "there is nothing to count, and a mask may hold -Inf by design."
        )
    watched = next(
        (candidate for candidate in (run, training) if candidate and candidate.watched), None
    )
    cause = _cause(run, onset, grown) if watched is None else _watched_cause(run, watched, lead)
    watch = _WATCH if watched is None else ""
    return " ".join(filter(None, [cause, _resume(run, onset, blown_up), watch]))


def after_skips(run: RunReport, updates: int) -> str:
    metrics = " The program's own metrics still include the skipped batches." if run.tags else ""
    lost = f"It lost {run.skipped_updates} of {updates} updates"
    return f"{lost}, and the finding explains the first.{metrics}"


def _watched_cause(run: RunReport, watched: RunReport, lead: TagReport) -> str:
    if watched.finding:
        return "Start from the finding " + ("above." if watched is run else f"in {watched.name}.")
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


def _resume(run: RunReport, onset: Onset, blown_up: str | None) -> str:
    if run.checkpoint:
        return f"Resume from {run.checkpoint}."
    if blown_up:
        return f"The checkpoint from before that, {blown_up}, holds weights that have blown up."
    if onset.last_clean_step is None:
        return ""
    clean = names.moment(onset.last_clean_step, names.unit(onset))
    return f"Found no checkpoint near the logs that dates from {clean} or before."

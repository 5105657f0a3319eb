"""What the report finds. The fields of these types are the keys of its JSON."""

from __future__ import annotations

from dataclasses import dataclass, field

COURSES = ("lasting", "undecided", "passing", "abandoned")
"""What became of a tag's non-finite values, from the gravest down."""


@dataclass(frozen=True)
class TagReport:
    """A tag that had non-finite records."""

    tag: str
    course: str
    """`lasting`, `undecided`, `passing` or `abandoned`."""
    first_step: int
    onset_step: int
    """Where the values that decide its course began."""
    last_step: int
    nonfinite_records: int
    records: int
    kinds: list[str]
    """Of `nan`, `posinf` and `neginf`."""
    max_fraction: float | None
    """The greatest share of non-finite values in one record. Stock's logs do not give it."""
    clock: str
    """What its steps count: `step`, or for Keras `epoch` (from 0) or `iteration`."""
    isolated: bool
    """Whether the loss stayed finite beside it, as it does beside an undefined metric."""
    onset_fraction: float | None = None
    """The share of non-finite values at `onset_step`."""


@dataclass(frozen=True)
class Onset:
    """The first bad record of the trouble that the report leads with."""

    tag: str
    step: int
    clock: str
    last_clean_step: int | None
    finite_tags: list[str]
    """The tags that were finite at that step, in the order in which they were logged."""
    follows: str | None
    """The finite tag that was logged just before it at that step."""
    attempts: int
    """How many attempts in a row went non-finite at this step. More than 1 is a crash loop."""


@dataclass(frozen=True)
class Growth:
    """A tag's largest absolute value over a few records in a row."""

    tag: str
    factor: float
    steps: list[int]
    magnitudes: list[float]
    clock: str


@dataclass(frozen=True)
class Problem:
    """A file or directory that was not read in full."""

    file: str
    problem: str
    hides_records: bool
    """False for a torn end, as a killed or running job leaves."""


@dataclass(frozen=True)
class RunReport:
    """The findings for one directory of event files."""

    name: str
    verdict: str
    """The gravest course of its tags. With no such tag: `flagged`, `incomplete` or `clean`.

    It is `survived` if the bad updates were skipped, and training went on to its end, and
    `unfinished` if it did not reach that.
    """
    events: int
    last_step: int | None
    restarted: bool
    first_nonfinite_step: int | None
    onset_step: int | None
    """Where the verdict's values began."""
    last_clean_step: int | None
    first_tags: list[str]
    """The tags that share `onset_step`, in the order in which they were logged."""
    tags: list[TagReport]
    """The gravest and earliest first."""
    growth: list[Growth]
    """What grew fastest just before the onset."""
    problems: list[Problem]
    advice: str | None
    diverged: bool
    """Whether values stayed non-finite, other than in isolated tags."""
    onset: Onset | None
    finding: str | None
    """What `--watch` found."""
    checkpoint: str | None
    """The path of a checkpoint from before the onset that is still on disk."""
    last_epoch: int | None
    """The last epoch that Keras logged, from 0."""
    guarded: bool
    """Whether the log shows that safesummary wrote it."""
    final_growth: list[Growth]
    """Steep growth at the end of a log that has no lasting non-finite values."""
    watched: bool = False
    """Whether the log shows that `--watch` was on."""
    skipped_updates: int = 0
    """How many updates were not applied, whether by `--bad-update` or by loss scaling."""
    updates: int = 0
    """Out of how many."""
    first_bad_update: int | None = None
    """That of the first finding. It comes before any bad record if only the loss was Inf."""
    ending: str | None = None
    """What the log shows of a stop, or of a bad end under `--watch`."""
    unfinished: str | None = None
    """How and where a watched run broke off, if it did."""
    warnings: list[str] = field(default_factory=list)
    """What `--watch` warned of while all was still finite."""
    last_loss: float | None = None
    """None if the log has no loss, or the last was not finite."""

"""From a run's samples to its findings, in memory that depends on the number of tags alone."""

from __future__ import annotations

import collections
import re
import sys
from typing import Any

from .._core import tags as _tags
from .events import Progress, Run, Sample

LASTING_RECORDS = 3
"""A tag is lasting if at least this many records at the end of its log are not finite."""

WINDOW = 12
NOTABLE_GROWTH = 2
EXPLOSIVE_GROWTH = 100

COURSES = ("lasting", "undecided", "passing", "abandoned")
"""From the gravest down. A run's verdict is the gravest course among its tags."""


class _Track:
    """One tag's non-finite records."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.restarted = False
        self.records = 0
        self._forget()

    def _forget(self) -> None:
        self.first = self.onset = self.last = 0
        self.bad_records = self.streak = self.longest_recovered = 0
        self.kinds: set[str] = set()
        self.fraction: float | None = None
        self.abandoned = self._bad_now = False

    def add(self, sample: Sample) -> None:
        if sample.step != self.step:
            self.close_record()
            if self.step is not None and sample.step < self.step:
                self.restarted = True
                self.abandoned |= bool(self.bad_records) and sample.step <= self.onset
            self.step = sample.step
            self.records += 1
        if not (sample.kinds or sample.fraction):
            return
        if self.abandoned:
            self._forget()
        if not self._bad_now:
            self._bad_now, self.last = True, sample.step
            self.first = self.first if self.bad_records else sample.step
            self.onset = self.onset if self.streak else sample.step
            self.bad_records += 1
            self.streak += 1
        self.kinds.update(sample.kinds)
        if sample.fraction:
            self.fraction = max(self.fraction or 0, sample.fraction)

    def close_record(self) -> None:
        if not self._bad_now:
            self.longest_recovered, self.streak = max(self.longest_recovered, self.streak), 0
        self._bad_now = False

    def course(self, logged_until: int | None) -> str:
        if self.abandoned:
            return "abandoned"
        # A tag that has come back from streaks this long before is taken to do so again.
        if self.streak <= self.longest_recovered or self.last < (logged_until or 0):
            return "passing"
        return "lasting" if self.streak >= LASTING_RECORDS else "undecided"


def analyse(run: Run, progress: Progress) -> dict[str, Any]:
    """The run's entry in the JSON report."""
    tracks: dict[str, _Track] = collections.defaultdict(_Track)
    for sample in run.samples(progress):
        tracks[sample.tag].add(sample)
    tags = _findings(tracks)
    verdict = tags[0]["course"] if tags else "clean"
    onset = tags[0]["onset_step"] if tags else None
    last_clean = None
    growth: list[dict[str, Any]] = []
    if onset is not None:
        progress.total += run.size
        last_clean, growth = _lead_up(run, progress, onset)
    result = {
        "name": run.name,
        "verdict": verdict,
        "events": run.events,
        "last_step": max((track.step or 0 for track in tracks.values()), default=None),
        "restarted": any(track.restarted for track in tracks.values()),
        "first_nonfinite_step": min((tag["first_step"] for tag in tags), default=None),
        "onset_step": onset,
        "last_clean_step": last_clean,
        "first_tags": [
            t["tag"] for t in tags if (t["course"], t["onset_step"]) == (verdict, onset)
        ],
        "tags": tags,
        "growth": growth,
        "problems": [{"file": path, "problem": text} for path, text in run.problems.items()],
    }
    return {**result, "advice": _advice(result)}


def _findings(tracks: dict[str, _Track]) -> list[dict[str, Any]]:
    tags: list[dict[str, Any]] = []
    for tag, track in tracks.items():
        track.close_record()
        if track.bad_records:
            # Another replica leaves no clean records, so its end is that of replica 0.
            course = track.course(tracks.get(re.sub(r"/replica_\d+$", "", tag), track).step)
            tags.append(
                {
                    "tag": tag,
                    "course": course,
                    "first_step": track.first,
                    "onset_step": track.first if course == "passing" else track.onset,
                    "last_step": track.last,
                    "nonfinite_records": track.bad_records,
                    "records": track.records,
                    "kinds": [kind for kind in _tags.KINDS if kind in track.kinds],
                    "max_fraction": track.fraction,
                }
            )
    return sorted(tags, key=lambda t: (COURSES.index(t["course"]), t["onset_step"], t["tag"]))


def _lead_up(run: Run, progress: Progress, onset: int) -> tuple[int | None, list[dict[str, Any]]]:
    """Reads the run again, now that the onset is known, for what came just before it."""
    histories: dict[tuple[bool, str], collections.deque[tuple[int, float]]]
    histories = collections.defaultdict(lambda: collections.deque(maxlen=WINDOW))
    recent: set[int] = set()
    spoiled: set[int] = set()
    for sample in run.samples(progress):
        if sample.step >= onset:
            continue
        recent.add(sample.step)
        if sample.kinds or sample.fraction:
            spoiled.add(sample.step)
        if len(recent) > 2000:
            recent = set(sorted(recent)[-1000:])
            spoiled &= recent
        if sample.magnitude:
            history = histories[sample.is_histogram, sample.tag]
            while history and history[-1][0] >= sample.step:  # a restart
                history.pop()
            history.append((sample.step, sample.magnitude))

    has_histograms = any(is_histogram for is_histogram, _ in histories)
    growth: list[dict[str, Any]] = [
        {
            "tag": tag,
            "factor": min(history[-1][1] / history[0][1], sys.float_info.max),
            "steps": [step for step, _ in history],
            "magnitudes": [magnitude for _, magnitude in history],
        }
        for (is_histogram, tag), history in histories.items()
        if is_histogram == has_histograms and history[-1][1] >= NOTABLE_GROWTH * history[0][1]
    ]
    growth.sort(key=lambda entry: -entry["factor"])
    return max(recent - spoiled, default=None), growth[:3]


def _advice(run: dict[str, Any]) -> str | None:
    verdict, clean, growth = run["verdict"], run["last_clean_step"], run["growth"]
    if verdict == "clean":
        return None
    if verdict == "abandoned":
        return "The run was restarted from before these values, and has been finite since."
    if verdict == "passing":
        return (
            "Training recovered each time. Under loss scaling, gradients overflow now and then by "
            "design; for any other tag, look at the batches of those steps."
        )
    if clean is None:
        return (
            "No earlier step was finite. Check the inputs and the initial or restored weights, "
            "unless the tag holds such values by design, as a mask does."
        )
    resume = f"Resume from a checkpoint at or before step {clean}"
    if growth and growth[0]["factor"] >= EXPLOSIVE_GROWTH:
        return f"Values blew up first. {resume}, with a lower learning rate or clipped gradients."
    narrow = ", logging every step" if run["onset_step"] - clean > 1 else ""
    return (
        "No logged range blew up first, which points to one bad batch or to an op such as log(0) "
        f"or 0/0. {resume} with tf.debugging.enable_check_numerics(){narrow}."
    )

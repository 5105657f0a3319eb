"""`safesummary report`: where the non-finite values in a log directory began.

Importing this does not import TensorFlow.
"""

from __future__ import annotations

import dataclasses
import json
import os
import sys

from .._core import paths
from . import names, notebook, text
from .progress import Progress
from .results import Growth, Onset, Problem, RunReport, TagReport

__all__ = ["Growth", "Onset", "Problem", "Report", "RunReport", "TagReport", "report", "run"]

JSON_VERSION = 1


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The findings for a log directory. It prints as the command does, or as a table in Jupyter."""

    runs: list[RunReport]
    """In the order of their names."""

    @property
    def clean(self) -> bool:
        """Whether every run's verdict is `clean`."""
        return all(run.verdict == "clean" for run in self.runs)

    def to_text(self, everything: bool = False) -> str:
        """What the command prints; with `everything`, what it prints with `--all`."""
        return text.of_runs(self.runs, everything)

    def to_json(self) -> str:
        """What the command prints with `--json`."""
        content = {"version": JSON_VERSION, **dataclasses.asdict(self)}
        return json.dumps(content, indent=2, allow_nan=False)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return notebook.render(self.runs)


def report(logdir: str | os.PathLike[str]) -> Report:
    """Says where the non-finite values in a log began, as `safesummary report` does.

    Args:
        logdir: a directory tree or one event file, written by safesummary or by stock.

    Raises:
        OSError: the path cannot be read, or holds no event files.
        ValueError: its event files hold no run.
    """
    from . import analysis, events

    path = os.fsdecode(logdir)
    found = events.find_runs(path)
    with Progress(sum(run.size for run in found)) as progress:
        results: dict[str, RunReport | None] = {}
        watched: dict[str, RunReport] = {}
        for each in sorted(found, key=lambda each: names.is_evaluation(each.directory)):
            home = paths.home(paths.absolute(each.directory))
            training = watched.get(home) if names.is_evaluation(each.directory) else None
            result = analysis.analyse(each, progress, training)
            results[each.name] = result
            if result and result.watched:
                watched.setdefault(home, result)
    runs = list(filter(None, (results[run.name] for run in found)))
    if not runs:
        raise ValueError(f"{path} holds hyperparameters, but no run")
    if not any(run.events for run in runs):
        raise ValueError(f"no events could be read from {path}")
    return Report(runs)


def run(logdir: str, as_json: bool = False, everything: bool = False) -> int:
    """Prints the report, and returns the command's exit code."""
    found = report(logdir)
    shown = found.to_json() if as_json else found.to_text(everything)
    print(text.encodable(shown, sys.stdout.encoding or "ascii"))
    if any(run.tags or run.finding or run.ending for run in found.runs):
        return 1
    return 0 if found.clean else 2

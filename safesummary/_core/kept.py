"""Where kept checkpoints go, and what their keeper tells the report about them."""

from __future__ import annotations

import contextlib
import json
import os
from typing import NamedTuple

DIRECTORY = "last_finite"
"""Beside the program's own checkpoints."""

NOTE = "last_finite.txt"
"""In a log directory: the directories that hold its run's kept checkpoints, one a line."""

VERDICTS = "verdicts.jsonl"
"""In `DIRECTORY`: one `Verdict` a line, of which the last for a path holds. 0.2.0 wrote none."""

SOUND = "sound"
BLOWN_UP = "blown up"
NOT_FINITE = "not finite"


class Verdict(NamedTuple):
    """What a checkpoint's variables were when it was saved."""

    path: str
    """Relative to the directory of the file that holds the verdict."""
    variables: str
    """`SOUND`, `BLOWN_UP` or `NOT_FINITE`."""
    modified: float
    """The checkpoint's time. A later one of the same name is another checkpoint."""

    def line(self) -> str:
        return json.dumps(self._asdict()) + "\n"

    def is_about(self, modified: float) -> bool:
        return modified <= self.modified + 1e-3


def is_kept(checkpoint: str) -> bool:
    return os.path.dirname(checkpoint).endswith(DIRECTORY)


def verdict_place(checkpoint: str) -> tuple[str, str]:
    """The file that would hold a verdict on `checkpoint`, and the verdict's `path`."""
    directory, name = os.path.split(checkpoint)
    if is_kept(checkpoint):
        return os.path.join(directory, VERDICTS), name
    return os.path.join(directory, DIRECTORY, VERDICTS), f"../{name}"


def parse_verdicts(text: str) -> dict[str, Verdict]:
    """The verdicts by path. A line that a full disk has torn is passed over."""
    verdicts = {}
    for line in text.splitlines():
        with contextlib.suppress(ValueError, TypeError, KeyError):
            fields = json.loads(line)
            path = fields["path"]
            verdicts[path] = Verdict(path, fields["variables"], float(fields["modified"]))
    return verdicts

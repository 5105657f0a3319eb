"""`safesummary report`: where the non-finite values in a log directory began."""

from __future__ import annotations

import json
import sys

from . import analysis, events, text

JSON_VERSION = 1


def run(logdir: str, as_json: bool = False) -> int:
    """Prints the report. Returns 0 if every run is clean, and otherwise 1."""
    found = events.find_runs(logdir)
    with events.Progress(sum(run.size for run in found)) as progress:
        runs = [analysis.analyse(run, progress) for run in found]
    if not any(run["events"] for run in runs):
        raise ValueError(f"no events could be read from {logdir}")
    if as_json:
        print(json.dumps({"version": JSON_VERSION, "runs": runs}, indent=2, allow_nan=False))
    else:
        encoding = sys.stdout.encoding or "ascii"
        screen = "\n\n".join(text.describe(run, encoding) for run in runs)
        print(screen.encode(encoding, "backslashreplace").decode(encoding))
    return int(any(run["tags"] for run in runs))

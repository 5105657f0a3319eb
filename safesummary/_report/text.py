"""One run's findings, as a screen of plain text."""

from __future__ import annotations

import math
import os
import textwrap
from typing import Any, Iterator

from .._core import tags as _tags

_SHOWN = 10
_WIDTH = 100
_TAG_WIDTH = 48
_LABELS = dict(zip(_tags.KINDS, _tags.KIND_LABELS))
_HEADLINES = {
    "lasting": "diverged: not finite from step {onset_step} to the end",
    "undecided": "not finite at step {onset_step}; the log ends too soon to tell if that lasts",
    "passing": "passing non-finite values, first at step {onset_step}",
    "abandoned": "not finite at step {onset_step}, in an attempt that was later restarted",
}


def describe(run: dict[str, Any], encoding: str) -> str:
    # Tags and paths come from the files, so no line may carry a control character.
    return "\n".join(map(_tags.printable, _lines(run, "utf" in encoding.lower())))


def _lines(run: dict[str, Any], unicode: bool) -> Iterator[str]:
    if run["tags"]:
        yield f"Run {run['name']}: {_HEADLINES[run['verdict']].format(**run)}"
        yield from _findings(run, unicode)
    elif run["last_step"] is None:
        yield f"Run {run['name']}: no summaries"
    else:
        yield f"Run {run['name']}: clean up to step {run['last_step']}"
    if run["restarted"]:
        yield "  Note: steps repeat, as after a restart. The later records count."
    for problem in run["problems"][:3]:
        yield f"  Note: {os.path.basename(problem['file'])} {problem['problem']}."
    if len(run["problems"]) > 3:
        yield f"  Note: {len(run['problems']) - 3} more files could not be read to their end."


def _findings(run: dict[str, Any], unicode: bool) -> Iterator[str]:
    clean, tags, first = run["last_clean_step"], run["tags"], run["first_tags"]
    yield f"  Last clean step before that: {'none' if clean is None else clean}"
    if run["first_nonfinite_step"] < run["onset_step"]:
        yield f"  Non-finite values first came, and passed, at step {run['first_nonfinite_step']}"
    if len(first) == 1:
        yield f"  First: {first[0]}"
    else:
        yield f"  First: {len(first)} tags share that step, so the log cannot say which came first"

    rows = [("step", "tag", "kind", "worst", "records", "")]
    for tag in tags[:_SHOWN]:
        kinds = " ".join(_LABELS[kind] for kind in tag["kinds"])
        worst = "" if tag["max_fraction"] is None else f"{100 * tag['max_fraction']:.3g}%"
        records = f"{tag['nonfinite_records']} of {tag['records']}"
        rows.append(
            (str(tag["onset_step"]), _short(tag["tag"]), kinds, worst, records, tag["course"])
        )
    yield ""
    yield from _table(rows)
    if len(tags) > _SHOWN:
        yield f"    and {len(tags) - _SHOWN} more (see --json)"

    if run["growth"] and run["verdict"] != "passing":
        yield ""
        yield "  Fastest growth just before (largest absolute value):"
        yield from _table([_growth_row(entry, unicode) for entry in run["growth"]])
    yield ""
    yield from textwrap.wrap(
        f"Next: {run['advice']}", _WIDTH, initial_indent="  ", subsequent_indent="  "
    )


def _growth_row(entry: dict[str, Any], unicode: bool) -> tuple[str, ...]:
    magnitudes, steps = entry["magnitudes"], entry["steps"]
    levels = "▁▂▃▄▅▆▇█" if unicode else "_.:-=+*#"
    logs = [math.log(magnitude) for magnitude in magnitudes]
    low, span = min(logs), max(logs) - min(logs)
    line = "".join(levels[round((log - low) / span * (len(levels) - 1))] for log in logs)
    change = f"{magnitudes[0]:.3g} to {magnitudes[-1]:.3g}"
    return _short(entry["tag"]), line, change, f"over steps {steps[0]} to {steps[-1]}"


def _short(tag: str) -> str:
    tag, half = _tags.printable(tag), _TAG_WIDTH // 2
    return tag if len(tag) <= _TAG_WIDTH else f"{tag[: half - 3]}...{tag[-half:]}"


def _table(rows: list[Any]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield ("    " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths))).rstrip()

"""The findings as HTML, for Jupyter."""

from __future__ import annotations

import html
from typing import Iterable, Sequence

from .._core import tags
from . import text
from .results import RunReport

_TAGS = 50

# These classes keep MathJax from reading a `$` in a tag as the start of a formula.
_PAGE = '<div class="tex2jax_ignore mathjax_ignore">{}</div>'


def render(runs: Sequence[RunReport]) -> str:
    trials = text.trials(runs)
    rows = map(text.trial_row, trials)
    parts = [f"<p>{text.totals(trials)}</p>", _table(("run", "last loss", "result"), rows)]
    notable = (run for trial in trials for run in trial.runs if text.is_notable(run))
    parts += [_detail(run, is_open=not index) for index, run in enumerate(notable)]
    note = text.stock_note(runs)
    return _PAGE.format("".join(parts) + (f"<p>{note}</p>" if note else ""))


def _detail(run: RunReport, is_open: bool) -> str:
    parts = [f"<summary>{_escape(run.name)}</summary>", _lines(text.before_table(run))]
    if run.tags:
        parts.append(_table(text.TAG_COLUMNS, map(text.tag_row, run.tags[:_TAGS])))
    if len(run.tags) > _TAGS:
        parts.append(f"<p>and {len(run.tags) - _TAGS} more</p>")
    parts.append(_lines(text.after_table(run, everything=False)))
    opening = "<details open>" if is_open else "<details>"
    return f"{opening}{''.join(parts)}</details>"


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(cells: Sequence[str], kind: str) -> str:
        inner = (f'<{kind} style="text-align: left">{_escape(cell)}</{kind}>' for cell in cells)
        return f"<tr>{''.join(inner)}</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f"<table><thead>{row(columns, 'th')}</thead><tbody>{body}</tbody></table>"


def _lines(lines: Iterable[str]) -> str:
    content = "\n".join(map(_escape, lines))
    return f"<pre>{content}</pre>" if content else ""


def _escape(content: str) -> str:
    return html.escape(tags.printable(content))

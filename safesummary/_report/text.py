"""The findings as plain text."""

from __future__ import annotations

import collections
import math
import os
import textwrap
from typing import Iterator, NamedTuple, Sequence

from .._core import paths, roles, tags
from . import names, watched
from .results import Growth, Onset, RunReport, TagReport

TAG_COLUMNS = ("first", "tag", "kind", "share", "records", "course")

_SCREEN_LINES = 60
_WIDTH = 100
_TAG_WIDTH = 48
_RUNS = 40
_DETAILS = 3
_TAGS = 10
_PROBLEMS = 3
_NAMED = 3
_LEVELS = "▁▂▃▄▅▆▇█"
_ASCII_LEVELS = str.maketrans(_LEVELS, "_.:-=+*#")
_LABELS = dict(zip(tags.KINDS, tags.KIND_LABELS))
_STATES = (
    *("diverged", "undecided", "flagged", "unfinished", "survived", "incomplete"),
    *("isolated", "passing", "abandoned", "clean"),
)
_SKIPPED = ("survived", "unfinished")
_ENDINGS = {
    watched.BY_BAD_UPDATE: watched.BY_BAD_UPDATE,
    watched.BY_STOP_AFTER: watched.BY_STOP_AFTER,
    watched.BLOWN_UP: "blown up: the weights had blown up by its end",
    watched.SET_BACK: "flagged by watch: the loss had not come back by its end",
    watched.SKIPPING: "flagged by watch: it was still skipping at its end",
    watched.SPOILED: "flagged by watch: a skip did not undo all that its step wrote",
    watched.RESTARTED: "restarted after its trouble, and has been sound since",
}
_STOCK = (
    "Note: nothing shows that safesummary wrote {}. Stock TensorFlow can crash on NaN before it "
    "writes the fatal record, so a log that just ends proves nothing."
)


class Trial(NamedTuple):
    """The runs that are the phases of one training, such as Keras' `train` and `validation`."""

    name: str
    runs: list[RunReport]


def of_runs(runs: Sequence[RunReport], everything: bool = False) -> str:
    """About a screen, unless `everything` is asked for."""
    grouped = trials(runs)
    notable = [run for trial in grouped for run in trial.runs if is_notable(run)]
    lines = list(_overview(grouped, None if everything else _RUNS)) if len(grouped) > 1 else []
    for count, run in enumerate(notable or grouped[0].runs[: len(grouped) == 1]):
        more = ["", *detail(run, everything)][not lines :]
        is_full = count >= _DETAILS or (count and len(lines) + len(more) > _SCREEN_LINES)
        if is_full and not everything:
            lines += ["", f"--all gives the detail of {len(notable) - count} more."]
            break
        lines += more
    note = stock_note(runs)
    if note:
        lines += _wrap(note) if len(runs) == 1 else ["", *textwrap.wrap(note, _WIDTH)]
    # Tags and paths come from the files, so no line may carry a control character.
    return "\n".join(map(tags.printable, lines))


def encodable(text: str, encoding: str) -> str:
    text = text if "utf" in encoding.lower() else text.translate(_ASCII_LEVELS)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def trials(runs: Sequence[RunReport]) -> list[Trial]:
    """The worst first, both among the trials and within each."""

    def gravity(run: RunReport) -> tuple[object, ...]:
        signs = not run.final_growth, not (run.unfinished or run.warnings)
        name = names.is_evaluation(run.name), names.natural(run.name)
        return _STATES.index(_state(run)), signs, name

    by_home = collections.defaultdict(list)
    for run in sorted(runs, key=gravity):
        by_home[paths.home(run.name)].append(run)
    return [Trial(home or own[0].name, own) for home, own in by_home.items()]


def is_notable(run: RunReport) -> bool:
    return run.verdict != "clean" or bool(run.problems or run.final_growth or run.warnings)


def totals(found: Sequence[Trial]) -> str:
    counts = collections.Counter(_state(trial.runs[0]) for trial in found)
    states = ", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state])
    noun = "trial" if any(len(trial.runs) > 1 for trial in found) else "run"
    return f"{_count(len(found), noun)}: {states}"


def trial_row(trial: Trial) -> tuple[str, str, str]:
    """Its name, the last loss of its training, and the headline of its worst run."""
    worst = trial.runs[0]
    loss = min(trial.runs, key=lambda run: names.is_evaluation(run.name)).last_loss
    is_apart = len(trial.runs) > 1 and names.is_evaluation(worst.name)
    phase = f"{os.path.basename(worst.name)}: " if is_apart else ""
    return trial.name, "" if loss is None else f"loss {loss:.4g}", phase + headline(worst)


def stock_note(runs: Sequence[RunReport]) -> str | None:
    count = sum(r.verdict == "clean" and not r.guarded and r.last_step is not None for r in runs)
    which = "this log" if len(runs) == 1 else f"{count} of the clean logs"
    return _STOCK.format(which) if count else None


def headline(run: RunReport) -> str:
    warnings = f", with {_count(len(run.warnings), 'warning')}" if run.warnings else ""
    result = _result(run) + warnings
    return f"unfinished: {run.unfinished}; {result}" if run.unfinished else result


def _result(run: RunReport) -> str:
    state = _state(run)
    if state == "unfinished":
        return f"{_count(run.skipped_updates, 'update')} skipped"
    if state == "survived":
        return f"survived: {_count(run.skipped_updates, 'update')} skipped, and training went on"
    if run.ending == watched.BY_STOP_AFTER and run.onset:
        when = names.moment(run.onset.step, names.unit(run.onset))
        return f"{run.ending}: {run.onset.tag} was not finite from {when}"
    if run.ending in _ENDINGS and (run.ending == watched.BY_BAD_UPDATE or not run.diverged):
        return _ENDINGS[run.ending]
    return _course(run, state)


def _course(run: RunReport, state: str) -> str:
    onset = run.onset
    if _is_outside_training(run) and state == "flagged":
        since = f" from {names.moment(onset.step, names.unit(onset))}" if onset else ""
        return f"flagged by watch: not finite{since}, outside training"
    if state == "flagged" and onset and run.verdict in ("lasting", "undecided"):
        when = names.moment(onset.step, names.unit(onset))
        return f"flagged: {onset.tag} is not finite from {when}, but the model stayed finite"
    if state == "flagged":
        return "flagged by --watch"
    if onset and state != "incomplete":
        when = names.moment(onset.step, names.unit(onset))
        if onset.attempts > 1 and state in ("diverged", "undecided"):
            return f"crash loop: not finite at {when} in each of {onset.attempts} attempts"
        is_update = names.unit(onset) == "update"
        if state == "diverged" and is_update and (run.first_bad_update or math.inf) < onset.step:
            first = run.first_bad_update
            return f"diverged: first not finite at update {first}, and from {when} to the end"
        only = _some([tag.tag for tag in run.tags if tag.isolated], 1)
        return {
            "diverged": f"diverged: not finite from {when} to the end",
            "undecided": f"not finite at {when}; the log ends too soon to tell if that lasts",
            "isolated": f"the loss is finite, but not {only}, from {when} to the end",
            "passing": f"passing non-finite values, first at {when}",
            "abandoned": f"not finite at {when}, in an attempt that was later restarted",
        }[state]
    if run.last_step is None:
        return "no summaries" if state == "clean" else "incomplete: no summaries could be read"
    end = f"step {run.last_step}"
    end = end if run.last_epoch is None else names.moment(run.last_epoch, names.EPOCH)
    if state == "incomplete":
        return f"incomplete: read up to {end}, but part of the log is hidden"
    steep = ", but growing steeply" if run.final_growth else ""
    return f"{'clean' if run.guarded else 'finite'} up to {end}{steep}"


def tag_row(tag: TagReport) -> tuple[str, ...]:
    return (
        names.moment(tag.onset_step, names.unit(tag)),
        tag.tag,
        " ".join(_LABELS[kind] for kind in tag.kinds),
        "" if tag.onset_fraction is None else f"{100 * tag.onset_fraction:.3g}%",
        f"{tag.nonfinite_records} of {tag.records}",
        f"{tag.course}, isolated" if tag.isolated else tag.course,
    )


def detail(run: RunReport, everything: bool) -> Iterator[str]:
    yield f"Run {run.name}: {headline(run)}"
    yield from before_table(run)
    if run.tags:
        shown = run.tags if everything else run.tags[:_TAGS]
        yield ""
        yield from _table([TAG_COLUMNS, *map(tag_row, shown)])
        if len(shown) < len(run.tags):
            yield f"    and {len(run.tags) - len(shown)} more (see --all)"
    yield from after_table(run, everything)


def before_table(run: RunReport) -> Iterator[str]:
    if run.skipped_updates and run.verdict not in _SKIPPED:  # whose headline has the count
        out_of = f" of {run.updates}" if run.skipped_updates <= run.updates else ""
        yield f"  Updates that were skipped, and so not applied: {run.skipped_updates}{out_of}"
    told = "\n\n".join(filter(None, [*run.warnings, run.finding]))
    if told:
        yield from (f"  {line}".rstrip() for line in told.splitlines())
        if run.onset:
            yield ""
    if run.onset:
        yield from _onset(run, run.onset)


def after_table(run: RunReport, everything: bool) -> Iterator[str]:
    if run.growth and _state(run) in ("diverged", "undecided", "abandoned"):
        yield from _growth("Fastest growth just before", run.growth)
    if run.final_growth:
        yield from _growth("Steep growth at the end", run.final_growth)
    if run.advice:
        yield ""
        yield from _wrap(f"Next: {run.advice}")
    if run.restarted:
        yield "  Note: steps repeat, as after a restart. The later records count."
    shown = sorted(run.problems, key=lambda problem: not problem.hides_records)
    shown = shown if everything else shown[:_PROBLEMS]
    for problem in shown:
        yield f"  Note: {os.path.basename(problem.file)} {problem.problem}."
    if len(shown) < len(run.problems):
        yield f"  Note: {len(run.problems) - len(shown)} more files could not be read to their end."


def _is_outside_training(run: RunReport) -> bool:
    """Whether watch has laid the trouble to a step that makes no update."""
    is_training = any(tag.tag.startswith(names.WATCH) for tag in run.tags)
    is_training |= run.first_bad_update is not None or run.ending is not None
    return run.finding is not None and not is_training


def _state(run: RunReport) -> str:
    """The gravest thing that is true of a run."""
    if run.verdict in _SKIPPED or (run.verdict == "abandoned" and not run.tags):
        return run.verdict
    if _is_outside_training(run):
        return "flagged"
    states = {"isolated" if tag.isolated else tag.course for tag in run.tags}
    states.add("diverged" if run.diverged else "flagged" if "lasting" in states else "clean")
    if (run.finding or run.ending) and run.ending != watched.RESTARTED:
        states.add("flagged")
    states |= {"incomplete" for problem in run.problems if problem.hides_records}
    return next(state for state in _STATES if state in states)


def _overview(found: Sequence[Trial], most: int | None) -> Iterator[str]:
    yield totals(found)
    rows = list(map(trial_row, found[:most]))
    widths = [max(len(_short(row[column])) for row in rows) for column in (0, 1)]
    for name, loss, result in rows:
        cells = _short(name).ljust(widths[0]), loss.ljust(widths[1]), result
        yield "  " + "  ".join(filter(None, cells))
    if most and len(found) > most:
        yield f"  and {len(found) - most} more (see --all)"


def _onset(run: RunReport, onset: Onset) -> Iterator[str]:
    alike = [tag for tag in run.tags if names.unit(tag) == names.unit(onset)]
    peers = sum(tag.onset_step == onset.step for tag in alike) - 1
    # Keras logs a validation metric by iteration just before it logs it by epoch.
    is_repeated = onset.clock == names.EPOCH and any(t.clock == names.ITERATION for t in run.tags)
    first = f"  First logged{' by epoch' if is_repeated else ''}: {onset.tag}"
    first += f", after the finite {onset.follows}" if onset.follows else ""
    yield first + (f"; {peers} more at that {names.unit(onset)}" if peers else "")
    if peers:
        yield "    (the first logged need not be the cause)"
    if onset.finite_tags:
        telling = sorted(onset.finite_tags, key=lambda tag: roles.of(tag) != roles.LOSS)
        yield f"  Still finite at that {names.unit(onset)}: {_some(telling, _NAMED)}"
    clean = onset.last_clean_step
    last = "none" if clean is None else names.number(clean, onset.clock)
    if run.skipped_updates or run.first_bad_update:  # a bad step can leave no mark in the log
        yield f"  Last {names.unit(onset)} with finite logs before that: {last}"
    else:
        yield f"  Last clean {names.unit(onset)} before that: {last}"
    passed = [t.first_step for t in alike if not t.isolated]
    if min(passed, default=onset.step) < onset.step:
        when = names.moment(min(passed), names.unit(onset))
        yield f"  Non-finite values first came, and passed, at {when}"


def _growth(title: str, found: list[Growth]) -> Iterator[str]:
    yield ""
    yield f"  {title} (largest absolute value):"
    yield from _table([_growth_row(growth) for growth in found])


def _growth_row(growth: Growth) -> tuple[str, ...]:
    logs = [math.log(magnitude) for magnitude in growth.magnitudes]
    low = min(logs)
    span = max(logs) - min(logs)
    line = "".join(_LEVELS[round((log - low) / span * (len(_LEVELS) - 1))] for log in logs)
    change = f"{growth.magnitudes[0]:.3g} to {growth.magnitudes[-1]:.3g}"
    first, last = (names.number(growth.steps[end], growth.clock) for end in (0, -1))
    return growth.tag, line, change, f"over {names.unit(growth)}s {first} to {last}"


def _some(items: list[str], most: int) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(_short, items[:most])) + rest


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _short(name: str) -> str:
    name = tags.printable(name)
    half = _TAG_WIDTH // 2
    return name if len(name) <= _TAG_WIDTH else f"{name[: half - 3]}...{name[-half:]}"


def _wrap(text: str) -> list[str]:
    # A path must stay whole, to be copied.
    whole = textwrap.TextWrapper(_WIDTH, "  ", "  ", break_long_words=False, break_on_hyphens=False)
    return whole.wrap(tags.printable(text))


def _table(rows: list[tuple[str, ...]]) -> Iterator[str]:
    rows = [tuple(map(_short, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield ("    " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths))).rstrip()

"""Decides what is written and said about a record. Every live summary ends here."""

from __future__ import annotations

import time

import numpy as np

from .._core import ledger, messages, options, tags
from .._measure import host
from .._tf import tf
from .record import Payload, Record, Series, event, metadata
from .sink import Overview, Sink

UNMASKED_AT = 3
"""A scalar that was finite shows this bad record of a streak. Tables show a series' last point,
where a run that died would otherwise keep its last good loss."""


def deliver(sink: Sink, record: Record, accompanied: bool = False) -> bool:
    """Returns whether the payload was written.

    A record is `accompanied` if a portable graph has made its companions and its warning.
    """
    series, step, _, tally, _ = record
    with ledger.lock:
        if tally is None:
            return _put(sink, record)
        run = ledger.run_named(sink.run)
        streak = ledger.observe(sink.run, series.tag, step, tally, series.options)
        if run.streaks or sink.overview:
            _advance_overview(sink, record)
        if accompanied:
            return True
        wanted = not series.replica and not (streak and series.masked and tally.bad == tally.size)
        sink.withheld.pop(series.tag, None)
        if not wanted and series.shows_last and series.tag in run.finite:
            wanted = streak == UNMASKED_AT
            if streak < UNMASKED_AT:
                sink.withheld[series.tag] = record
        written = wanted and _put(sink, record)
        if streak or (series.options.fraction == "always" and not series.replica):
            figures = (tally.bad / max(tally.size, 1), *tally[1:])
            for leaf, figure in zip(
                tags.LEAVES[: 4 if streak and not series.replica else 1], figures
            ):
                _put_scalar(sink, tags.companion(series.tag, leaf), figure, step, record.time)
    if streak == 1 and ledger.is_news(sink.run, series.tag, "nonfinite"):
        _warn(sink, record, tally)
    return written


def settle(sink: Sink, last: bool = False) -> None:
    """Writes and says what was waiting for more records: at a flush, or for the `last` time."""
    with ledger.lock:
        _put_overview(sink)
        while last and sink.withheld:
            _put(sink, sink.withheld.pop(next(iter(sink.withheld))))
        run = ledger.run_named(sink.run) if sink.overview else ledger.Run()
        unnamed = run.warned - messages.MOST_NAMED
        if unnamed <= 2 * run.counted:
            return
        run.counted = unnamed
    messages.say(f"{unnamed} more tags are not finite in {sink.run}. See {tags.OVERVIEW}")


def log_scalar(sink: Sink, tag: str, value: float, step: int) -> None:
    """Like `scalar()`, for a number that is already in Python."""
    with np.errstate(over="ignore"):
        number = np.float32(value)
    tally = host.scalar_tally(float(number))
    deliver(sink, Record(scalars(tag, options.current()), step, time.time(), tally, number))
    sink.flush_if_full()


def log_text(sink: Sink, tag: str, text: str, step: int | None) -> None:
    payload = tf.make_tensor_proto(text).SerializeToString()
    series = Series(tag, metadata("text"), options.current())
    deliver(sink, Record(series, step, time.time(), None, payload))


def scalars(tag: str, chosen: options.Options, description: str | None = None) -> Series:
    series = Series(tag, metadata("scalars", description), chosen)
    if chosen.keep_nonfinite_scalars:
        return series
    return series._replace(remedy="skipped the point", masked=True, shows_last=True)


def _put(sink: Sink, record: Record) -> bool:
    series, step, when, _, payload = record
    if payload is not None:
        sink.put(event(series.tag, series.metadata, payload, step, when))
    return True


def _put_scalar(sink: Sink, tag: str, value: float, step: int | None, when: float) -> None:
    payload: Payload = np.float32(value)
    sink.put(event(tag, metadata("scalars"), payload, step, when))


def _warn(sink: Sink, record: Record, tally: ledger.Tally) -> None:
    run, series = ledger.run_named(sink.run), record.series
    if len(run.streaks) == 1:  # the run had recovered, so this is a new outbreak
        run.warned = run.counted = 0
    run.warned += 1
    if run.warned <= messages.MOST_NAMED:
        where = messages.place(record.step, sink.run)
        messages.say(messages.nonfinite(series.tag, where, tally, series.remedy))


def _advance_overview(sink: Sink, record: Record) -> None:
    """The roll-up gets a point for each step, once that step's records are all in."""
    step, run = record.step or 0, ledger.run_named(sink.run)
    if sink.overview is None:
        sink.overview = Overview(step, record.time, 0)
        if ledger.is_news(sink.run, "onset"):
            tag, streak = next(iter(run.streaks.items()))
            onset = f"First logged as not finite{messages.place(streak.since)}:\n\n    "
            advice = "\n\n`safesummary report LOGDIR` says more."
            log_text(sink, tags.ONSET, onset + tags.printable(tag) + advice, step)
    # TensorBoard takes a lower step for a restart, so a slower clock joins the latest point.
    if step > sink.overview.step:
        _put_overview(sink)
    sink.overview = Overview(max(step, sink.overview.step), record.time, len(run.streaks))


def _put_overview(sink: Sink) -> None:
    point = sink.overview
    if point and not point.written:
        sink.overview = point._replace(written=True)
        _put_scalar(sink, tags.OVERVIEW, point.bad_tags, point.step, point.time)

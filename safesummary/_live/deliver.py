"""Decides what is written and said about a record. Every live summary ends here."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from .._core import ledger, messages, options, tags
from .._tf import tf
from .record import Record, Series, clean_fraction, event, finite_scalar_events, metadata
from .sink import Overview, Sink


def deliver(sink: Sink, record: Record, accompanied: bool = False) -> bool:
    """Returns whether the payload was written.

    A record is `accompanied` if a portable graph has made its companions and its warning.
    """
    series, step, time, tally, payload = record
    tag = series.tag
    events = []
    streak = 0
    wanted = not series.replica
    with ledger.lock:
        if tally is not None:
            streak = ledger.observe(sink.run, tag, step, tally, series.options)
            if streak or sink.overview:
                _advance_overview(sink, record)
                sink.withheld.pop(tag, None)
            if accompanied:
                return True
            if streak and series.masked and tally.bad == tally.size:
                wanted = wanted and _unmask(sink, record, streak)
            if streak:
                events = _companions(record, tally)
            elif wanted and series.options.fraction == "always":
                events = [clean_fraction(tag, step, time)]
        own = wanted and payload is not None and event(tag, series.metadata, payload, step, time)
        sink.put_all([(own or b"", *events)], series.can_wait and not streak)
    if streak == 1 and tally and ledger.is_first_time(sink.run, tag, "nonfinite"):
        _warn(sink, record, tally)
    return wanted


def deliver_finite_scalars(
    sink: Sink,
    scalars: Sequence[tuple[Series, int, np.float32]],
    time: float,
    can_wait: bool = False,
) -> bool:
    """`deliver` for each series, step and value, but several times faster.

    Unless all is well it does nothing and returns False, and each must then go the usual way.
    """
    with ledger.lock:
        run = ledger.run_named(sink.run)
        if run.streaks or sink.overview or sink.closed:
            return False
        try:
            events = finite_scalar_events(scalars, time)
        except ValueError:  # such as a tag that cannot be encoded
            return False
        run.finite.update([(series.tag, step) for series, step, _ in scalars])
        sink.put_all(events, can_wait)
    return True


def settle(sink: Sink, last: bool = False) -> None:
    """Writes and says what was waiting for more records: at a flush, or for the `last` time."""
    if sink.before_flush and not sink.closed:
        sink.before_flush(sink, last)
    with ledger.lock:
        _put_overview(sink)
        while last and sink.withheld:
            series, step, time, _, payload = sink.withheld.pop(next(iter(sink.withheld)))
            assert payload is not None
            sink.put(event(series.tag, series.metadata, payload, step, time))
        run = ledger.run_named(sink.run) if sink.overview else ledger.Run()
        unnamed = run.warned - messages.MOST_NAMED
        if unnamed <= 2 * run.counted:
            return
        run.counted = unnamed
    more = "1 more tag is" if unnamed == 1 else f"{unnamed} more tags are"
    messages.say(f"{more} not finite in {sink.run}. See {tags.OVERVIEW}")


def note_stop(sink: Sink, time: float) -> None:
    """Writes down that `stop_after` is ending the run, which the records alone do not show."""
    with ledger.lock:
        step = sink.overview.step if sink.overview else 0
        _put_text(sink, tags.STOPPED, "The option `stop_after` stopped the run.", step, time)


def scalar_series(tag: str, settings: options.Options, description: str | None = None) -> Series:
    series = Series(tag, metadata("scalars", description), settings)
    if settings.keep_nonfinite_scalars:
        return series
    return series._replace(remedy="skipped the point", masked=True, shows_last=True)


def histogram_series(tag: str, settings: options.Options, description: str | None = None) -> Series:
    remedy = "left them out of the histogram"
    return Series(tag, metadata("histograms", description), settings, remedy, masked=True)


def _unmask(sink: Sink, record: Record, streak: int) -> bool:
    """Whether to write a payload with nothing finite in it. One may be kept for the last flush."""
    series = record.series
    was_finite = sink.resumed or series.tag in ledger.run_named(sink.run).finite
    if not (series.shows_last and was_finite):
        return False
    if streak < ledger.UNMASKED_AT:
        sink.withheld[series.tag] = record
    return streak == ledger.UNMASKED_AT


def _companions(record: Record, tally: ledger.Tally) -> list[bytes]:
    series, step, time, _, _ = record
    figures = (tally.bad / tally.size, *(() if series.replica else tally[1:]))
    names = (tags.companion(series.tag, leaf) for leaf in tags.LEAVES)
    return [_scalar(name, figure, step, time) for name, figure in zip(names, figures)]


def _scalar(tag: str, value: float, step: int | None, time: float) -> bytes:
    return event(tag, metadata("scalars"), np.float32(value), step, time)


def _warn(sink: Sink, record: Record, tally: ledger.Tally) -> None:
    run = ledger.run_named(sink.run)
    series = record.series
    if len(run.streaks) == 1:  # the run had recovered, so this is a new outbreak
        run.warned = 0
        run.counted = 0
    run.warned += 1
    if run.warned <= messages.MOST_NAMED:
        where = messages.place(series.tag, record.step, sink.run)
        messages.say(messages.nonfinite(series.tag, where, tally, series.remedy))


def _advance_overview(sink: Sink, record: Record) -> None:
    """The roll-up gets a point for each step, once that step's records are all in."""
    head_start = record.series.counts_from
    step = (record.step or 0) - head_start
    run = ledger.run_named(sink.run)
    if sink.overview is None:
        sink.overview = Overview(step, record.time, 0)
        if ledger.is_first_time(sink.run, "onset"):
            tag, streak = next(iter(run.streaks.items()))
            onset = f"First logged as not finite{messages.place(tag, streak.since)}:\n\n    "
            advice = "\n\n`safesummary report LOGDIR` says more."
            _put_text(sink, tags.ONSET, onset + tags.printable(tag) + advice, step, record.time)
            finite = run.finite.get(tag)
            _put_rise(sink, tag, finite and finite - head_start, step, record.time)
    # TensorBoard takes a lower step for a restart, so a slower clock joins the latest point.
    if step > sink.overview.step:
        _put_overview(sink)
    sink.overview = Overview(max(step, sink.overview.step), record.time, len(run.streaks))


def _put_rise(sink: Sink, tag: str, last_finite: int | None, step: int, time: float) -> None:
    """Names the first bad tag in a chart, and lets the roll-up start from where that was finite."""
    name = tags.FIRST + tags.printable(tag)
    if last_finite is not None and last_finite < step:
        sink.put(b"", _scalar(name, 0, last_finite, time))
        sink.put(b"", _scalar(tags.OVERVIEW, 0, last_finite, time))
    sink.put(b"", _scalar(name, 1, step, time))


def _put_text(sink: Sink, tag: str, text: str, step: int, time: float) -> None:
    payload = tf.make_tensor_proto(text).SerializeToString()
    sink.put(b"", event(tag, metadata("text"), payload, step, time))


def _put_overview(sink: Sink) -> None:
    point = sink.overview
    if point and not point.written:
        sink.overview = point._replace(written=True)
        sink.put(b"", _scalar(tags.OVERVIEW, point.bad_tags, point.step, point.time))

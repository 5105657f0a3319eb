"""The option `watch_histograms`: a histogram of each gradient, every so many updates."""

from __future__ import annotations

import time
from typing import Callable, Sequence

import numpy as np

from .. import _live
from .._core import options
from .._live.batch import submit
from .._live.deliver import deliver
from .._live.record import Record, Series, metadata
from .._measure import coerce, host, reduce
from .._measure.parcel import Binning
from .._tf.types import Bool, Tensor

Histogram = np.ndarray


def send(
    reading: Tensor,
    gradients: Sequence[Tensor],
    due: Bool,
    receive: Callable[[_live.Sink | None, np.ndarray, list[Histogram]], None],
) -> None:
    """Has `receive` called with the reading and the gradients' histograms, when they are `due`."""
    parts = [reading, *(Binning(each, coerce.DEFAULT_BUCKETS) for each in gradients)]
    submit(parts, lambda sink, _, found: receive(sink, found[0], found[1:]), due, group=id(due))


def fetchable(gradients: Sequence[Tensor]) -> list[Tensor]:
    """What a Session must fetch for `fetched`."""
    return [reduce.binned(each, coerce.DEFAULT_BUCKETS) for each in gradients]


def fetched(arrays: Sequence[np.ndarray]) -> list[Histogram]:
    return list(arrays)


def log(sink: _live.Sink, tag: str, histogram: Histogram, scale: float, step: int) -> None:
    """Writes the histogram of a gradient that still holds a loss `scale`."""
    remedy = "left them out of the histogram"
    series = Series(tag, metadata("histograms"), options.current(), remedy, masked=True)
    table = host.table(histogram) / [scale, scale, 1]
    deliver(sink, Record(series, step, time.time(), host.tally(histogram), table))

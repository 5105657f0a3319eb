"""The option `watch_histograms`: a histogram of each gradient, every so many updates."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from .. import _live
from .._core import options
from .._live import eager, pending
from .._live.deliver import histogram_series
from .._measure import host, reduce
from .._measure.binned import Binned
from .._measure.coerce import DEFAULT_BUCKETS
from .._measure.packing import ToBin
from .._tf.types import Bool, Tensor

Histogram = host.Counted


def send(
    reading: Tensor,
    gradients: Sequence[Tensor],
    due: Bool,
    receive: Callable[[_live.Sink | None, np.ndarray, list[Histogram]], None],
) -> None:
    """Has `receive` called with the reading and the gradients' histograms, when they are `due`."""
    fields = [reading, *(ToBin(each, DEFAULT_BUCKETS) for each in gradients)]
    _live.send(fields, lambda sink, found: receive(sink, found[0], found[1:]), due)


def fetchable(gradients: Sequence[Tensor]) -> list[Tensor]:
    """What a Session must fetch for `fetched`."""
    return [reduce.binned(each, DEFAULT_BUCKETS) for each in gradients]


def fetched(arrays: Sequence[np.ndarray]) -> list[Histogram]:
    return host.counted(Binned.unpack(np.stack(arrays)))


def log(sink: _live.Sink, tag: str, histogram: Histogram, scale: float, step: int) -> None:
    """Writes the histogram of a gradient that still holds a loss `scale`."""
    unscaled = histogram._replace(table=histogram.table / [scale, scale, 1])
    payload = pending.Histogram(unscaled, DEFAULT_BUCKETS)
    eager.log(pending.Pending(histogram_series(tag, options.current()), payload, step), sink)

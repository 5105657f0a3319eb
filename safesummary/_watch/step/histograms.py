"""The option `watch_histograms`: a histogram of each gradient, every so many updates."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..._live import sending
from ..._live.sink import Sink
from ..._measure import host, reduce
from ..._measure.binned import Binned
from ..._measure.coerce import DEFAULT_BUCKETS
from ..._measure.packing import ToBin
from ..._tf.types import Bool, Tensor
from ..types import Description, Reading
from ..watcher import Watcher


def period(description: Description) -> int | None:
    """Every how many updates this replica logs them, if it does."""
    return description.options.watch_histograms if description.leads else None


def send(
    owner: Watcher, description: Description, record: Tensor, gradients: Sequence[Tensor], due: Bool
) -> None:
    """Has the histograms of an eager or a traced update reach its `owner`, if they are `due`."""

    def receive(sink: Sink | None, found: list[Any]) -> None:
        reading = Reading.parse(found[0], len(description.names))
        owner.receive_histograms(sink, description, reading, found[1:])

    fields = [record, *(ToBin(gradient, DEFAULT_BUCKETS) for gradient in gradients)]
    sending.send("watch", fields, receive, due)


def fetchable(gradients: Sequence[Tensor]) -> list[Tensor]:
    """What a Session must fetch for `fetched`."""
    return [reduce.binned(gradient, DEFAULT_BUCKETS) for gradient in gradients]


def fetched(arrays: Sequence[np.ndarray]) -> list[host.Counted]:
    return host.counted(Binned.unpack(np.stack(arrays)))

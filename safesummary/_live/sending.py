"""Sends numbers that are no summary the same way, and so in order with the summaries."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Sequence

from .._core import options
from .._core.guard import Fault
from .._measure import packing
from .._tf import tf
from .._tf.types import Bool
from . import destination, traced, writer_thread
from .pending import Message, Pending
from .record import Series
from .sink import Sink


def send(
    subject: str,
    fields: Sequence[packing.Field],
    receive: Callable[[Sink | None, list[Any]], None],
    condition: Bool = True,
) -> None:
    """Has `receive` called with the default sink and the values of `fields`, if `condition` holds.

    Eagerly it is called at once. For a traced function the writer thread calls it, after each run.
    A message about a fault names the `subject`.
    """
    fields = [x if isinstance(x, packing.ToBin) else tf.convert_to_tensor(x) for x in fields]
    if tf.executing_eagerly():
        if condition:
            values = list(map(packing.fetch, fields))
            writer_thread.catch_up()
            receive(destination.default_sink(), values)
    elif traced.works():
        series = Series(subject, b"", dataclasses.replace(options.current(), strict=False))
        traced.add(Pending(series, Message(receive, *fields), 0, condition, id(condition)))
    else:
        raise Fault(subject, "nothing can leave this tf.function", "left it unwatched", None)

"""Finds the records in a `Summary` that reaches us finished: from a Session, or built by hand."""

from __future__ import annotations

from google.protobuf.message import DecodeError

from .._core import ledger, tags
from .._core.guard import Fault
from .._core.ledger import Tally
from .._core.options import Options
from .._measure import host
from .._tf import tf, v1
from .._tf.types import Proto
from .deliver import deliver
from .record import Record, Series
from .sink import Sink


def parse(summary: object) -> Proto:
    """A `Summary` of our own, from one that may be serialized."""
    try:
        data = summary if isinstance(summary, bytes) else summary.SerializeToString()  # type: ignore[attr-defined]
        return v1.Summary.FromString(data)
    except (AttributeError, DecodeError):
        detail = f"got a {type(summary).__name__} that is no Summary"
        if tf.is_tensor(summary):
            detail = "got a tensor, not a Summary: run it in the Session first"
        raise Fault("add_summary", detail) from None


def notice(sink: Sink, summary: Proto, step: int | None, time: float, settings: Options) -> None:
    """Delivers what `summary` says about each tag. The summary itself is not written here."""
    counts: dict[str, list[int]] = {}
    for value in summary.value:
        companion = tags.parse(value.tag)
        if companion:
            kinds = counts.setdefault(companion.tag, [0, 0, 0])
            if companion.leaf in tags.KINDS:
                kinds[tags.KINDS.index(companion.leaf)] = int(value.simple_value)

    def enter(tag: str, tally: Tally | None) -> None:
        record = Record(Series(tag, b"", settings), step, time, tally, None)
        deliver(sink, record, accompanied=tag in counts)

    for tag, kinds in counts.items():
        enter(tag, Tally(0, *kinds))
        if any(kinds):
            ledger.count_unwritten(tag, kinds, -1)
    for value in summary.value:
        if not value.tag.startswith(tags.PREFIX) and tags.owner(value.tag) not in counts:
            if value.WhichOneof("value") in ("image", "audio"):
                ledger.observe(sink.run, tags.owner(value.tag), step, Tally(0))
            else:
                enter(value.tag, _tally(value))


def _tally(value: Proto) -> Tally | None:
    """The tally of a scalar's value, or of a histogram's two bounds, since its values are gone."""
    form = value.WhichOneof("value")
    plugin = value.metadata.plugin_data.plugin_name
    if form == "simple_value":
        numbers = [value.simple_value]
    elif form == "histo":
        numbers = [value.histo.min, value.histo.max] if value.histo.num else []
    elif form == "tensor" and plugin in ("scalars", "histograms"):
        array = tf.make_ndarray(value.tensor).astype(float).ravel()
        numbers = array[[0, -2]].tolist() if array.size >= 3 else array.tolist()
    else:
        return None
    return Tally(*map(sum, zip(Tally(0), *map(host.scalar_tally, numbers))))

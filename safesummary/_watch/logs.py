"""Where watch's scalars and findings are written, and under which tags."""

from __future__ import annotations

import itertools
import os
import re
import socket
import textwrap
import time
import uuid
import weakref
from typing import Iterator

from .. import _live
from .._core import ledger, messages
from .._core.findings import Finding
from .._tf import tf, v1

_TAG = "watch/finding"
_NOT_FOR_TRAINING = re.compile("val|test", re.IGNORECASE)
_WORKER_SCRATCH = re.compile(r"[/\\]workertemp_\d+(?=[/\\]|$)")
"""Keras' callback has all workers but the chief write here, and deletes it when training ends."""

_ranks: weakref.WeakKeyDictionary[ledger.Run, dict[int, Iterator[int]]]
_ranks = weakref.WeakKeyDictionary()


def likeliest_sink() -> _live.Sink | None:
    """For a step with no default writer: the newest one, if possible not one for evaluation."""
    sinks = _live.sinks()
    training = [s for s in sinks if not _NOT_FOR_TRAINING.search(os.path.basename(s.run))]
    return (training or sinks)[-1] if sinks else None


def next_rank(sink: _live.Sink | None) -> int:
    """Counts the optimizers of one writer. A rerun opens a new one, and so gets the same tags."""
    writers = _ranks.setdefault(ledger.run_named(sink.run if sink else ""), {})
    return next(writers.setdefault(sink.number if sink else 0, itertools.count(1)))


def prefix(rank: int) -> str:
    return "watch/" if rank == 1 else f"watch/optimizer_{rank}/"


def announce(sink: _live.Sink | None, finding: Finding) -> None:
    ledger.add_finding(finding)
    messages.logger.warning("safesummary: %s", finding.text)
    write_finding(sink, finding.text, finding.update)


def write_finding(sink: _live.Sink | None, text: str, update: int) -> None:
    if sink is None:
        return
    block = textwrap.indent(text, "    ")  # Markdown code, so that source text stays text
    if not _WORKER_SCRATCH.search(sink.run):
        _live.log_text(sink, _TAG, block, update)
        return
    # A writer of our own would be taken for the newest open one, so this file is made by hand.
    directory = _WORKER_SCRATCH.sub("", sink.run)
    metadata = v1.SummaryMetadata(plugin_data={"plugin_name": "text"})
    value = v1.Summary.Value(tag=_TAG, metadata=metadata, tensor=v1.make_tensor_proto(block))
    event = v1.Event(wall_time=time.time(), step=update, summary=v1.Summary(value=[value]))
    name = f"events.out.tfevents.{int(event.wall_time)}.{socket.gethostname()}"
    name += f".{uuid.uuid4().hex}.finding"
    tf.io.gfile.makedirs(directory)
    with tf.io.TFRecordWriter(os.path.join(directory, name)) as file:
        file.write(event.SerializeToString())

"""Finds event files, and streams what they say about each tag."""

from __future__ import annotations

import math
import os
import struct
import sys
import time
from typing import Any, Iterator, NamedTuple

from google.protobuf.message import DecodeError

from .._core import tags as _tags
from .._tf import records, tf, v1

_FRAMING_BYTES = 16
_FORMATS = {tf.float32.as_datatype_enum: "<f", tf.float64.as_datatype_enum: "<d"}


class Sample(NamedTuple):
    """One value from an event. A record of a tag is all its samples at one step."""

    tag: str
    step: int
    kinds: tuple[str, ...] = ()
    fraction: float | None = None
    magnitude: float | None = None
    """The greatest absolute value, where the summary shows it."""
    is_histogram: bool = False


class Progress:
    """Shows on standard error how far a read has come, once it has taken a while."""

    def __init__(self, total: int) -> None:
        self.total, self.done = total, 0
        self._interval = 0.2 if sys.stderr.isatty() else 10
        self._due, self._shown = time.monotonic() + 2, False

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._shown and sys.stderr.isatty():
            print("\r" + " " * 60, end="\r", file=sys.stderr)

    def advance(self, count: int) -> None:
        self.done += count
        if time.monotonic() >= self._due:
            self._due, self._shown = time.monotonic() + self._interval, True
            line = f"safesummary: read {self.done / 1e6:,.0f} of {self.total / 1e6:,.0f} MB"
            print(line, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


class Run:
    """The event files of one directory, as long as they were when they were found."""

    def __init__(self, name: str, paths: list[str]) -> None:
        self.name = name
        self.files = {path: tf.io.gfile.stat(path).length for path in sorted(paths)}
        self.size = sum(self.files.values())
        self.events = 0
        self.problems: dict[str, str] = {}

    def samples(self, progress: Progress) -> Iterator[Sample]:
        self.events = 0
        plugins: dict[str, str] = {}  # a v1 writer gives a tag's metadata only once
        for path, size in self.files.items():
            for event in self._events(path, size, progress):
                self.events += 1
                for value in event.summary.value:
                    sample = _sample(value, event.step, plugins)
                    if sample:
                        yield sample

    def _events(self, path: str, size: int, progress: Progress) -> Iterator[Any]:
        offset, problem = 0, "is torn, damaged or still being written"
        try:
            for record in records.read(path):
                yield v1.Event.FromString(record)
                offset += len(record) + _FRAMING_BYTES
                progress.advance(len(record) + _FRAMING_BYTES)
                if offset >= size:
                    break
        except (tf.errors.DataLossError, DecodeError):
            pass
        except tf.errors.OpError as error:
            problem = f"cannot be read ({error.message})"
        if offset < size:
            self.problems[path] = f"{problem}: used its first {offset:,} of {size:,} bytes"


def find_runs(logdir: str) -> list[Run]:
    gfile = tf.io.gfile
    try:
        if not gfile.exists(logdir):
            raise FileNotFoundError(f"{logdir} does not exist")
        if not gfile.isdir(logdir):
            return [Run(os.path.basename(logdir), [logdir])]
        runs = []
        for directory, _, names in gfile.walk(logdir):
            paths = [os.path.join(directory, name) for name in names if "tfevents" in name]
            paths = list(filter(gfile.exists, paths))  # not a dangling link
            if paths:
                name = os.path.relpath(directory, logdir)
                runs.append(
                    Run(os.path.basename(os.path.abspath(logdir)) if name == "." else name, paths)
                )
    except tf.errors.OpError as error:
        raise OSError(f"cannot read {logdir}: {error.message}") from None
    if not runs:
        raise FileNotFoundError(f"no event files (*tfevents*) under {logdir}")
    return sorted(runs, key=lambda run: run.name)


def _sample(value: Any, step: int, plugins: dict[str, str]) -> Sample | None:
    tag, form = value.tag, value.WhichOneof("value")
    if form == "histo":
        histo = value.histo
        return _ranged(tag, step, (histo.min, histo.max) if histo.num else (), True)
    if form == "simple_value":
        number = value.simple_value
    elif form == "tensor":
        if tag not in plugins:
            plugins[tag] = value.metadata.plugin_data.plugin_name
        bounds = _bounds(value.tensor, plugins[tag])
        if plugins[tag] != "scalars" or not bounds:
            return _ranged(tag, step, bounds, True)
        number = bounds[0]
    else:
        return Sample(_tags.owner(tag), step)

    companion = _tags.parse(tag) if tag.startswith(_tags.PREFIX) else None
    if companion is None or not math.isfinite(number):
        return _ranged(tag, step, (number,), False)
    if companion.leaf == _tags.FRACTION:
        return Sample(companion.tag, step, fraction=number)
    return Sample(companion.tag, step, (companion.leaf,) if number else ())


def _bounds(tensor: Any, plugin: str) -> tuple[float, ...]:
    """A scalar's value, or the outer edges of a histogram, which stock lets NaN and Inf into."""
    form = _FORMATS.get(tensor.dtype)
    if form is None or plugin not in ("scalars", "histograms"):
        return ()
    content, width = tensor.tensor_content, struct.calcsize(form)
    listed = () if content else (tensor.float_val or tensor.double_val)
    count = len(content) // width or len(listed)
    indices = (0,)[:count] if plugin == "scalars" else (0, count - 2) if count >= 3 else ()
    return tuple(
        listed[i] if listed else struct.unpack_from(form, content, i * width)[0] for i in indices
    )


def _ranged(tag: str, step: int, bounds: tuple[float, ...], is_histogram: bool) -> Sample:
    if all(map(math.isfinite, bounds)):
        return Sample(tag, step, (), None, max(map(abs, bounds), default=None), is_histogram)
    nan, posinf, neginf = _tags.KINDS
    bad = (bound for bound in bounds if not math.isfinite(bound))
    return Sample(tag, step, tuple(posinf if b > 0 else neginf if b < 0 else nan for b in bad))

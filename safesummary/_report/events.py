"""Finds the runs under a path, and streams the events of their files."""

from __future__ import annotations

import os
from typing import Callable, Iterator

from .._tf import records, tf, v1
from . import disk
from .results import Problem

_FRAMING_BYTES = 16
_PROGRESS_BYTES = 1 << 20


class Run:
    """The event files of one directory, as long as they were when they were found."""

    def __init__(self, name: str, directory: str, files: list[disk.Entry]) -> None:
        self.name = name
        self.directory = directory
        self.size = sum(file.size for file in files)
        self.problems: dict[str, Problem] = {}
        # A name orders files only to the second, and then by host and process.
        self.files = sorted(files, key=self._first_summary_time) if len(files) > 1 else files

    def events(self, file: disk.Entry, advance: Callable[[int], None]) -> Iterator[v1.Event]:
        """As many as can be read. What is left becomes one of `problems`."""
        from google.protobuf.message import DecodeError  # installed by TensorFlow

        parse = v1.Event.FromString
        size = file.size
        offset = 0
        told = 0
        undecodable = 0
        problem = "is torn, damaged or still being written"
        hides = False
        try:
            for record in records.read(os.fsencode(file.path)):
                offset += len(record) + _FRAMING_BYTES
                try:
                    yield parse(record)
                except (DecodeError, UnicodeDecodeError):
                    undecodable += 1
                if offset >= size:
                    break
                if offset - told > _PROGRESS_BYTES:
                    advance(offset - told)
                    told = offset
        except tf.errors.DataLossError as error:
            if "truncated" not in error.message:
                problem = "is corrupt"
                hides = True
        except tf.errors.OpError as error:
            problem = f"cannot be read ({error.message})"
            hides = True
        except UnicodeDecodeError:  # TensorFlow's own error quoted a name that is not UTF-8
            problem = "cannot be read"
            hides = True
        advance(size - told)
        if undecodable:
            problem = f"has {undecodable:,} records that are not valid events"
            hides = True
        if offset < size:
            problem += f": used its first {offset:,} of {size:,} bytes"
        if offset < size or undecodable:
            self.problems[file.path] = Problem(file.path, problem, hides)

    def _first_summary_time(self, file: disk.Entry) -> float:
        """The time of the first summary. That of the first event is rounded to the second."""
        events = self.events(file, lambda _: None)
        return next((event.wall_time for event in events if event.summary.value), 0.0)


def find_runs(logdir: str) -> list[Run]:
    top = disk.stat(logdir)
    if top is None:
        raise FileNotFoundError(f"{logdir} does not exist")
    if not top.is_directory:
        return [Run(top.name, os.path.dirname(logdir) or ".", [top])]
    runs = list(_walk(logdir, "", []))
    if not runs:
        raise FileNotFoundError(f"no event files (*tfevents*) under {logdir}")
    return sorted(runs, key=lambda run: run.name)


def _walk(directory: str, name: str, above: list[str]) -> Iterator[Run]:
    real = os.path.join(disk.resolved(directory), "")
    if any(ancestor.startswith(real) for ancestor in above):  # a link that leads back up
        return
    try:
        entries = disk.entries(directory)
    except OSError as error:
        if not name:
            raise OSError(f"cannot read {directory}: {error.strerror or error}") from None
        run = Run(name, directory, [])
        problem = f"cannot be read ({error.strerror or error})"
        run.problems[directory] = Problem(directory, problem, hides_records=True)
        yield run
        return
    files = [entry for entry in entries if entry.is_event_file]
    if files:
        yield Run(name or os.path.basename(os.path.abspath(directory)), directory, files)
    for entry in entries:
        if entry.is_directory:
            yield from _walk(entry.path, os.path.join(name, entry.name), [*above, real])

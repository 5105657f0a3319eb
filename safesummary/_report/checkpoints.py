"""Finds a checkpoint on disk that is from before a run went wrong."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from typing import Iterator, NamedTuple

from .._core import kept, paths
from . import disk
from .reading import Log

_KERAS_FILES = (".keras", ".h5", ".hdf5")
_MOST_DIRECTORIES = 100
"""A directory with more than this many in it, such as /tmp, is not one project's."""


class _Checkpoint(NamedTuple):
    path: str
    time: float
    number: int | None
    """From its name. It may count steps, epochs or saves."""
    by_saver: bool
    """Whether a v1 Saver wrote it, which is meant to be given the step."""

    @property
    def is_kept(self) -> bool:
        return kept.is_kept(self.path)


class Limit(NamedTuple):
    """How early a checkpoint must be.

    Attributes:
        number: the highest that its name may have.
        clean_time, bad_time: those of the last good record and of the first bad one.
        sound_until: the time after which watch has seen that the variables were not sound.
    """

    number: float = math.inf
    clean_time: float = math.inf
    bad_time: float = math.inf
    sound_until: float = math.inf


def find(directory: str, log: Log, limit: Limit, variables: str = kept.SOUND) -> str | None:
    """The newest early one in the nearest place that has any, or else the oldest undated one.

    It must have this verdict on its `variables`. One that the keeper has not judged is sound.
    """
    last, clean_time, bad_time, sound_until = limit
    read_verdicts = functools.lru_cache(maxsize=None)(_verdicts)

    def verdict_on(found: _Checkpoint) -> str:
        file, path = kept.verdict_place(found.path)
        verdict = read_verdicts(file).get(path)
        if verdict and (log.is_a_copy or verdict.is_about(found.time)):
            return verdict.variables
        return kept.SOUND

    def is_possible(found: _Checkpoint) -> bool:
        # An earlier time is another run's. A file system may round times down to 2 seconds.
        is_this_runs = found.time >= log.began - 2
        if variables == kept.SOUND and found.time > sound_until and not is_undated(found):
            return False
        return is_this_runs and (found.number or 0) <= last and verdict_on(found) == variables

    def is_early(found: _Checkpoint) -> bool:
        if found.by_saver and (log.checkpoints or log.is_a_copy):
            return True
        if found.is_kept or found.number == last:
            return found.time < bad_time
        # A step may be saved before it is logged, so a save belongs to the nearer record.
        return found.time <= (clean_time + bad_time) / 2

    def is_undated(found: _Checkpoint) -> bool:
        """A kept copy whose time may be that of the copying, and so cannot speak against it."""
        lost_time = log.is_a_copy or not paths.is_local(found.path)
        return found.is_kept and (lost_time or found.by_saver or found.number == last)

    for place in _places(directory, log):
        possible = [found for path in place for found in _saved_in(path) if is_possible(found)]
        early = max(filter(is_early, possible), key=_age, default=None)
        best = early or min(filter(is_undated, possible), key=_age, default=None)
        if best:
            return best.path
    return None


def _verdicts(file: str) -> dict[str, kept.Verdict]:
    try:
        return kept.parse_verdicts(disk.read_text(file))
    except OSError:  # there is none unless the keeper has seen a save go wrong
        return {}


def _age(found: _Checkpoint) -> tuple[int, float, bool]:
    return (found.number or 0) if found.by_saver else 0, found.time, found.is_kept


def _places(directory: str, log: Log) -> Iterator[list[str]]:
    """Groups of directories, from the most to the least certain to be this run's."""
    home = paths.absolute(directory)
    noted = [os.path.dirname(path) for path in log.checkpoints]
    with contextlib.suppress(OSError):
        lines = disk.read_text(os.path.join(home, kept.NOTE)).splitlines()
        joined = (os.path.join(home, line) if paths.is_local(line) else line for line in lines)
        noted += map(disk.resolved, joined)
    # A log may come from anywhere, so it cannot send us to a host that the user did not name.
    host = () if paths.is_local(home) else ("/".join(home.split("/")[:3]) + "/",)
    noted = [p for p in noted if (os.path.isabs(p) if paths.is_local(p) else p.startswith(host))]
    yield [home, *_without_logs(home), *dict.fromkeys(noted)]

    if paths.is_part_of_a_run(home):
        home = os.path.dirname(home)
        yield [home, *_without_logs(home)]
    parent = os.path.dirname(home)
    siblings = [path for path in _directories(parent) if path != home]
    # Beside several runs, there is no telling whose a checkpoint is.
    if not any(map(_holds_logs, siblings)):
        yield [parent, *siblings]


def _entries(directory: str) -> list[disk.Entry]:
    try:
        return disk.entries(directory)
    except OSError:  # only a guess at where to look; the advice says if nothing was found
        return []


def _directories(directory: str) -> list[str]:
    found = [entry.path for entry in _entries(directory) if entry.is_directory]
    return found if len(found) <= _MOST_DIRECTORIES else []


def _holds_logs(directory: str) -> bool:
    return any(
        entry.is_event_file or (paths.is_part_of_a_run(entry.path) and _holds_logs(entry.path))
        for entry in _entries(directory)
    )


def _without_logs(directory: str) -> list[str]:
    return [path for path in _directories(directory) if not _holds_logs(path)]


def _saved_in(directory: str) -> Iterator[_Checkpoint]:
    entries = _entries(directory)
    files = {entry.name for entry in entries}
    for entry in entries:
        stem, suffix = os.path.splitext(entry.name)
        if entry.name == kept.DIRECTORY:
            yield from _saved_in(entry.path)
        elif suffix == ".index" and any(file.startswith(stem + ".data-") for file in files):
            by_saver = bool(re.search(r"-\d+$", stem)) and stem + ".meta" in files
            yield _Checkpoint(entry.path[: -len(suffix)], entry.modified, _number(stem), by_saver)
        elif suffix in _KERAS_FILES:
            yield _Checkpoint(entry.path, entry.modified, _number(stem), False)
        elif entry.name == "saved_model.pb":
            yield _Checkpoint(
                directory, entry.modified, _number(os.path.basename(directory)), False
            )


def _number(name: str) -> int | None:
    """That of `ckpt-7`, `07` or `weights.07-0.25`, but not of `resnet50`."""
    match = re.search(r"-(\d+)$", name) or re.search(r"(?:^|[-_.]|epoch)(\d+)", name)
    return int(match.group(1)) if match else None

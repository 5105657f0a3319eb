"""What the keeper writes down for the report, and for itself after a restart."""

from __future__ import annotations

import os
from typing import Iterable

from .._core import kept, paths
from .._tf import tf
from . import checkpoint_files as files

gfile = tf.io.gfile


def point_to(directory: str, runs: Iterable[str]) -> None:
    """Tells the report where to look, as checkpoints are often far from the logs."""
    directory = paths.absolute(directory)
    for run in map(paths.absolute, filter(None, runs)):
        if os.path.dirname(directory) == run or not gfile.isdir(run):
            continue
        # A relative path still holds when a whole project is moved.
        is_near = paths.is_local(run + directory) and run[:2] == directory[:2]
        line = (
            os.path.relpath(os.path.realpath(directory), os.path.realpath(run))
            if is_near
            else directory
        )
        note = os.path.join(run, kept.NOTE)
        if line not in _read(note).splitlines():
            _append(note, line + "\n")


def put_verdict(checkpoint: str, variables: str) -> None:
    file, path = kept.verdict_place(checkpoint)
    gfile.makedirs(os.path.dirname(file))
    _append(file, kept.Verdict(path, variables, files.modified(checkpoint) or 0).line())


def has_blown_up(checkpoint: str) -> bool:
    """Whether an earlier process found that it had."""
    file, path = kept.verdict_place(checkpoint)
    verdict = kept.parse_verdicts(_read(file)).get(path)
    if verdict is None or verdict.variables != kept.BLOWN_UP:
        return False
    return verdict.is_about(files.modified(checkpoint) or 0)


def holds_checkpoints(directory: str) -> bool:
    return gfile.isdir(directory) and bool(set(gfile.listdir(directory)) - {kept.VERDICTS})


def _read(path: str) -> str:
    if not files.exists(path):
        return ""
    with gfile.GFile(path) as file:
        return file.read()


def _append(path: str, text: str) -> None:
    with gfile.GFile(path, "a") as file:
        file.write(text)

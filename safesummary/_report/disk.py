"""Directories, local or remote. Local ones avoid `gfile`, which needs names in UTF-8."""

from __future__ import annotations

import contextlib
import os
from typing import Iterator, NamedTuple

from .._core import paths
from .._tf import tf
from .names import natural


class Entry(NamedTuple):
    path: str
    is_directory: bool
    size: int
    modified: float

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_event_file(self) -> bool:
        return "tfevents" in self.name and not self.is_directory


def resolved(path: str) -> str:
    return os.path.realpath(path) if paths.is_local(path) else path.rstrip("/")


def stat(path: str) -> Entry | None:
    """None if nothing is there, as behind a dangling link."""
    if paths.is_local(path):
        try:
            local = os.stat(path)
        except PermissionError:
            raise
        except OSError:
            return None
        return Entry(path, os.path.isdir(path), local.st_size, local.st_mtime)
    with _as_os_error():
        if not tf.io.gfile.exists(path):
            return None
        remote = tf.io.gfile.stat(path)
        return Entry(path, tf.io.gfile.isdir(path), remote.length, remote.mtime_nsec / 1e9)


def entries(directory: str) -> list[Entry]:
    with _as_os_error():
        names = (os.listdir if paths.is_local(directory) else tf.io.gfile.listdir)(directory)
    children = (os.path.join(directory, name.rstrip("/")) for name in sorted(names, key=natural))
    return list(filter(None, map(stat, children)))


def read_text(path: str) -> str:
    with _as_os_error(), (open if paths.is_local(path) else tf.io.gfile.GFile)(path, "rb") as file:
        return os.fsdecode(file.read())


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(error.message) from None

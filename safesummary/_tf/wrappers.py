"""The places on stock's way to the disk that other code, such as a tracker, may have wrapped."""

from __future__ import annotations

import contextlib
import itertools
import operator
import sys
import threading
import types
from typing import Any, Iterator

import tensorflow
from tensorflow.python.ops import gen_summary_ops

KINDS = ("scalar", "histogram", "image", "audio", "text")
WRITE_OPS = frozenset({"write_summary", "write_raw_proto_summary"})
CREATE_OP = "create_summary_file_writer"

_OWN_PACKAGES = ("tensorflow", "tensorflow_core", "tensorboard", "safesummary")


class _ThisThread(threading.local):
    runs_stock = False


_this_thread = _ThisThread()


@contextlib.contextmanager
def as_stock() -> Iterator[None]:
    """In this block, the drop-in and the patches hand each call of this thread on to stock."""
    before = _this_thread.runs_stock
    _this_thread.runs_stock = True
    try:
        yield
    finally:
        _this_thread.runs_stock = before


def runs_stock() -> bool:
    return _this_thread.runs_stock


def is_foreign(thing: object) -> bool:
    """Whether a function or a class is another library's. A wrapper may copy `__module__`."""
    if type(thing) is types.FunctionType:
        home = thing.__globals__.get("__name__", "")
    else:
        home = thing.__module__ if type(thing) is type else ""
    return home.split(".")[0] not in _OWN_PACKAGES


def public(name: str) -> Any:
    """What a program gets for `tf.summary.<name>` now."""
    summary = tensorflow.summary
    return getattr(summary.experimental if name == "write_raw_pb" else summary, name, None)


class _Places:
    """A look at all the places, which `is_current` repeats in a microsecond."""

    def __init__(self) -> None:
        self._modules = len(sys.modules)
        public_api = tensorflow.summary
        places = [
            (tensorflow, "summary"),  # Keras 3 binds this name anew
            *((public_api, name) for name in (*KINDS, "write", "graph")),
            (getattr(public_api, "experimental", None), "write_raw_pb"),
            (tensorflow.compat.v2.summary, "write"),
            *((sys.modules.get("tensorboard.summary.v2"), name) for name in KINDS),
            *((sys.modules.get(f"tensorboard.plugins.{x}.summary_v2"), x) for x in KINDS),
            *((gen_summary_ops, name) for name in (*WRITE_OPS, CREATE_OP)),
        ]
        self._owners = [owner for owner, _ in places]
        self._names = [name for _, name in places]
        self._found = list(self._look())
        functions = zip(self._names[1:], self._found[1:])
        self.wrapped = frozenset(name for name, found in functions if found and is_foreign(found))

    def is_current(self) -> bool:
        is_same = all(map(operator.is_, self._look(), self._found))
        return is_same and self._modules == len(sys.modules)

    def _look(self) -> Iterator[object]:
        return map(getattr, self._owners, self._names, itertools.repeat(None))


_places: _Places | None = None


def wrapped() -> frozenset[str]:
    """The names of the TF2 API's functions and ops that are wrapped in any of their places."""
    global _places
    if _places is None or not _places.is_current():
        _places = _Places()
    return _places.wrapped

"""Finds the user's own line in a stack, and what other threads are running."""

from __future__ import annotations

import functools
import os
import re
import sys
from types import CodeType
from typing import Any, Iterable, NamedTuple

from tensorflow.python.util import tf_stack

Stack = Any
"""Frames as TensorFlow records them, outermost first, with AutoGraph's lines mapped back."""

_FRAMEWORK = re.compile(
    r"[/\\](tensorflow\w*|tensorboard|(tf_)?keras)[/\\](python|core|src|plugins|contrib)[/\\]"
    r"|-packages[/\\](keras|tensorflow\w*|wrapt|optree|tree)[/\\]|[/\\](tf_slim|tflearn)[/\\]"
    r"|[/\\](contextlib|threading|weakref|runpy)\.py$|^<frozen |__autograph_generated_file"
)
_TENSORFLOW = os.path.dirname(os.path.dirname(tf_stack.__file__)) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = os.path.join(_PACKAGE, "_cli", "demo")
"""The one part of this package that plays the user."""


class Line(NamedTuple):
    file: str
    number: int


@functools.lru_cache(maxsize=None)
def is_users(file: str) -> bool:
    """Whether `file` belongs neither to TensorFlow and Keras nor to this package."""
    ours = file.startswith(_PACKAGE) and not file.startswith(_DEMO)
    return not ours and not _FRAMEWORK.search(file)


def _is_installed(file: str) -> bool:
    return f"-packages{os.sep}" in file and not file.startswith(_DEMO)


def stack() -> Stack:
    return tf_stack.extract_stack()


def user_frame(frames: Iterable[Any] | None) -> Line | None:
    """The user's innermost line in a `Stack`. That of an installed package is the second choice."""
    lines = map(_line_of, reversed(list(frames or ())))
    own = [line for line in lines if is_users(line.file)]
    return min(own, key=lambda line: _is_installed(line.file), default=None)


def _line_of(frame: Any) -> Line:
    """On TensorFlow 1.15 an op's frames are tuples, and those of `stack()` have only attributes."""
    return Line(*frame[:2]) if isinstance(frame, tuple) else Line(frame.filename, frame.lineno)


def running_line(inside: CodeType | None = None) -> Line | None:
    """`user_frame(stack())` for eager code, and quick enough to ask for at every op.

    It looks no further out than a running call of the code `inside`.
    """
    frame: Any = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is inside:
            break
        if is_users(code.co_filename):
            return Line(code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def user_locals() -> Iterable[dict[str, object]]:
    """The local variables of the user's running functions, innermost first."""
    frame: Any = sys._getframe()
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            yield dict(frame.f_locals)
        frame = frame.f_back


def user_line() -> str:
    """`file.py:line` of the user's innermost caller, or "" on a thread of our own."""
    line = user_frame(stack())
    return f"{os.path.basename(line.file)}:{line.number}" if line else ""


def is_any_thread_in_tensorflow() -> bool:
    """Whether another thread is running an op or a function now, or is waiting for a result."""
    tops = sys._current_frames().values()
    return any(frame.f_code.co_filename.startswith(_TENSORFLOW) for frame in tops)

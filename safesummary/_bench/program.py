"""Loads the program that is timed, and makes it log as its row says and only where we say.

This does not import TensorFlow before the program does, which may first set its variables.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import pathlib
import sys
import tempfile
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Callable

import wrapt

import safesummary

from .._patches.install import Installation, install
from .rows import NO_LOGGING, Mistake, Row, Target

if TYPE_CHECKING:
    from .._tf.types import SummaryWriter

_SUMMARIES = ("scalar", "histogram", "image", "audio", "text", "write")


class Logs:
    """The summary writers of this process, all of which write into `folder`."""

    def __init__(self, row: Row, folder: str) -> None:
        self.row = row
        self.folder = folder
        self.writers: weakref.WeakSet[SummaryWriter] = weakref.WeakSet()

    def take_over(self) -> None:
        """Gives the row's options to the process for good, and routes its writers to `open`."""
        configure = safesummary.configure if self.row.options.disable else install
        configure(**vars(self.row.options))
        vars(safesummary).update(install=lambda **_: Installation(), configure=lambda **_: None)
        self._patch(safesummary)
        wrapt.register_post_import_hook(self._patch_tensorflow, "tensorflow")

    def open(self, logdir: object = None, *args: object, **kwargs: object) -> SummaryWriter:
        """Stands in for `create_file_writer`, and ignores `logdir`."""
        tf = importlib.import_module("tensorflow")
        if self.row == NO_LOGGING:
            return tf.summary.create_noop_writer()
        writer = self._create_writer(tempfile.mkdtemp(dir=self.folder), *args, **kwargs)
        self.writers.add(writer)
        return writer

    def _patch_tensorflow(self, tf: ModuleType) -> None:
        self._create_writer: Callable[..., SummaryWriter] = tf.summary.create_file_writer
        self._patch(tf.summary)
        self._patch(tf.compat.v2.summary)

    def _patch(self, summary: ModuleType) -> None:
        vars(summary).update(create_file_writer=self.open)
        if self.row == NO_LOGGING:  # even with no writer, stock's functions need TensorBoard
            vars(summary).update(dict.fromkeys(_SUMMARIES, lambda *args, **kwargs: False))


def build(target: Target) -> object:
    """What the target returns."""
    if isinstance(target.source, pathlib.Path):
        module = _import_file(target.source)
    else:
        module = importlib.import_module(target.source)
    function = getattr(module, target.name, None)
    if not callable(function):
        raise Mistake("its file has no function of that name")
    return function()


def _import_file(path: pathlib.Path) -> ModuleType:
    """As `python path` does, this lets the file import those beside it."""
    sys.argv = [str(path)]
    sys.path.insert(0, str(path.resolve().parent))
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path.absolute()))
    spec = importlib.util.spec_from_loader(path.stem, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    loader.exec_module(module)
    return module

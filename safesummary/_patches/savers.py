"""The ways of saving, each described to `checkpoints.protect`."""

from __future__ import annotations

import os
import re
import weakref
from typing import Any, Callable, Mapping, TypeVar

import numpy as np
import wrapt

from .._core import kept
from .._tf import tf, v1
from .._tf.training import private_state
from .._tf.training.private_state import Callback
from .._tf.types import Int, Tensor
from . import checkpoint_files
from .checkpoints import Protection, Saving, protect

T = TypeVar("T")


def saver_save(
    stock: Callable[..., T],
    self: v1.train.Saver,
    sess: v1.Session | None,
    save_path: str | os.PathLike[str],
    global_step: Int | None = None,
    *args: object,
    **kwargs: object,
) -> T:
    def plan_saving() -> Saving | None:
        path = os.fsdecode(save_path)
        directory, name = os.path.split(path)
        if name == os.path.basename(directory) == "variables":  # those of a SavedModel
            return None

        def on_disk() -> list[str]:
            listed = checkpoint_files.listed_in(directory)
            own = (
                entry for entry in listed if _masked(os.path.basename(entry)).startswith(pattern)
            )
            return [*own, *self.last_checkpoints[::-1], path]

        # A program may put the epoch or the loss into the path. A Saver deletes its older
        # checkpoints whatever their names, so all that it saves in one Session are one series.
        session = sess if hasattr(sess, "graph") else None
        pattern = _masked(name)
        owner = None if session is None else weakref.ref(session)
        aliases = [(owner, weakref.ref(self)), *([(owner, directory, pattern)] if owner else [])]
        variables = private_state.saver_variables(self, session)
        return Saving(path, variables, on_disk, session, aliases=aliases)

    protection = Protection(self, plan_saving)
    if global_step is None or tf.executing_eagerly() or sess is None:
        protection.check()
    else:
        sess = _Checking(sess, protection)
    return protection.record(stock(self, sess, save_path, global_step, *args, **kwargs))


def _masked(name: str) -> str:
    """`name` without the numbers that change from one checkpoint to the next."""
    return re.sub(r"\d+(\.\d+)?|(?<![a-z])(nan|inf)(?![a-z])", "#", name)


class _Checking(wrapt.ObjectProxy):
    """A Session that checks the variables in the very run that saves them.

    A run of our own would optimise the whole graph once more, which takes as long as a first
    save. The verdict is still in time, because a Saver deletes old checkpoints only afterwards.
    """

    def __init__(self, session: v1.Session, protection: Protection) -> None:
        super().__init__(session)
        self._self_protection = protection

    def run(self, fetch: Tensor, feed_dict: dict[str, str] | None = None) -> object:
        session = self.__wrapped__
        results = []
        if not feed_dict:  # it reads the global step
            return session.run(fetch)

        def together(checks: list[Tensor]) -> list[np.ndarray]:
            try:
                totals, result = session.run([checks, fetch], feed_dict)
            except tf.errors.OpError:  # each alone then shows whose error it is
                return session.run(checks)
            results.append(result)
            return totals

        overwrites = any(map(self._self_protection.would_lose, feed_dict.values()))
        self._self_protection.check(None if overwrites else together)
        return results[0] if results else session.run(fetch, feed_dict)


def manager_save(
    stock: Callable[..., T], self: tf.train.CheckpointManager, *args: Any, **kwargs: Any
) -> T:
    def plan_saving() -> Saving | None:
        if not private_state.manager_will_save(self, *args, **kwargs):
            return None
        prefix = private_state.manager_prefix(self)
        # Keras 2 backs up through a manager, and deletes that directory when `fit` ends.
        above = os.path.join(os.path.dirname(os.path.dirname(prefix)), kept.DIRECTORY)
        return Saving(
            prefix,
            private_state.manager_variables(self),
            lambda: self.checkpoints[::-1],
            private_state.current_session(),
            keep_in=above if private_state.is_keras_backup(self) else None,
        )

    return protect(self, plan_saving, lambda: stock(self, *args, **kwargs))


def keras_save(
    stock: Callable[..., T],
    self: Callback,
    epoch: int,
    batch: int | None,
    logs: Mapping[str, Any] | None,
    *args: object,
) -> T:
    def plan_saving() -> Saving:
        path, loss = private_state.keras_path_and_loss(self, epoch, batch, logs)
        variables = private_state.keras_variables(self.model)
        session = private_state.current_session()
        return Saving(os.fspath(self.filepath), variables, lambda: [path], session, path, loss)

    return protect(self, plan_saving, lambda: stock(self, epoch, batch, logs, *args))


def keras_backup(stock: Callable[..., T], self: Callback, *args: object, **kwargs: object) -> T:
    def plan_saving() -> Saving:
        path, progress = private_state.backup_files(self)
        outside = f"{os.path.dirname(path)}_{kept.DIRECTORY}"
        return Saving(
            path,
            private_state.keras_variables(self.model),
            lambda: [path],
            path=path,
            extras=[progress],
            keep_in=outside if self.delete_checkpoint else None,
        )

    return protect(self, plan_saving, lambda: stock(self, *args, **kwargs))

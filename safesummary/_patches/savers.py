"""The three ways of saving, each described to `checkpoints.protect`."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterator

from .._tf import tf, training, v1
from . import checkpoints


def saver_save(
    stock: Callable[..., Any], self: Any, sess: Any, save_path: Any, *args: Any, **kwargs: Any
) -> Any:
    def weights() -> Iterator[Any]:
        saved = training.saver_variables(self)
        if sess is None or (tf.executing_eagerly() and not hasattr(sess, "graph")):
            return _values(filter(_is_trainable, saved or ()))
        trainable = sess.graph.get_collection(v1.GraphKeys.TRAINABLE_VARIABLES)
        names = {getattr(variable, "name", None) for variable in saved or trainable}
        # Fetched as they are, because the graph may be finalized.
        return (sess.run(variable) for variable in trainable if variable.name in names)

    def at_risk() -> list[str]:
        path = os.fsdecode(save_path)
        series = checkpoints.listed_in(os.path.dirname(path))
        return [
            *(p for p in series if os.path.basename(p).startswith(os.path.basename(path))),
            path,
        ]

    return checkpoints.protect(
        self, weights, at_risk, lambda: stock(self, sess, save_path, *args, **kwargs)
    )


def manager_save(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not training.manager_will_save(self, *args, **kwargs):
        return stock(self, *args, **kwargs)
    return checkpoints.protect(
        self,
        lambda: _values(filter(_is_trainable, training.manager_objects(self))),
        lambda: self.checkpoints[::-1],
        lambda: stock(self, *args, **kwargs),
    )


def keras_save(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    before: list[tuple[str, Any]] = []

    def weights() -> Iterator[Any]:
        path = training.keras_path(self, *args, **kwargs)
        before.append((path, _stamp(path)))
        return _values(self.model.trainable_weights)

    def saved_to(_: Any) -> str | None:
        path, stamp = before[0]  # with save_best_only, most calls save nothing
        return path if _stamp(path) != stamp else None

    return checkpoints.protect(
        self, weights, lambda: [before[0][0]], lambda: stock(self, *args, **kwargs), saved_to
    )


def _is_trainable(thing: Any) -> bool:
    return hasattr(thing, "assign") and getattr(thing, "trainable", False)


def _values(variables: Any) -> Iterator[Any]:
    for variable in variables:
        session = None if tf.executing_eagerly() else v1.get_default_session()
        yield session.run(variable) if session else variable.numpy()


def _stamp(path: str) -> Any:
    """Changes when the checkpoint at `path` is written."""
    for file in (path + ".index", os.path.join(path, "saved_model.pb"), path):
        if "://" not in path and os.path.exists(file):
            return os.stat(file).st_mtime_ns  # gfile rounds this to seconds
        if "://" in path and tf.io.gfile.exists(file):
            return tf.io.gfile.stat(file).mtime_nsec
    return None

"""The private state of TensorFlow's and Keras' savers and hooks."""

from __future__ import annotations

import os
from typing import Any

from tensorflow.compat import v2 as tf


def saver_variables(saver: Any) -> list[Any] | None:
    """What a v1 Saver saves, or None if it was imported and does not know."""
    if saver._var_list is None:
        return None
    groups = tf.nest.flatten(saver._var_list)
    # A partitioned variable iterates over its parts.
    return [v for g in groups for v in (g if hasattr(g, "_get_variable_list") else [g])]


def manager_will_save(
    manager: Any, checkpoint_number: Any = None, check_interval: bool = True, *_: Any, **__: Any
) -> bool:
    """False between the steps of a `checkpoint_interval`, when `save()` does nothing."""
    interval = getattr(manager, "_checkpoint_interval", None)
    if interval is None or manager._last_checkpoint_step is None or not tf.executing_eagerly():
        return True
    steps = int(manager._step_counter) - manager._last_checkpoint_step
    return steps != 0 and (not check_interval or steps >= interval)


def manager_objects(manager: Any) -> list[Any]:
    if hasattr(manager, "sync"):  # an asynchronous save may still be writing
        manager.sync()
    if hasattr(tf.train, "TrackableView"):
        return tf.train.TrackableView(manager._checkpoint).descendants()
    from tensorflow.python.training.tracking import util

    return util.list_objects(manager._checkpoint)


def keras_path(callback: Any, epoch: int, batch: Any, logs: Any) -> str:
    return os.fspath(callback._get_file_path(epoch, batch, logs or {}))


def hook_raises(hook: Any) -> bool:
    """Whether a NanTensorHook was made to raise rather than to stop."""
    return hook._fail_on_nan_loss


def hook_summaries(hook: Any) -> tuple[Any, Any, Any]:
    """A SummarySaverHook's writer, global step, and summary ops unless it has just run them."""
    pending = None if getattr(hook, "_request_summary", False) else hook._get_summary_op()
    return hook._summary_writer, hook._global_step_tensor, pending

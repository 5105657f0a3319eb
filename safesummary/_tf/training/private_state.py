"""The private state of TensorFlow's and Keras' savers and hooks."""

from __future__ import annotations

import contextlib
import inspect
import os
from typing import Any, Callable, Iterable, Iterator, Mapping

import numpy as np
from tensorflow.compat import v1
from tensorflow.compat import v2 as tf

from ..types import Graph, SummaryWriter, Tensor

Variable = Any
"""A `tf.Variable` of any kind, or a Keras variable."""
Callback = Any
"""A callback of any Keras."""


def is_variable(thing: object) -> bool:
    return hasattr(thing, "assign") and hasattr(thing, "trainable")


def read(variable: Variable) -> Tensor:
    """Its value, in a graph by the op that it already has for that."""
    return (
        tf.convert_to_tensor(variable) if tf.executing_eagerly() else variable._as_graph_element()
    )


@contextlib.contextmanager
def unfinalized(graph: Graph) -> Iterator[None]:
    finalized = graph._finalized
    graph._finalized = False
    try:
        yield
    finally:
        graph._finalized |= finalized


def current_session() -> v1.Session | None:
    """The one in which an object-based checkpoint or Keras would run its save."""
    if tf.executing_eagerly():
        return None
    return v1.get_default_session() or v1.keras.backend.get_session()


def _floating(things: Iterable[Any]) -> list[Variable]:
    """The plain variables behind `things` that could hold a NaN."""
    found: dict[int, Variable] = {}
    for thing in things:
        if hasattr(thing, "_get_variable_list"):  # partitioned
            found.update((id(part), part) for part in _floating(thing))
        elif is_variable(thing):
            # Keras' wrappers, and a strategy's, whose reads may wait for the other workers.
            for inner in ("_value", "_variable", "_primary"):
                if isinstance(getattr(thing, inner, None), tf.Variable):
                    thing = getattr(thing, inner)
            if isinstance(thing, tf.Variable) and (
                thing.dtype.is_floating or thing.dtype.is_complex
            ):
                found[id(thing)] = thing
    return list(found.values())


def _slots(optimizer: Any) -> list[Variable]:
    variables = getattr(optimizer, "variables", [])
    return variables if isinstance(variables, list) else variables()


def saver_variables(saver: v1.train.Saver, session: v1.Session | None) -> list[Variable]:
    if saver._var_list is None and session:  # it was imported, and does not know
        return _floating(session.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES))
    return _floating(tf.nest.flatten(saver._var_list))


def manager_will_save(
    manager: Any, checkpoint_number: Any = None, check_interval: bool = True, *_: Any, **__: Any
) -> bool:
    """False between the steps of a `checkpoint_interval`, when `save()` does nothing."""
    interval = getattr(manager, "_checkpoint_interval", None)
    if interval is None or manager._last_checkpoint_step is None or not tf.executing_eagerly():
        return True
    steps = int(manager._step_counter) - manager._last_checkpoint_step
    return steps != 0 and (not check_interval or steps >= interval)


def manager_prefix(manager: tf.train.CheckpointManager) -> str:
    return os.fspath(manager._checkpoint_prefix)


def is_keras_backup(manager: tf.train.CheckpointManager) -> bool:
    return hasattr(manager._checkpoint, "ckpt_saved_epoch")


def manager_variables(manager: tf.train.CheckpointManager) -> list[Variable]:
    if hasattr(manager, "sync"):  # an asynchronous save may still be writing
        manager.sync()
    if hasattr(tf.train, "TrackableView"):
        objects = tf.train.TrackableView(manager._checkpoint).descendants()
    else:
        from tensorflow.python.training.tracking import util

        objects = util.list_objects(manager._checkpoint)
    # The slots of an old optimizer are not among its descendants.
    slots = (
        slot
        for tracked in objects
        if hasattr(tracked, "get_slot_names")
        for slot in _slots(tracked)
    )
    return _floating([*objects, *slots])


def keras_variables(model: Any) -> list[Variable]:
    variables = [*model.weights, *_slots(getattr(model, "optimizer", None))]
    with tf.device("cpu:0"):  # Keras on JAX or PyTorch, whose arrays TensorFlow cannot reach
        copies = [
            tf.Variable(variable.numpy(), variable.trainable, name=variable.name)
            for variable in variables
            if hasattr(variable, "path") and not isinstance(variable._value, tf.Variable)
        ]
    return _floating(variables + copies)


def is_validation_writer(callback: Callback, writer: SummaryWriter) -> bool:
    return writer is callback._writers.get("val")


def board_name(log_weights: Callable[..., object], weight: Variable) -> str:
    """What this Keras' `_log_weights` makes a weight's tag of: its path, or else its name."""
    by_path = "path" in inspect.unwrap(log_weights).__code__.co_names
    return str(getattr(weight, "path" if by_path else "name", ""))


def keras_path_and_loss(
    callback: Callback, epoch: int, batch: int | None, logs: Mapping[str, Any] | None
) -> tuple[str, float]:
    path = os.fspath(callback._get_file_path(epoch, batch, logs or {}))
    return path, float(np.sum((logs or {}).get("loss", 0)))


def backup_files(callback: Callback) -> tuple[str, str]:
    """Where Keras 3's BackupAndRestore puts the weights, and the epoch that they are from."""
    return os.fspath(callback._weights_path), os.fspath(callback._training_metadata_path)


def hook_raises(hook: Any) -> bool:
    """Whether a NanTensorHook was made to raise rather than to stop."""
    return hook._fail_on_nan_loss


def hook_summaries(hook: Any) -> tuple[Any, Any, Any]:
    """A SummarySaverHook's writer, global step, and summary ops unless it has just run them."""
    pending = None if getattr(hook, "_request_summary", False) else hook._get_summary_op()
    return hook._summary_writer, hook._global_step_tensor, pending


def end_batch_as_keras_would(
    callbacks: Any, stock: Callable[..., None], tell: Callable[[Callable[..., None]], None]
) -> None:
    """Gives `tell` what ends a batch, on the thread on which Keras would wait for the step.

    Keras 3 may do that beside the next step. Keras 2 does not wait at all unless a callback asks.
    """
    if getattr(callbacks, "_async_train", False):
        callbacks._async_dispatch(tell, callbacks._on_train_batch_end)
    elif getattr(callbacks, "_should_call_train_batch_hooks", True):
        tell(stock)

"""Keras' TensorBoard callback: none of its code ends `fit`, and layers log at the right step."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import types
import weakref
from numbers import Real
from typing import Callable, Iterator, Mapping

from .._core import ledger, messages
from .._core.guard import guard
from .._tf import summaries, tf
from .._tf.training import private_state
from .._tf.training.private_state import Callback
from .._tf.types import Bool, Int, SummaryWriter
from . import patch

Method = Callable[..., object]


def run(stock: Method, callback: Callback, *args: object, **kwargs: object) -> object:
    """Runs one of the callback's methods. They nest, so that a fault costs only the innermost."""
    mended = _MENDED.get(stock.__name__)
    with _guard(stock), _counting_epochs(stock):
        if mended and patch.accepts(mended, 1 + len(args), tuple(kwargs), True):
            return patch.call_wrapper(mended, stock, (callback, *args), kwargs)
        return stock(callback, *args, **kwargs)
    return None


@contextlib.contextmanager
def _counting_epochs(stock: Method) -> Iterator[None]:
    """Lets a message about what is logged at the end of an epoch count as the progress bar does."""
    if stock.__name__ != "on_epoch_end":
        yield
        return
    ledger.collect()  # or the last records of the epoch's batches would be taken for its own
    messages.keras_epochs.is_being_logged = True
    try:
        yield
    finally:
        messages.keras_epochs.is_being_logged = False


def _guard(stock: Method) -> guard:
    return guard(f"TensorBoard.{stock.__name__}", "callback")


class _WithWeights:
    """The callback, as if its model had one layer with these weights."""

    def __init__(self, callback: Callback, weights: Iterator[object]) -> None:
        self._callback = callback
        self.model = types.SimpleNamespace(layers=[types.SimpleNamespace(weights=weights)])

    def __getattr__(self, name: str) -> object:
        return getattr(self._callback, name)


def _log_weights(stock: Method, callback: Callback, epoch: int) -> None:
    """Weights that would share a tag are logged apart: the later ones under a name scope."""
    namesakes: dict[str, list[int]] = collections.defaultdict(list)
    groups: dict[int, list[object]] = {0: []}
    for weight in (weight for layer in callback.model.layers for weight in layer.weights):
        ids = namesakes[private_state.board_name(stock, weight)]
        if id(weight) not in ids:
            ids.append(id(weight))
        groups.setdefault(ids.index(id(weight)), []).append(weight)
    for rank, weights in groups.items():
        with tf.name_scope(f"same_name_{rank + 1}") if rank else contextlib.nullcontext():
            _log_each(stock, callback, weights, epoch)


def _log_each(stock: Method, callback: Callback, weights: list[object], epoch: int) -> None:
    """After a weight that fails, stock's loop is run again from the next one."""
    left = weights[::-1]

    def remaining() -> Iterator[object]:
        while left:
            yield left.pop()

    before = None
    while len(left) != before:
        before = len(left)
        with _guard(stock):
            _log_epoch(stock, _WithWeights(callback, remaining()), epoch)
            return


def _write_metrics(
    stock: Method, callback: Callback, step: Int, logs: Mapping[str, object] | None = None
) -> None:
    """The graph-mode callback stops at a metric that is no number, and loses the later ones."""
    logs = logs or {}
    numbers = {name: value for name, value in logs.items() if isinstance(value, Real)}
    for name in (name for name in logs if name not in numbers):
        with guard(name, "callback"):
            stock(callback, step, {name: logs[name]})
    stock(callback, step, numbers)


def _log_epoch(stock: Method, callback: Callback, *args: object, **kwargs: object) -> None:
    """Keras 3 leaves the last batch's `update_freq` condition in force, which may be false."""
    with tf.summary.record_if(True):
        stock(callback, *args, **kwargs)


class _Schedule:
    """A model's step and `update_freq`. Its traced functions outlive a fit, and so must these."""

    def __init__(self) -> None:
        self.steps = [tf.Variable(0, dtype=tf.int64, trainable=False) for _ in range(2)]
        """That of training, and that of validation."""
        self.period = tf.Variable(1, dtype=tf.int64, trainable=False)


_schedules: weakref.WeakKeyDictionary[object, _Schedule] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(eq=False)
class _IsDue:
    """The `record_if` condition while `update_freq` is in force."""

    writer: SummaryWriter
    in_python: Callable[[], Bool]
    outer: Bool | Callable[[], Bool] | None
    """The program's own condition, from before `fit`."""
    counter: tf.Variable
    period: tf.Variable

    def __call__(self) -> Bool:
        if not tf.executing_eagerly():
            return tf.equal(self.counter % self.period, 0)
        if summaries.state().writer is self.writer:
            return self.in_python()
        # Another callback has a writer of its own, which `update_freq` must not mute.
        outer = self.outer() if callable(self.outer) else self.outer
        return True if outer is None else outer


def _push_writer(stock: Method, callback: Callback, writer: SummaryWriter, step: Int) -> None:
    """Stock sets a step and a condition that a trace takes as constants. Its pop undoes ours."""
    before = summaries.state().is_recording
    stock(callback, writer, step)
    if callback.update_freq == "epoch" or not tf.executing_eagerly():
        return
    model = callback.model
    state = summaries.state()
    if model not in _schedules:
        _schedules[model] = _Schedule()
    schedule = _schedules[model]
    schedule.period.assign(callback.update_freq, read_value=False)
    # Keras 2 counts in variables of the model. Keras 3 pushes a number before every batch.
    counter = step
    if not private_state.is_variable(step):
        counter = schedule.steps[private_state.is_validation_writer(callback, writer)]
        counter.assign(step, read_value=False)

    outer = before.outer if isinstance(before, _IsDue) else before
    is_due = _IsDue(writer, state.is_recording, outer, counter, schedule.period)
    state.step = counter
    state.is_recording = is_due


_MENDED: dict[str, Method] = {
    "_log_weights": _log_weights,
    "_log_epoch_metrics": _log_epoch,
    "_push_writer": _push_writer,
    "_write_custom_summaries": _write_metrics,
}

"""Around `GradientTape` and `tf.gradients`. An eager tape's ops are recorded while it is open."""

from __future__ import annotations

import threading
from typing import Any, Callable

from ..._core import options
from ..._tf import tf, v1, without_op_callbacks
from ..._tf.training import single_ops
from ..._tf.types import Op
from ..guarding import is_wanted, warn_on_error
from ..replay import origins
from ..replay.recording import Recording
from ..step.differentiations import Differentiation, Differentiations
from ..step.eager import step as eager
from ..step.eager.updates import end_tape
from ..step.traced import updates as traced
from . import layers


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.open: list[Recording] = []
        """One for each tape that is open. Nested tapes share theirs."""


_this_thread = _ThisThread()


def enter(stock: Callable[..., Any], tape: Any) -> Any:
    if not tf.executing_eagerly():
        if is_wanted():
            traced.before_tape(v1.get_default_graph())
            Differentiations.of(v1.get_default_graph()).unused_tapes.add(id(tape))
        return stock(tape)
    result = stock(tape)
    if options.current().watch:
        with warn_on_error("left a tape unrecorded"):
            earlier = _recording_of(tape)
            known = _this_thread.open[-1] if _this_thread.open else earlier
            tape._safesummary_recording = known or Recording(layers.call.__code__)
            step = eager.current()
            with without_op_callbacks():
                step.open_tape(is_entered_again=earlier is not None)
            _listen(tape._safesummary_recording)
            tape._safesummary_step = step
    return result


def leave(stock: Callable[..., Any], tape: Any, *args: Any) -> Any:
    step = vars(tape).pop("_safesummary_step", None)
    if step:
        step.close_tape()
        _stop_listening()
    return stock(tape, *args)


def gradient(
    stock: Callable[..., Any], tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    if not tf.executing_eagerly():
        Differentiations.of(v1.get_default_graph()).unused_tapes.discard(id(tape))
        return _in_graph(lambda: stock(tape, target, sources, *args, **kwargs), target, sources)
    recording = _recording_of(tape)
    if recording is None or (_this_thread.open and _this_thread.open[-1] is not recording):
        return stock(tape, target, sources, *args, **kwargs)
    was_backward = recording.is_backward
    recording.is_backward = True
    _listen(recording)
    try:
        gradients = stock(tape, target, sources, *args, **kwargs)
    finally:
        recording.is_backward = was_backward
        _stop_listening()
    if not single_ops.is_persistent(tape):
        del tape._safesummary_recording  # or the update would have to copy each weight it read
    with warn_on_error("left the loss unchecked"), without_op_callbacks():
        found = Differentiation.of(target, sources, gradients)
        if found.is_of_weights():
            end_tape(recording, found, tape.watched_variables())
    return gradients


def op_gradient(stock: Callable[..., Any], kind: str, *args: Any) -> Any:
    """Around the gradient of one op on a tape."""
    inputs, outputs = args[2:4]
    entry = origins.TapeEntry(kind, inputs or (), outputs or ())
    return origins.differentiate(entry, lambda: stock(kind, *args))


def graph_gradients(stock: Callable[..., Any], ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
    return _in_graph(lambda: stock(ys, xs, *args, **kwargs), ys, xs)


def graph_op_gradient(stock: Callable[..., Any], scope: str, op: Op, *args: Any) -> Any:
    """Around the gradient of one op in `tf.gradients`."""
    with origins.span(origins.GRADIENT_OF, op):
        return stock(scope, op, *args)


def _in_graph(differentiate: Callable[[], Any], target: Any, sources: Any) -> Any:
    with origins.span(origins.BACKWARD):
        gradients = differentiate()
    with warn_on_error("left the loss unchecked"):
        found = Differentiation.of(target, sources, gradients)
        Differentiations.of(v1.get_default_graph()).add(found)
    return gradients


def _recording_of(tape: Any) -> Recording | None:
    return vars(tape).get("_safesummary_recording")


def _listen(recording: Recording) -> None:
    if not _this_thread.open:
        single_ops.listen(recording)
    _this_thread.open.append(recording)


def _stop_listening() -> None:
    recording = _this_thread.open.pop()
    if not _this_thread.open:
        single_ops.stop_listening(recording)

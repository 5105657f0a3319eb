"""Around what can write to a variable eagerly."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from ..._tf import state_of, tf, without_op_callbacks
from ..._tf.training import variables
from ..._tf.training.variables import Variable
from ..._tf.types import Graph, Tensor
from ..guarding import undoing
from ..step import pending_gradients, state
from ..step.eager import step as eager
from ..step.tally import Counts
from ..step.traced.step import TracedStep
from . import late_options


def assign(stock: Callable[..., Any], variable: Variable, *args: Any, **kwargs: Any) -> Any:
    _before_write([variable])
    return stock(variable, *args, **kwargs)


def scatter(stock: Callable[..., Any], variable: Variable, *args: Any, **kwargs: Any) -> Any:
    if not variables.is_large(variable) or eager.current().is_in_optimizer():
        _before_write([variable])
    return stock(variable, *args, **kwargs)


def draw(stock: Callable[..., Any], generator: Any, *args: Any, **kwargs: Any) -> Any:
    """Around the advance of a `tf.random.Generator`, which each of its draws makes."""
    with undoing():
        state.note_generator(generator.state)
        _before_write(variables.parts_of(generator.state))
    return stock(generator, *args, **kwargs)


def call_function(
    stock: Callable[..., Any], function: Any, args: Any, captured_inputs: Any, *more: Any, **k: Any
) -> Any:
    if not tf.executing_eagerly():
        return stock(function, args, captured_inputs, *more, **k)
    late_options.before_call(function.graph)
    around = eager.current()
    step = TracedStep.of(function.graph)
    if not TracedStep.is_in(function.graph) and around.has_begun() and around.wants_writes():
        with undoing():
            note = functools.partial(around.before_write, is_by_function=True)
            _note(note, _written_by(function, captured_inputs))
    for pending in () if step.trained else step.returns_to:
        with undoing():
            _note(pending.journal.note, _written_by(function, captured_inputs))
    result = stock(function, args, captured_inputs, *more, **k)
    if step.trained and (around.has_begun() or pending_gradients.exist()):
        with undoing():
            _after_traced_update(step, around)
    return result


def add_metric_variable(stock: Callable[..., Variable], *args: Any, **kwargs: Any) -> Variable:
    variable = stock(*args, **kwargs)
    state.note_metric(variable)
    return variable


def _before_write(written: Sequence[Variable]) -> None:
    if tf.executing_eagerly() and eager.current().wants_writes():
        _note(eager.current().before_write, written)


def _note(note: Callable[[Variable], object], written: Sequence[Variable]) -> None:
    for variable in written:
        try:
            with without_op_callbacks():
                note(variable)
        except tf.errors.OpError:  # it is not initialized, and so has no value to go back to
            continue
        except Exception:  # entering the guard at each write would slow an eager step down
            with undoing():
                raise


def _after_traced_update(step: TracedStep, around: eager.EagerStep) -> None:
    """The function may have had its gradients from an eager tape, or from another function."""
    was_skipped = functools.partial(_was_skipped, step)
    pending_gradients.settle(step.trained, was_skipped)
    if around.has_gradients():
        if around.phase >= eager.Phase.BAD_GRADIENTS and was_skipped():
            around.skip()
        around.after_update(None)


def _was_skipped(step: TracedStep) -> bool:
    return any(Counts(*tally.read().numpy()).last for tally in step.tallies)


class _Written:
    """Which of a function's inputs are variables that it writes, counting from the last."""

    positions: list[int] | None = None


def _written_by(function: Any, captured: Sequence[Tensor]) -> list[Variable]:
    known = state_of(function.graph, _Written)
    if known.positions is None:
        known.positions = _written_inputs(function.graph, len(captured))
    handles = {id(captured[position]) for position in known.positions}
    used = function.variables if handles else ()
    parts = (part for variable in used for part in variables.parts_of(variable))
    return [part for part in parts if id(part.handle) in handles]


def _written_inputs(graph: Graph, captures: int) -> list[int]:
    def is_written(tensor: Tensor) -> bool:
        spec = variables.spec(tensor)
        writers = variables.writers(tensor) if spec else []
        return bool(writers) and not state.is_table(spec, writers)

    return [at for at in range(-captures, 0) if is_written(graph.inputs[at])]

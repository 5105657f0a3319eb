"""Turns a lineage into a `Cause`, by looking up all that a finding may say about it."""

from __future__ import annotations

import linecache

import numpy as np

from ..._tf import frames
from ..._tf.training import variables
from ..decide import arrays, reasons
from ..types import LEAP, TIMES_ZERO, Cause, Hint, Layer, Place, SourceLine
from . import origins
from .lineage import Tracker
from .values import Birth, Lineage, OpRun, Whereabouts

_HUGE = 1e15
"""An op whose inputs are this large counts as having overflowed, whatever its reason."""


def of(lineage: Lineage, tracker: Tracker) -> Cause:
    birth = lineage.birth
    run = birth.run or lineage.first_use
    cause = birth.cause._replace(place=_reported_place(run, tracker) if run else None)
    cause = _with_source(cause, lineage) if cause.is_source else _with_op(cause, birth, tracker)
    if lineage.became_nan:
        run, reason = lineage.became_nan
        cause = cause._replace(became_nan=_reported_place(run, tracker), nan_reason=reason)
    return _with_dropping(cause._replace(hints=_hints(cause, lineage, tracker)), lineage, tracker)


def _hints(cause: Cause, lineage: Lineage, tracker: Tracker) -> list[Hint]:
    run = None if cause.is_source else lineage.birth.run
    forward = tracker.forward_of(run) if run else None
    found = tracker.clues.get(forward[0] if forward else run, []) if run else []
    hints = [Hint(clue.kind, place_of(clue.run), clue.figures) for clue in found]
    if lineage.times_zero and not lineage.became_nan:
        hints.append(Hint(TIMES_ZERO, place_of(lineage.times_zero)))
    return [hint for hint in hints if hint.kind != LEAP or cause.is_overflow]


def place_of(run: OpRun) -> Place:
    found = run.whereabouts()
    stock_layer = _stock_layer(found)
    return Place(
        op=run.type,
        line=source_line(found.line) if found.line else None,
        layer=_layer(found.layers[0]) if found.layers else None,
        stock_layer=_layer(stock_layer) if stock_layer else None,
        scope=found.scope,
        nesting=found.nesting,
        is_backward=run.is_backward(),
    )


def source_line(line: frames.Line) -> SourceLine:
    return SourceLine(*line, linecache.getline(*line).strip())


def _reported_place(run: OpRun, tracker: Tracker) -> Place:
    """An op of the backward pass is reported at its forward op, which is what the user wrote."""
    forward = tracker.forward_of(run)
    if forward is None:
        return place_of(run)
    return place_of(forward[0])._replace(is_backward=True, is_gradient_of=True)


def _with_source(cause: Cause, lineage: Lineage) -> Cause:
    birth = lineage.birth
    first_use = lineage.first_use
    # A constant that the step has captured has an op too, but that is at no line of the user's.
    is_written_out = birth.run is not None and birth.run.type == "Const"
    used = birth.run if is_written_out else first_use or birth.run
    return cause._replace(
        used_at=place_of(used) if used else None,
        held_in=_held_in(birth),
        is_eager=first_use is not None and first_use.is_eager,
    )


def _with_op(cause: Cause, birth: Birth, tracker: Tracker) -> Cause:
    assert birth.run is not None
    inputs = tracker.inputs_of(birth.run)
    is_overflow = birth.has_overflowed or any(facts.magnitude > _HUGE for facts in inputs)
    cause = cause._replace(is_overflow=is_overflow and cause.kind == "op")
    found = tracker.forward_of(birth.run)
    if found is None:
        sizes = tracker.input_sizes(birth.run) if birth.has_overflowed else []
        return cause._replace(inputs=inputs, sizes_in_loop=sizes)
    cause = cause._replace(made_from=())  # the finding shows the inputs of the forward op
    forward, is_same_turn = found
    own_reason = tracker.births[forward].cause.reason if forward in tracker.births else None
    if not is_same_turn:
        assert cause.place is not None
        return cause._replace(place=cause.place._replace(nesting=()), reason=own_reason)
    inputs = tracker.inputs_of(forward)
    reason = reasons.backward(forward.type, inputs, cause.facts) if inputs else None
    return cause._replace(inputs=inputs, reason=reason or own_reason)


def _with_dropping(cause: Cause, lineage: Lineage, tracker: Tracker) -> Cause:
    """Adds the op that hid the bad values from the loss, if the forward pass had met them."""
    birth = lineage.birth
    if birth.run is not None and birth.run.is_backward():
        forward, _ = tracker.forward_of(birth.run) or (birth.run, False)
        birth = tracker.births.get(forward, birth)
    elif lineage.in_backward is None:
        return cause
    if birth.dropped_by is None or birth.dropped_by.type not in reasons.DROPS_VALUES:
        return cause
    spoiled = lineage.in_backward if birth is lineage.birth else None
    return cause._replace(
        dropped_by=place_of(birth.dropped_by),
        spoiled_gradient=_reported_place(spoiled, tracker) if spoiled else None,
    )


def _held_in(birth: Birth) -> list[str]:
    """The bad variables of the layer around a constant, if it is a copy of one of them."""
    if birth.cause.kind != "constant" or birth.run is None or birth.cause.value is None:
        return []
    layers = birth.run.whereabouts().layers
    pattern = arrays.not_finite(birth.cause.value).ravel()
    return [
        variables.name_of(variable)
        for variable in (origins.state_of_call(layers[0]) if layers else [])
        if np.array_equal(arrays.not_finite(np.asarray(variable.numpy())).ravel(), pattern)
    ]


def _stock_layer(found: Whereabouts) -> origins.LayerCall | None:
    """The layer of Keras that the user put there, if the op is not from the user's own code."""
    outermost = None
    for call in found.layers:
        is_keras = call.kind.__module__.split(".")[0] in ("keras", "tf_keras", "tensorflow")
        is_model = hasattr(call.kind, "fit")
        if not is_keras or is_model or frames.user_frame(call.stack) != found.line:
            break
        outermost = call
    return outermost


def _layer(call: origins.LayerCall) -> Layer:
    return Layer(call.name, call.kind.__name__, hasattr(call.kind, "adapt"))

"""Puts a diagnosis into words. Each sentence states only what was seen."""

from __future__ import annotations

import itertools
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from ..._core import blowup
from .. import types
from ..types import RATE, Cause, Description, Diagnosis, Facts, Hint, Reading, Sources
from . import arrays, phrases
from .phrases import at_code, at_op, bad_places, by_number, kinds, listed, quoted

_LARGE = 100
"""Inputs are rarely meant to be larger, so beside an overflow such a batch is pointed out."""
_MOST = 0.8
_FLOAT16_NORMAL = 6.2e-5
ELSEWHERE = "see the findings of the other workers"
_SHUFFLED = "Rows count within this batch, so shuffled data has them elsewhere."


class Culprit(NamedTuple):
    """The fields of a `Finding` that say what is to blame."""

    origin: str = "unknown"
    name: str | None = None
    layer: str | None = None
    file: str | None = None
    line: int | None = None


def culprit(diagnosis: Diagnosis) -> Culprit:
    cause = diagnosis.cause
    if cause is None or diagnosis.is_from_elsewhere:
        return Culprit()
    if cause.held_in:
        return Culprit("weights", cause.held_in[0])
    if cause.kind == "variable":
        return Culprit("weights", cause.name)
    if cause.kind == "batch":
        return Culprit("batch", cause.name)
    place = cause.place
    if place is None:
        return Culprit()
    origin = "optimizer" if diagnosis.suspect == RATE else "forward"
    return Culprit(
        origin="backward" if place.is_backward else origin,
        name="Const" if cause.kind == "constant" else place.op,
        layer=place.layer.name if place.layer else None,
        file=place.line.file if place.line else None,
        line=place.line.number if place.line else None,
    )


def explain(diagnosis: Diagnosis, description: Description, reading: Reading) -> Iterator[str]:
    """The lines of a finding that come from the bad step itself, and not from its history."""
    yield from _beyond_the_loss(description, reading)
    cause = diagnosis.cause
    if not np.isfinite(reading.rate) and (cause is None or cause.kind != "op"):
        return
    if cause is None or diagnosis.is_from_elsewhere:
        yield from [_symptoms(description, reading)] if len(reading.gradients) else ()
        yield from _without_a_birth(diagnosis)
        return
    if diagnosis.later_bad_calls:
        yield (
            f"Gradients were bad in {diagnosis.later_bad_calls + 1} calls since the previous "
            f"update. What follows is about the first, call {diagnosis.earlier_call}."
        )
        yield "If the program threw those gradients away, the cause is in a later call."
    elif diagnosis.earlier_call:
        kept = f", and kept in the variable '{diagnosis.carrier}'" if diagnosis.carrier else ""
        yield (
            "The gradients were already bad when they were computed, in call "
            f"{diagnosis.earlier_call} since the previous update{kept}."
        )
    has_finite_loss = description.has_loss and bool(np.isfinite(reading.loss))
    yield from _account(cause, diagnosis, has_finite_loss)
    is_harmless = np.isfinite([*reading.gradients, *reading.weights, *reading.state]).all()
    has_bad_loss = not np.isfinite(reading.loss)
    if len(reading.gradients) and is_harmless and has_bad_loss and not cause.is_overflow:
        yield "Only the loss is bad: the gradients and the weights are still finite."


def explain_without_update(diagnosis: Diagnosis) -> Iterator[str]:
    cause = diagnosis.cause
    if cause is None:
        yield from _without_a_birth(diagnosis)
        return
    account = _account(cause._replace(is_eager=False), diagnosis, has_finite_loss=False)
    yield from (line for line in account if line != _SHUFFLED)
    if cause.is_overflow:
        yield from itertools.islice(large_inputs(diagnosis.sources), 3)


def _account(cause: Cause, diagnosis: Diagnosis, has_finite_loss: bool) -> Iterator[str]:
    yield from _source(cause) if cause.is_source else _birth(cause, diagnosis.sources)
    if diagnosis.obstacle:
        yield diagnosis.obstacle
    for hint in cause.hints:
        yield from _hint(hint)
    if culprit(diagnosis).origin != "backward":
        yield from _became_nan(cause)
    if has_finite_loss:
        yield from _hidden_from_the_loss(cause)
    if not cause.is_source:
        yield from _what_was_finite(diagnosis, has_finite_loss)
        if diagnosis.is_only_under_xla:
            yield "This shows only under XLA: TensorFlow's own kernels give a finite result there."
        if diagnosis.redrawn and cause.kind == "op":
            yield "These values are from a replay that could not repeat all random draws."


def spoiled_by_optimizer(description: Description, reading: Reading) -> Iterator[str]:
    """The lines for an update that was finite, and yet left weights that are not."""
    bad = phrases.names_not_finite(description.names, reading.weights)
    names = quoted(bad)
    if description.has_other_workers:
        verb = by_number(bad)
        yield f"This worker's gradients were finite, but after the update {names} {verb} not."
        yield f"All workers' gradients are summed, so {ELSEWHERE}."
        return
    if description.is_scaled and description.replicas > 1:
        yield f"This replica's gradients were finite, but the update spoiled {names}."
        yield "The loss scaling of Keras 3 misses an overflow on any other replica."
        return
    checked = "loss and the gradients" if description.has_loss else "gradients"
    yield f"The {checked} were finite, but the optimizer's update left NaN or Inf in {names}."
    settings = [f"{name} {value:g}" for name, value in description.settings.items()]
    if description.has_rate:
        settings.insert(0, f"learning rate {reading.rate:.3g}")
    made_with = f", with {listed(settings, len(settings))}" if settings else ""
    yield f"The optimizer is {description.optimizer}{made_with}."
    if description.settings.get("epsilon") == 0:
        yield "With an epsilon of 0, it divides 0 by 0 where a gradient has only been 0."
    yield from float16_epsilon(description)
    constrained = [name for name in bad if name in description.constraints]
    if constrained:
        opening = f"The update ends with the constraint of '{constrained[0]}',"
        yield from at_code(opening, description.constraints[constrained[0]])


def huge_gradients(description: Description, reading: Reading) -> Iterator[str]:
    peak = f", where the recent peak was {reading.peak:.3g}" if reading.spikes else ""
    yield f"Their norm is {reading.norm:.3g}{peak}."
    order = np.argsort(-reading.gradients)
    shares = np.cumsum((reading.gradients[order] / reading.norm) ** 2)
    largest = order[: np.searchsorted(shares, _MOST) + 1]
    yield f"Most of that is in {quoted(description.names[index] for index in largest)}."
    if reading.is_too_large:
        clips = any("clipnorm" in name for name in description.settings)
        user = "the clipping" if clips else description.optimizer
        yield f"The square of that would overflow in {user}."


def float16_epsilon(description: Description) -> Iterator[str]:
    epsilon = description.settings.get("epsilon")
    if description.is_float16 and epsilon and epsilon < _FLOAT16_NORMAL:
        yield "The weights are float16, in which the square of a small gradient is 0."
        zero = "" if np.float16(epsilon) else ", which is 0 in float16"
        yield f"{description.optimizer} then divides by its epsilon alone: {epsilon:g}{zero}."


def large_inputs(sources: Sources) -> Iterator[str]:
    """A line for the largest value of each float input that is far from the scale of 1."""
    for name, array in list(sources.batch.items())[:100]:
        values = arrays.widened(array)
        if values.dtype.kind == "f" and values.size and np.isfinite(values).all():
            index = np.unravel_index(abs(values).argmax(), values.shape)
            if abs(values[index]) >= _LARGE:
                typical = np.median(abs(values))
                yield (
                    f"{name} reaches {values[index]:.3g}{phrases.at_index(index)}; "
                    f"the median size of its values is {typical:.3g}."
                )


def _beyond_the_loss(description: Description, reading: Reading) -> Iterator[str]:
    if not np.isfinite(reading.rate):
        sentence = f"The learning rate is {reading.rate}."
        if description.schedule:
            yield from at_code(f"{sentence} It comes from", description.schedule)
        else:
            yield sentence
    state = phrases.names_not_finite(description.state_names, reading.state)
    if state and np.isfinite(reading.loss):
        yield f"The step wrote NaN or Inf to {quoted(state)}."


def _symptoms(description: Description, reading: Reading) -> str:
    bad = phrases.names_not_finite(description.names, reading.gradients)
    loss = "" if np.isfinite(reading.loss) else f"The loss is {reading.loss}. "
    if not bad:
        return loss + "The gradients are finite."
    # Weights are listed from the input onwards, and the backward pass meets them in reverse.
    count = f"{len(bad)} of {len(description.names)} gradients are not finite"
    return f"{loss}{count}; the last is that of '{bad[-1]}'."


def _without_a_birth(diagnosis: Diagnosis) -> Iterator[str]:
    cause = diagnosis.cause
    if cause is not None:
        holder = f"the variable '{cause.name}'" if cause.kind == "variable" else cause.name
        yield f"They came from {holder}, which already held {kinds(cause.facts)}."
        yield "Watch did not see where that was computed."
        return
    if diagnosis.obstacle:
        yield diagnosis.obstacle
    if diagnosis.redrawn:
        yield from at_op("The replay could not repeat the draws of", diagnosis.redrawn)


def _source(cause: Cause) -> Iterator[str]:
    value = cause.value
    if value is None:
        rows = list(map(str, cause.table_rows))
        place = f", in its {by_number(rows, 'row', 'rows')} {listed(rows)}" if rows else ""
        yield f"The step read {kinds(cause.facts)} from the variable '{cause.name}'{place}."
        return
    found = kinds(cause.facts) + bad_places(value, is_batch=cause.kind != "variable")
    if cause.kind == "batch":
        verb = "puts" if cause.name == "class_weight" else "has"
        yield f"The batch was already bad: {cause.name} {verb} {found}."
        if value.shape[:1] == (1,):
            yield "The batch has only 1 row."
        elif value.ndim:
            yield _SHUFFLED
        if cause.is_eager:
            yield f"Watch sees only what runs under the tape, and not how {cause.name} was made."
    elif cause.kind == "variable":
        yield f"The variable '{cause.name}' already held {found} when the step began."
    elif cause.held_in and cause.place and cause.place.layer:
        layer = cause.place.layer
        found = kinds(cause.facts) + bad_places(value.squeeze(), is_batch=False)
        names = quoted(cause.held_in)
        yield f"The layer '{layer.name}' ({layer.kind}) already held {found}, in {names}."
        if layer.has_adapt:
            yield "Such a layer gets these values from `adapt`, so look at the data given to that."
    else:
        shape = f"of shape {value.shape} " if value.ndim else ""
        found = kinds(cause.facts) if cause.facts.like_a_mask else found
        sentence = f"A constant {shape}already held {found}."
        if cause.used_at:
            yield from phrases.located(f"{sentence} It is used", cause.used_at)
        else:
            yield sentence
        if cause.facts.dtype == "float16" and not cause.facts.nan:
            yield "It is a float16, in which any number beyond 65504, such as 1e9, becomes Inf."


def _birth(cause: Cause, sources: Sources) -> Iterator[str]:
    place = cause.place
    assert place is not None
    if place.is_gradient_of:
        yield from at_op("Born in the backward pass of", place)
    elif place.is_backward:
        yield from at_op("Born during the backward pass, in", place)
    else:
        yield from at_op("Born in", place)
    yield from _inputs(cause.inputs, cause.reason)
    yield from _made_from(cause.made_from)
    yield from _growth_in_a_loop(cause.sizes_in_loop)
    shapes = [array.shape for array in sources.batch.values() if array.ndim]
    batch_sizes = {shape[0] for shape in shapes}
    rows = cause.bad_rows
    if rows is not None and not rows.all() and len(rows) in batch_sizes:
        only = " only" if rows.mean() <= 0.5 else ""
        yield f"The result is bad{only} in {phrases.bad_along(rows, 0, 'row')} of {len(rows)}."
    if batch_sizes == {1} and any(len(shape) > 1 for shape in shapes):
        yield "The batch has only 1 row."
    if cause.kind == "opaque":
        yield f"What came out held {kinds(cause.facts)}. Watch could not repeat its insides."


def _inputs(inputs: Sequence[Facts], reason: str | None) -> Iterator[str]:
    ranges = [facts.range for facts in inputs if facts.range]
    if ranges and len(ranges) == len(inputs) <= phrases.MOST_LISTED:
        subject = by_number(ranges, "input was", "inputs were")
        sentence = f"Its {subject} {_ranges(ranges)}"
        if any(facts.bad for facts in inputs):
            sentence += ", apart from values that were not finite"
        yield f"{sentence}, and {reason}." if reason else f"{sentence}."
    elif reason:
        yield f"{reason[0].upper()}{reason[1:]}."


def _ranges(ranges: Sequence[tuple[float, float]]) -> str:
    """Such as "from 0 to 3 and all 2". Adding 0 turns -0 into 0."""
    ends = [(f"{low + 0:.3g}", f"{high + 0:.3g}") for low, high in ranges]
    if all(low == high for low, high in ends):
        return listed([low for low, _ in ends])
    return listed([f"all {low}" if low == high else f"from {low} to {high}" for low, high in ends])


def _made_from(made_from: Sequence[frozenset[str] | None]) -> Iterator[str]:
    for ordinal, names in zip(("first", "second", "third"), made_from):
        if names and len(names) <= 2:
            subject = by_number(made_from, "Its input", f"Its {ordinal} input")
            yield f"{subject} comes from {quoted(sorted(names))}, and not from the batch."


def _growth_in_a_loop(sizes: Sequence[float]) -> Iterator[str]:
    sizes = list(itertools.dropwhile(lambda size: not size, sizes))  # a state often starts at 0
    if len(sizes) > 2 and blowup.has_blown_up(sizes[-2], sizes[:1]):
        yield (
            f"Its largest input had grown from {sizes[0]:.3g} to {sizes[-1]:.3g} "
            f"over the last {len(sizes)} times that this step ran it."
        )


def _hint(hint: Hint) -> Iterator[str]:
    if hint.kind == types.LEAP:
        before, after = hint.figures
        yield from at_op(f"Finite values had leapt from {before:.3g} to {after:.3g} in", hint.place)
    elif hint.kind == types.TIMES_ZERO:
        yield from at_op("Those values were multiplied by a weight of 0 in", hint.place)
        yield "That does not mask them, because 0 times NaN or Inf is NaN."
    elif hint.kind == types.LOST_EPSILON:
        yield from at_op("A constant that is 0 in float16 did not keep it from 0 in", hint.place)
        yield "If that is an epsilon, it is too small: float16 rounds anything below 3e-08 to 0."
    elif hint.kind == types.EMPTY_MASK:
        yield "The divisor is the sum of a mask of 0s and 1s, and a row of it is wholly masked."
    elif hint.kind == types.OWN_SUM:
        yield "It divides values by their own sum, and a row of them sums to 0."
        if "categorical_crossentropy" in hint.place.scope:
            yield "categorical_crossentropy does that to the model's outputs, which it takes for"
            yield "probabilities. End the model with a softmax, or pass from_logits=True."
    elif hint.kind == types.DETERMINANT:
        yield "That input is a determinant, so its matrix is not positive definite."


def _became_nan(cause: Cause) -> Iterator[str]:
    place = cause.became_nan
    if place and place.is_gradient_of:
        yield from at_op("That -Inf became NaN in the backward pass of", place)
    elif place:
        yield from at_op("That -Inf became NaN in", place)
        if cause.nan_reason:
            yield f"There, {cause.nan_reason}."


def _hidden_from_the_loss(cause: Cause) -> Iterator[str]:
    if cause.dropped_by is None:
        return
    opening = "The loss stayed finite, because those values were dropped by"
    yield from at_op(opening, cause.dropped_by)
    place = cause.spoiled_gradient
    if place is None:
        yield "That is too late for the gradient, where 0 times NaN or Inf is NaN."
    elif place.is_gradient_of:
        yield from at_op("That is too late for the gradient of", place)
    else:
        yield from at_op("That is too late for the gradient, in", place)


def _what_was_finite(diagnosis: Diagnosis, has_finite_loss: bool) -> Iterator[str]:
    groups = {
        "the batch": list(diagnosis.sources.batch.values()),
        "the weights": [value for _, value in diagnosis.sources.variables.values()],
    }
    finite = [
        name
        for name, group in groups.items()
        if group and not any(arrays.not_finite(array).any() for array in group)
    ]
    if has_finite_loss and not diagnosis.earlier_call:
        finite.append("the loss")
    if finite:
        verb = "were" if finite == ["the weights"] else by_number(finite, "was", "were")
        yield f"{listed(finite).capitalize()} {verb} finite."

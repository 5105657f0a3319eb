"""Puts a diagnosis into words. Each sentence states only what was seen."""

from __future__ import annotations

import itertools
import linecache
import os
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from .._core import blowup
from .._core.findings import ELSEWHERE
from .._tf import frames, variables
from . import provenance, reasons
from .check import Reading
from .description import Code, Description
from .diagnosis import RATE, Diagnosis
from .facts import Facts, widened
from .lineage import Birth, Lineage, Place, Step, Tracker
from .phrases import (
    MOST_LISTED,
    bad_along,
    bad_places,
    by_number,
    ending_with,
    is_finite,
    kinds,
    listed,
    not_finite,
    place_of,
)

_LARGE = 100
"""Inputs are rarely meant to be larger, so beside an overflow such a batch is pointed out."""
_FLOAT16_NORMAL = 6.2e-5


class Culprit(NamedTuple):
    """As in a `Finding`."""

    origin: str = "unknown"
    name: str | None = None
    layer: str | None = None
    file: str | None = None
    line: int | None = None


def culprit(diagnosis: Diagnosis) -> Culprit:
    if diagnosis.lineage is None or diagnosis.replay is None or diagnosis.is_from_elsewhere:
        return Culprit()
    birth = diagnosis.lineage.birth
    held = _held_by(birth)
    if held or birth.kind == "variable":
        return Culprit("weights", held[0] if held else birth.name)
    if birth.kind == "batch":
        return Culprit("batch", birth.name)
    step = birth.step or diagnosis.lineage.first_use
    if step is None:
        return Culprit()
    origin = "optimizer" if diagnosis.suspect == RATE else "forward"
    origin = "backward" if step.is_backward() else origin
    step = _forward(step, diagnosis.replay.tracker)[0]
    place = step.place()
    layer = place.layers[0].name if place.layers else None
    return Culprit(
        origin, "Const" if birth.kind == "constant" else step.type, layer, *place.line or ()
    )


def explain(diagnosis: Diagnosis, description: Description, reading: Reading) -> Iterator[str]:
    """All but the history of a variable that was already bad, which the monitor knows."""
    yield from _beyond_the_loss(description, reading)
    lineage, replay = diagnosis.lineage, diagnosis.replay
    if not np.isfinite(reading.rate) and (lineage is None or lineage.birth.kind != "op"):
        return
    if lineage is None or replay is None:
        yield symptoms(description, reading)
        yield from filter(None, [diagnosis.obstacle])
        if replay and replay.redrawn:
            yield from _at("The replay could not repeat the draws of", replay.redrawn)
        return
    birth = lineage.birth
    if diagnosis.is_from_elsewhere:
        yield symptoms(description, reading)
        holder = f"the variable '{birth.name}'" if birth.kind == "variable" else birth.name
        yield f"They came from {holder}, which already held {kinds(birth.facts)}."
        yield "Watch did not see where that was computed."
        return
    if diagnosis.earlier_call:
        kept = f", and kept in the variable '{diagnosis.carrier}'" * bool(diagnosis.carrier)
        yield (
            "The gradients were already bad when they were computed, in call "
            f"{diagnosis.earlier_call} since the previous update{kept}."
        )
    if birth.kind in ("batch", "variable", "constant"):
        yield from _source(lineage)
    else:
        yield from _birth(birth, diagnosis)
    if lineage.became_nan and culprit(diagnosis).origin != "backward":
        step, reason = lineage.became_nan
        forward, is_mapped = _forward(step, replay.tracker)
        yield from _at("That -Inf became NaN in" + " the backward pass of" * is_mapped, forward)
        yield from [f"There, {reason}."] if reason and not is_mapped else []
    if description.has_loss and np.isfinite(reading.loss):
        yield from _hidden(lineage, replay.tracker)
    if birth.kind in ("op", "opaque"):
        yield from _cleared(diagnosis, description, reading)
        if replay.as_xla_does:
            yield "This shows only under XLA: TensorFlow's own kernels give a finite result there."
        if replay.redrawn and birth.kind == "op":
            yield "These values are from a replay that could not repeat all random draws."


def symptoms(description: Description, reading: Reading) -> str:
    bad = not_finite(description.names, reading.gradients)
    loss = "" if np.isfinite(reading.loss) else f"The loss is {reading.loss}. "
    if not bad:
        return loss + "The gradients are finite."
    # Weights are listed from the input onwards, and the backward pass meets them in reverse.
    count = f"{len(bad)} of {len(description.names)} gradients are not finite"
    return f"{loss}{count}; the last is that of '{bad[-1]}'."


def spoiled_by_optimizer(description: Description, reading: Reading) -> Iterator[str]:
    bad = not_finite(description.names, reading.weights)
    names = listed([f"'{name}'" for name in bad])
    if description.has_other_workers:
        verb = by_number(bad)
        yield f"This worker's gradients were finite, but after the update {names} {verb} not."
        yield f"All workers' gradients are summed, so {ELSEWHERE}."
        return
    if description.scaled and description.replicas > 1:
        yield f"This replica's gradients were finite, but the update spoiled {names}."
        yield "The loss scaling of Keras 3 misses an overflow on any other replica."
        return
    checked = "loss and the gradients" if description.has_loss else "gradients"
    yield f"The {checked} were finite, but the optimizer's update left NaN or Inf in {names}."
    rate = [f"learning rate {reading.rate:.3g}"] * description.has_rate
    settings = [f"{name} {value:g}" for name, value in description.settings.items()]
    yield f"The optimizer is {description.optimizer}" + ending_with(rate + settings)
    if description.settings.get("epsilon") == 0:
        yield "With an epsilon of 0, it divides 0 by 0 where a gradient has only been 0."
    yield from float16_epsilon(description)
    for name in [name for name in bad if name in description.constraints][:1]:
        yield from _code(
            f"The update ends with the constraint of '{name}',", description.constraints[name]
        )


def float16_epsilon(description: Description) -> Iterator[str]:
    epsilon = description.settings.get("epsilon")
    if description.is_float16 and epsilon and epsilon < _FLOAT16_NORMAL:
        yield "The weights are float16, in which the square of a small gradient is 0."
        zero = ", which is 0 in float16" * (not np.float16(epsilon))
        yield f"{description.optimizer} then divides by its epsilon alone: {epsilon:g}{zero}."


def large_inputs(diagnosis: Diagnosis) -> Iterator[str]:
    """The largest value of each float input that is far from the scale of 1."""
    for name, array in list(diagnosis.sources.batch.items())[:100]:
        values = widened(array)
        if values.dtype.kind == "f" and values.size and np.isfinite(values).all():
            index = np.unravel_index(abs(values).argmax(), values.shape)
            if abs(values[index]) >= _LARGE:
                typical = np.median(abs(values))
                yield (
                    f"{name} reaches {values[index]:.3g}{place_of(index)}; "
                    f"the median size of its values is {typical:.3g}."
                )


def overflowed(diagnosis: Diagnosis) -> bool:
    birth = diagnosis.lineage and diagnosis.lineage.birth
    if not birth or birth.kind != "op" or not birth.step or not diagnosis.replay:
        return False
    sizes = (
        abs(end) for f in diagnosis.replay.tracker.inputs_of(birth.step) for end in f.range or ()
    )
    return reasons.OVERFLOWS in (birth.reason or "") or max(sizes, default=0) > 1e15


def _beyond_the_loss(description: Description, reading: Reading) -> Iterator[str]:
    if not np.isfinite(reading.rate):
        if description.schedule:
            yield from _code(
                f"The learning rate is {reading.rate}. It comes from", description.schedule
            )
        else:
            yield f"The learning rate is {reading.rate}."
    state = not_finite(description.state_names, reading.state)
    if state and np.isfinite(reading.loss):
        names = listed([f"'{name}'" for name in state])
        yield f"The forward pass wrote NaN or Inf to {names}."


def _source(lineage: Lineage) -> Iterator[str]:
    birth = lineage.birth
    assert birth.value is not None
    found = f"{kinds(birth.facts)}{bad_places(birth.value, is_batch=birth.kind != 'variable')}"
    held = _held_by(birth)
    if birth.kind == "batch":
        yield f"The batch was already bad: {birth.name} has {found}."
        if birth.value.shape[:1] == (1,):
            yield "The batch has only 1 row."
        elif birth.value.ndim:
            yield "Rows count within this batch, so shuffled data has them elsewhere."
        if lineage.first_use and lineage.first_use.is_eager:
            yield f"Watch sees only what runs under the tape, and not how {birth.name} was made."
    elif birth.kind == "variable":
        yield f"The variable '{birth.name}' already held {found} when the step began."
    elif held and birth.step:
        layer = birth.step.place().layers[0]
        found = f"{kinds(birth.facts)}{bad_places(birth.value.squeeze(), is_batch=False)}"
        names = listed([f"'{name}'" for name in held])
        yield f"The layer '{layer.name}' ({layer.kind.__name__}) already held {found}, in {names}."
        if hasattr(layer.kind, "adapt"):
            yield "Such a layer gets these values from `adapt`, so look at the data given to that."
    else:
        is_named = birth.step and (birth.step.type == "Const" or not lineage.first_use)
        step = birth.step if is_named else lineage.first_use
        shape = f"of shape {birth.value.shape} " * bool(birth.value.ndim)
        found = kinds(birth.facts) if birth.facts.like_a_mask else found
        sentence = f"A constant {shape}already held {found}"
        yield from _located(sentence + ". It is used", step.place()) if step else [sentence + "."]
        if birth.facts.dtype.name == "float16" and not birth.facts.nan:
            yield "It is a float16, in which any number beyond 65504, such as 1e9, becomes Inf."


def _held_by(birth: Birth) -> list[str]:
    """The bad variables of the layer around a constant, if it is a copy of one of them."""
    if birth.kind != "constant" or birth.step is None or birth.value is None:
        return []
    layers = birth.step.place().layers
    state = provenance.state_of_call(layers[0]) if layers else []
    values = {variables.name_of(each): widened(each.numpy()).ravel() for each in state}
    bad = {name: ~np.isfinite(value) for name, value in values.items() if value.dtype.kind == "f"}
    pattern = ~np.isfinite(widened(birth.value)).ravel()
    return [name for name, each in bad.items() if np.array_equal(each, pattern)]


def _birth(birth: Birth, diagnosis: Diagnosis) -> Iterator[str]:
    assert birth.step is not None and diagnosis.replay is not None
    tracker = diagnosis.replay.tracker
    step, is_mapped = _forward(birth.step, tracker)
    if is_mapped:
        is_same_run = tracker.forward_of(birth.step)[1]  # type: ignore[index]
        yield from _at("Born in the backward pass of", step, with_nesting=is_same_run)
        inputs = tracker.inputs_of(step) if is_same_run else []
        reason = reasons.backward(step.type, inputs, birth.facts) if inputs else None
        reason = reason or (tracker.births[step].reason if step in tracker.births else None)
    else:
        yield from _at(
            "Born during the backward pass, in" if step.is_backward() else "Born in", step
        )
        inputs, reason = tracker.inputs_of(step), birth.reason
    yield from _inputs(inputs, reason)
    if not is_mapped:
        yield from _made_from(birth)
        yield from _growth_in_a_loop(birth, tracker)
    rows, batch = birth.bad_rows, diagnosis.sources.batch.values()
    if rows is not None and not rows.all() and any(x.shape[:1] == rows.shape for x in batch):
        yield f"The result is bad only in {bad_along(rows, 0, 'row')} of {len(rows)}."
    if {x.shape[0] for x in batch if x.ndim} == {1} and any(x.ndim > 1 for x in batch):
        yield "The batch has only 1 row."
    if birth.kind == "opaque":
        yield f"What came out held {kinds(birth.facts)}. Watch could not repeat its insides."


def _made_from(birth: Birth) -> Iterator[str]:
    for which, names in zip(("first ", "second ", "third "), birth.made_from):
        if names and len(names) <= 2:
            subject = f"Its {which * (len(birth.made_from) > 1)}input"
            quoted = listed([f"'{name}'" for name in sorted(names)])
            yield f"{subject} comes from {quoted}, and not from the batch."


def _growth_in_a_loop(birth: Birth, tracker: Tracker) -> Iterator[str]:
    assert birth.step is not None
    runs = [inputs for _, inputs in tracker.runs[birth.step.op][: birth.step.run + 1]]
    inputs = [[max(map(abs, (f and f.range) or [0])) for f in each] for each in zip(*runs)]
    sizes = max(inputs, key=lambda each: each[-1], default=[])
    sizes = list(itertools.dropwhile(lambda size: not size, sizes))  # a state often starts at 0
    is_gradual = len(sizes) > 2 and blowup.has_blown_up(sizes[-2], sizes[:1])
    if is_gradual and reasons.OVERFLOWS in (birth.reason or ""):
        yield (
            f"Its largest input had grown from {sizes[0]:.3g} to {sizes[-1]:.3g} "
            f"over the last {len(sizes)} times that this step ran it."
        )


def _inputs(inputs: Sequence[Facts], reason: str | None) -> Iterator[str]:
    spans = [facts.range for facts in inputs if facts.range]
    if spans and len(spans) == len(inputs) <= MOST_LISTED:
        parts = [_span(f"{low + 0:.3g}", f"{high + 0:.3g}") for low, high in spans]
        is_mixed = len({part.startswith("from") for part in parts}) > 1
        ranges = listed([x if x[0] == "f" else f"all {x}" for x in parts] if is_mixed else parts)
        ranges += ", apart from values that were not finite" * any(f.bad for f in inputs)
        subject = by_number(spans, "input was", "inputs were")
        yield f"Its {subject} {ranges}" + (f", and {reason}." if reason else ".")
    elif reason:
        yield f"{reason[0].upper()}{reason[1:]}."


def _span(low: str, high: str) -> str:
    return low if low == high else f"from {low} to {high}"


def _hidden(lineage: Lineage, tracker: Tracker) -> Iterator[str]:
    """Why the loss was finite, if the forward pass had already met the bad values."""
    birth = lineage.birth
    if birth.step is not None and birth.step.is_backward():
        birth = tracker.births.get(_forward(birth.step, tracker)[0], birth)
    elif lineage.in_backward is None:
        return
    if birth.dropped_by is None or not birth.dropped_by.type.startswith(reasons.DROPS_VALUES):
        return
    yield from _at("The loss stayed finite, because those values were dropped by", birth.dropped_by)
    if birth is not lineage.birth or lineage.in_backward is None:
        yield "That is too late for the gradient, where 0 times NaN or Inf is NaN."
        return
    step, is_mapped = _forward(lineage.in_backward, tracker)
    yield from _at("That is too late for the gradient" + (" of" if is_mapped else ", in"), step)


def _cleared(diagnosis: Diagnosis, description: Description, reading: Reading) -> Iterator[str]:
    groups = {
        "the batch": list(diagnosis.sources.batch.values()),
        "the weights": [value for _, value in diagnosis.sources.variables.values()],
    }
    finite = [name for name, group in groups.items() if group and all(map(is_finite, group))]
    if description.has_loss and np.isfinite(reading.loss) and not diagnosis.earlier_call:
        finite.append("the loss")
    if finite:
        verb = "were" if finite == ["the weights"] else by_number(finite, "was", "were")
        yield f"{listed(finite).capitalize()} {verb} finite."


def _forward(step: Step, tracker: Tracker) -> tuple[Step, bool]:
    """The forward op of a backward `step` if that is known, and whether it is."""
    found = tracker.forward_of(step) if step.is_backward() else None
    return (found[0], True) if found else (step, False)


def _at(opening: str, step: Step, with_nesting: bool = True) -> Iterator[str]:
    place = step.place() if with_nesting else step.place()._replace(nesting=())
    name = reasons.PLAIN_NAMES.get(step.type, step.type)
    layer = _stock_layer(place)
    if layer is None:
        return _located(f"{opening} {name},", place)
    subject = f"{opening} layer '{layer.name}' ({layer.kind.__name__}), in its op {name},"
    return _located(subject, place._replace(layers=(), scope=""), is_caller=True)


def _located(opening: str, place: Place, is_caller: bool = False) -> Iterator[str]:
    around = [f"layer '{place.layers[0].name}'"] if place.layers else []
    around += [f"scope '{place.scope}'"] if place.scope and not around else []
    parts = [f"in {each}," for each in (*dict.fromkeys(place.nesting), *around)]
    sentence = " ".join([opening, *parts]).rstrip(",")
    yield sentence + ("." if place.line is None else ", reached from:" if is_caller else ":")
    yield from _quoted(place.line)


def _stock_layer(place: Place) -> provenance.LayerCall | None:
    """The layer of Keras that the user put there, if the op is not from the user's own code."""
    found = None
    for call in place.layers:
        is_keras = call.kind.__module__.split(".")[0] in ("keras", "tf_keras", "tensorflow")
        is_model = hasattr(call.kind, "fit")
        if not is_keras or is_model or frames.user_frame(call.stack) != place.line:
            break
        found = call
    return found


def _code(opening: str, code: Code) -> Iterator[str]:
    yield f"{opening} {code.name}{':' if code.line else '.'}"
    yield from _quoted(code.line)


def _quoted(line: frames.Line | None) -> Iterator[str]:
    if line:
        text = linecache.getline(*line).strip()
        yield f"  {os.path.basename(line.file)}:{line.number}  {text}".rstrip()

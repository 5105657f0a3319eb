"""Follows `GradientTape`. An eager tape is recorded, and its gradients wait for their update."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from .. import _tf
from .._core import options
from .._tf import frames, graphs, single_ops, tf, variables
from .._tf.types import Tensor
from .._tf.variables import Handle, Variable
from . import by_hand, check, diagnosis, lineage, provenance, resources
from .diagnosis import Diagnosis, Sources
from .facts import describe
from .provenance import Differentiation, quietly
from .recording import Recording
from .replay import Replay

_MOST_WAITING = 8


class Gradients(NamedTuple):
    """What is known of the gradients that eager tapes have computed since the last update."""

    loss: Tensor | None
    """The last tape's, as a scalar."""
    state: list[tuple[str, Tensor]]
    """As in an `Update`."""
    earlier_state: list[tuple[Handle, Tensor]]
    """The layers' state from before the forward pass."""
    diagnose: Callable[[], Diagnosis] | None
    """For the first tape that was not finite."""
    calls: int
    bad_call: int
    bad_reading: check.Reading | None = None
    """Of that first tape, in case no optimizer takes its gradients."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Recording] = []
        """One for each tape that is open. Nested tapes share theirs."""
        self.waiting: dict[frozenset[int], Gradients] = {}
        """By the `id`s of their weights."""


_thread = _Thread()


def enter(stock: Callable[..., Any], tape: Any) -> Any:
    result = stock(tape)
    if tf.executing_eagerly() and options.current().watch:
        with quietly("left a tape unrecorded"):
            known = vars(tape).get("_safesummary_recording")
            _open(tape, _thread.open[-1] if _thread.open else known or _new_recording())
    return result


def leave(stock: Callable[..., Any], tape: Any, *args: Any) -> Any:
    if vars(tape).pop("_safesummary_is_open", False):
        _close()
    return stock(tape, *args)


def gradient(
    stock: Callable[..., Any], tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    if not tf.executing_eagerly():
        with provenance.span(provenance.BACKWARD, True):
            gradients = stock(tape, target, sources, *args, **kwargs)
        return provenance.note_gradients(target, sources, gradients)
    recording = vars(tape).get("_safesummary_recording")
    if recording is None or (_thread.open and _thread.open[-1] is not recording):
        return stock(tape, target, sources, *args, **kwargs)
    was_backward, recording.is_backward = recording.is_backward, True
    _listen(recording)
    try:
        gradients = stock(tape, target, sources, *args, **kwargs)
    finally:
        recording.is_backward = was_backward
        _close()
    if not getattr(tape, "_persistent", False):
        del tape._safesummary_recording  # or the update would have to copy each weight it read
    with quietly("left the loss unchecked"), _tf.unobserved():
        found = provenance.differentiation(target, sources, gradients)
        if found.weights and all(map(provenance.is_variable, found.weights)):
            _hold(recording, found, tape.watched_variables())
    return gradients


def take(weights: Sequence[Variable]) -> Gradients | None:
    """What this thread's tapes have computed for these weights."""
    wanted = {id(variables.unwrapped(each)) for each in weights}
    keys = [key for key in _thread.waiting if not wanted.isdisjoint(key)]
    found = [_thread.waiting.pop(key) for key in keys]
    return next((each for each in found if each.diagnose), found[-1] if found else None)


def _new_recording() -> Recording:
    recording = Recording()
    if options.current().bad_update != "apply":  # a nested function does not show what it reads
        for handle in filter(
            graphs.is_eager, map(variables.local_handle, provenance.layer_state())
        ):
            recording.first_reads[id(handle)] = variables.read(handle)
    return recording


def _open(tape: Any, recording: Recording) -> None:
    _listen(recording)
    tape._safesummary_recording, tape._safesummary_is_open = recording, True


def _listen(recording: Recording) -> None:
    if not _thread.open:
        single_ops.listen(recording)
    _thread.open.append(recording)


def _close() -> None:
    recording = _thread.open.pop()
    if not _thread.open:
        single_ops.stop_listening(recording)


def _hold(recording: Recording, found: Differentiation, watched: Sequence[Variable]) -> None:
    written, earlier = _state(recording)
    loss = None if found.loss is None else tf.reduce_sum(tf.stop_gradient(found.loss))

    kinds = [diagnosis.LOSS] * (loss is not None) + [diagnosis.STATE] * len(written)
    checked = [found.loss] * (loss is not None) + [value for _, value in written]
    kinds, checked = kinds + [diagnosis.GRADIENT] * len(found.gradients), checked + found.gradients
    squares = check.half_squares(checked)
    suspects = [pair for pair, size in zip(zip(kinds, checked), squares) if not np.isfinite(size)]
    diagnose = _diagnoser(recording, suspects, [*watched, *found.weights]) if suspects else None

    provenance.running.batch = None
    key = frozenset(id(variables.unwrapped(each)) for each in found.weights)
    before = _thread.waiting.pop(key, Gradients(None, [], [], None, 0, 0))
    calls, by_hand.seen.gradients = before.calls + 1, True
    update = check.Update(found.weights, found.gradients, [None] * len(found.weights), loss)
    reading = None
    if before.diagnose and before.bad_reading:
        reading = before.bad_reading
        if not np.isfinite(check.weight_squares(update.weights, update.rows)).all():
            by_hand.announce(by_hand.describe_gradients(update), reading, before.diagnose)
    elif diagnose:
        judgement = check.judge(update, check.Memory(before.calls), "apply")
        reading = check.Reading.parse(check.conclude(update, judgement), len(update.weights))
    if before.diagnose and any(map(_is_bad, (value for _, value in before.state))):
        written, earlier = before.state, before.earlier_state
    bad = (before.diagnose, calls, before.bad_call) if before.diagnose else (diagnose, calls, calls)
    _thread.waiting[key] = Gradients(loss, written, earlier, *bad, reading)
    for stale in list(_thread.waiting)[:-_MOST_WAITING]:
        del _thread.waiting[stale]


def _state(recording: Recording) -> tuple[list[tuple[str, Tensor]], list[tuple[Handle, Tensor]]]:
    """The `state` and the `earlier_state` of its `Gradients`."""
    if not recording.written and options.current().bad_update == "apply":
        return [], []
    used = {id(each): each for each in recording.outside.values() if each.dtype == tf.resource}
    used.update(recording.written)
    names, first = _layer_state(used), recording.first_reads
    written = [(names[key], variables.read(used[key])) for key in recording.written if key in names]
    floats = [(name, value) for name, value in written if value.dtype.is_floating]
    return floats, [(used[key], first[key]) for key in names if key in first]


def _layer_state(handles: dict[int, Handle]) -> dict[int, str]:
    named = (
        (key, each)
        for each in provenance.layer_state()
        for key in map(id, variables.handles_of(each))
    )
    return {key: variables.name_of(each) for key, each in named if key in handles}


def _is_bad(tensor: Tensor) -> bool:
    facts = describe(tensor)
    return facts is not None and facts.bad


def _diagnoser(
    recording: Recording, suspects: list[tuple[str, Tensor]], known: list[Variable]
) -> Callable[[], Diagnosis]:
    """Takes now what will have changed or gone by the time of the update."""
    if recording.problem:
        return lambda: Diagnosis(obstacle=f"The step could not be run again: {recording.problem}.")
    names = provenance.variable_names(known, ())
    handles = {id(h): h for h in recording.outside.values() if variables.spec(h)}
    handles.update((id(h), h) for h in map(variables.local_handle, known))
    held = {
        key: (names.get(key, "Variable"), recording.first_reads.get(key, variables.read(handle)))
        for key, handle in handles.items()
    }
    arguments = _arguments(recording)
    wanted = [(kind, single_ops.number(x)) for kind, x in suspects if kind != diagnosis.STATE]
    if any(kind == diagnosis.STATE for kind, _ in suspects):
        wanted += [(diagnosis.STATE, key) for key in recording.assigned]

    def diagnose() -> Diagnosis:
        batch = {
            n: np.asarray(x) for name, part in arguments.items() for n, x in _arrays(name, part)
        }
        inputs = diagnosis.as_arrays(arguments, np.asarray)
        weights = {
            key: (name, np.asarray(value)) for key, (name, value) in reversed(list(held.items()))
        }
        replay, source = Replay(), functools.partial(_source, held=held, batch=batch)
        with _tf.unobserved():
            values = recording.run_again(replay, source, [key for _, key in wanted])
        replayed = ((kind, values.get(key)) for kind, key in wanted)
        return diagnosis.conclude(Sources(inputs, batch, weights), replay, replayed)

    return diagnose


def _source(
    tensor: Tensor, held: dict[int, tuple[str, Tensor]], batch: dict[str, np.ndarray]
) -> lineage.Value:
    if id(tensor) in held:
        name, value = held[id(tensor)]
        return lineage.Value(resources.Cell(lineage.source(value, "variable", name), name))
    if not _is_bad(tensor):
        return lineage.source(tensor, "constant")
    for kind, named in (("batch", batch.items()), ("variable", held.values())):
        for name, value in named:
            if _is_same(value, tensor):
                return lineage.source(tensor, kind, name)
    return lineage.source(tensor, "constant")


def _arguments(recording: Recording) -> dict[str, Any]:
    """By name, the user's local variables that the tape's ops took as inputs."""
    tensors = [each for each in recording.outside.values() if each.shape.rank]
    found: dict[str, Any] = {}
    given = {name: part for name, part in provenance.running.batch or () if part is not None}
    if any(leaf is tensor for leaf in tf.nest.flatten(given) for tensor in tensors):
        return given
    for names in frames.user_locals():
        for name, value in names.items():
            arrays = [array for _, array in _arrays(name, value)]
            is_known = all(any(a is b for b in tf.nest.flatten(found)) for a in arrays)
            if not is_known and any(_is_same(a, tensor) for a in arrays for tensor in tensors):
                found.setdefault(name, value)
        if found:
            break
    return found


def _arrays(name: str, structure: Any) -> Iterator[tuple[str, Any]]:
    is_small = not isinstance(structure, (list, tuple, dict)) or len(structure) < 1000
    for path, leaf in provenance.leaves(name, structure, depth=3) if is_small else ():
        if isinstance(leaf, (np.ndarray, tf.Tensor)) and leaf.dtype not in (
            tf.resource,
            tf.variant,
        ):
            yield path, leaf


def _is_same(array: Any, tensor: Tensor) -> bool:
    """Whether `tensor` is `array`, or a conversion of it to another type of number."""
    if array is tensor or tuple(array.shape) != tuple(tensor.shape):
        return array is tensor
    first, second = np.asarray(array), np.asarray(tensor)
    if first.dtype.kind not in "fiub" or second.dtype.kind not in "fiub":
        return False
    with np.errstate(all="ignore"):
        first = first.astype(second.dtype)
    return bool(((first == second) | (first != first) & (second != second)).all())

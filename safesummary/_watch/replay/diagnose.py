"""Replays a bad step, and gives a `Diagnosis` that no longer refers to TensorFlow or the model."""

from __future__ import annotations

import gc
import math
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from ..._tf import devices, eagerly, tf, without_op_callbacks
from ..._tf.training import graphs, single_ops
from ..._tf.training.variables import Variable
from ..._tf.types import Tensor
from ..decide import arrays
from ..types import GRADIENT, PREDICTION, STATE, Cause, Diagnosis, Sources
from . import budget, causes, lineage
from .graph import OUT_OF_MEMORY, Replay
from .plan import ITERATORS, ReplayPlan
from .recording import Recording
from .tape import TapedStep
from .values import Value

Diagnose = Callable[[], Diagnosis]
"""A replay that is ready to be run, if its update turns out to need a finding."""


UNSEEN = Diagnosis(
    obstacle="They were already so when the optimizer got them, and watch did not see them made.",
    is_from_elsewhere=True,
)


class Suspect(NamedTuple):
    """A checked tensor that was not finite. `kind` is as a `Diagnosis` has it in `suspect`."""

    kind: str
    tensor: Tensor


def of_graph(
    plan: ReplayPlan, suspects: Sequence[Suspect], given: Mapping[str, np.ndarray], device: str
) -> Diagnosis:
    """Replays a traced step on `device`, or on the host if that device lacks the memory.

    `given` is as for `Replay.run_plan`.
    """
    sources = _sources(plan, given)
    if not suspects:
        return Diagnosis(sources=sources)
    is_captured = (x.op.type == "Placeholder" and x.name not in given for _, x in suspects)
    if all(is_captured):  # by a branch or a function, from the graph around it
        return UNSEEN
    # The backward pass may have spoiled many gradients, and the earliest is closest to the cause.
    ordered = sorted(suspects, key=_order_in_the_graph)

    def replay_on(where: str) -> Diagnosis:
        for as_xla_does in (False, True) if plan.compiled else (False,):
            replay = Replay(plan.compiled, as_xla_does, _most_ops(sources))
            with eagerly(), without_op_callbacks(), tf.device(None), tf.device(where):
                values = replay.run_plan(plan, given, [tensor for _, tensor in ordered])
                replayed = ((kind, values.get(tensor.name)) for kind, tensor in ordered)
                diagnosis = _from_replay(sources, replay, replayed)
            if diagnosis.cause or replay.problem:
                break
        return diagnosis

    return _within_memory(replay_on, device, sources)


def of_tape(recording: Recording, suspects: Sequence[Suspect], known: list[Variable]) -> Diagnose:
    """Prepares the replay of an eager step. `known` are variables that it may have used."""
    recording.keep_borrowed()
    if recording.problem:
        return lambda: _not_run(Sources(), recording.problem)
    step = TapedStep(recording, known)
    wanted = []
    for kind, tensor in suspects:  # state is read back after the tape, so it is found by its writes
        keys = recording.assigned if kind == STATE else [single_ops.number(tensor)]
        wanted += [(kind, key) for key in keys]

    def diagnose() -> Diagnosis:
        sources = step.sources()

        def replay_on(where: str) -> Diagnosis:
            replay = Replay(most_ops=_most_ops(sources))
            with eagerly(), without_op_callbacks(), tf.device(where):
                values = step.run(replay, [key for _, key in wanted])
                return _from_replay(sources, replay, ((k, values.get(key)) for k, key in wanted))

        return _within_memory(replay_on, "", sources)

    return diagnose


def _order_in_the_graph(suspect: Suspect) -> int:
    return graphs.index_of(suspect.tensor.op) if suspect.kind == GRADIENT else -1


def _within_memory(
    replay_on: Callable[[str], Diagnosis], device: str, sources: Sources
) -> Diagnosis:
    """A replay keeps what XLA would fuse, so it may not fit where the step did."""
    for where in [device, devices.HOST] if devices.is_gpu(device) else [device]:
        try:
            return replay_on(where)
        except budget.Spent as reason:
            return _cut_short(sources, str(reason))
        except OUT_OF_MEMORY:
            pass
        gc.collect()  # the error's frames hold the tensors, and the next step needs their room
    return _not_run(sources, "there was not enough memory")


def _most_ops(sources: Sources) -> float:
    return budget.OPS_FOR_A_BAD_BATCH if _nan_in_the_batch(sources) else math.inf


def _nan_in_the_batch(sources: Sources) -> Cause | None:
    for name, value in sources.batch.items():
        if arrays.not_finite(value).any():
            facts = arrays.facts_of(arrays.widened(value))
            if facts.nan:
                return Cause("batch", facts, name=name, value=value)
    return None


def _cut_short(sources: Sources, reason: str | None) -> Diagnosis:
    cause = _nan_in_the_batch(sources)
    if cause is None:
        return _not_run(sources, reason)
    why = f": {reason}" if reason else ""
    obstacle = f"The step was not run again to confirm that as the cause{why}."
    return Diagnosis(cause, sources, obstacle=obstacle)


def _not_run(sources: Sources, problem: str | None) -> Diagnosis:
    why = f": {problem}" if problem else ""
    return Diagnosis(sources=sources, obstacle=f"The step could not be run again{why}.")


def _from_replay(
    sources: Sources, replay: Replay, replayed: Iterable[tuple[str, Value | None]]
) -> Diagnosis:
    """`replayed` has the kind of each suspect and its value in the replay, earliest first."""
    obstacle = "Run again op by op, the step was finite, so the op cannot be named."
    if replay.as_xla_does:
        obstacle += " It may be finite with jit_compile=False too."
    redrawn = causes.place_of(replay.redrawn) if replay.redrawn else None
    diagnosis = Diagnosis(sources=sources, obstacle=obstacle)
    for kind, value in replayed:
        is_meant = kind == PREDICTION and value and value.facts and not value.facts.nan
        if value and value.lineage and not is_meant:
            is_given = value.lineage.birth.cause.kind in ("batch", "variable")
            return Diagnosis(
                cause=causes.of(value.lineage, replay.tracker),
                sources=sources,
                suspect=kind,
                is_from_elsewhere=is_given and kind == GRADIENT and not value.lineage.in_backward,
                redrawn=redrawn,
                is_only_under_xla=replay.as_xla_does,
            )
        if value is None or value.tensor is None:
            diagnosis = _cut_short(sources, replay.problem)
    return diagnosis._replace(redrawn=redrawn)


def _sources(plan: ReplayPlan, given: Mapping[str, np.ndarray]) -> Sources:
    held = [source for source in plan.sources if source.key in given]
    variables = {
        source.identity: (source.variable, given[source.key])
        for source in reversed(held)
        if source.variable and source.is_whole
    }
    if plan.input_names:
        batch = {name: given[key] for key, name in plan.input_names.items() if key in given}
        inputs = lineage.as_arrays(plan.batch, lambda tensor: given.get(tensor.name))
        return Sources(inputs, batch, variables)
    drawn = (*ITERATORS, "Placeholder")
    keys = [source.key for source in held if source.tensor.op.type.startswith(drawn)]
    batch = {key: given[key] for key in keys if given[key].dtype != object}
    return Sources(dict(batch), batch, variables)

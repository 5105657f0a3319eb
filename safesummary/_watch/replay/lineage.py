"""Follows NaN and Inf forward through a replay, so that each bad value knows where it was born."""

from __future__ import annotations

import collections
from typing import Any, Callable, Hashable, Sequence

import numpy as np

from ..._tf import tf
from ..._tf.types import Tensor
from ..decide import arrays, reasons
from ..types import Cause, Facts
from . import clues
from .values import Birth, Clue, Lineage, OpRun, Value

_MAKES_NO_USE = frozenset({"ZerosLike", "OnesLike"})


def as_array(value: Tensor | np.ndarray) -> np.ndarray:
    """`np.asarray` alone fails on a scalar tensor of bfloat16."""
    if isinstance(value, np.ndarray):
        return value
    return np.asarray(value if value.shape.rank else value.numpy())


def as_arrays(batch: Any, value_of: Callable[[Tensor], np.ndarray | None]) -> Any:
    """A batch in NumPy. A sparse or ragged tensor becomes its parts, and what is no data, None."""

    def convert(leaf: object) -> object:
        if isinstance(leaf, tf.Tensor):
            return value_of(leaf)
        if isinstance(leaf, (tf.SparseTensor, tf.RaggedTensor)):
            return list(map(value_of, tf.nest.flatten(leaf, expand_composites=True)))
        return leaf if isinstance(leaf, (np.ndarray, int, float, str)) else None

    return tf.nest.map_structure(convert, batch)


def facts_of(tensor: Tensor) -> Facts | None:
    """None for anything but a tensor of floats or complex numbers."""
    if isinstance(tensor, tf.Tensor) and (tensor.dtype.is_floating or tensor.dtype.is_complex):
        return arrays.facts_of(as_array(tensor), float(tensor.dtype.real_dtype.max))
    return None


def is_bad(tensor: Tensor) -> bool:
    facts = facts_of(tensor)
    return facts is not None and facts.bad


def source(tensor: Tensor, kind: str, name: str = "", run: OpRun | None = None) -> Value:
    """The value of a tensor that the step started from. `kind` is as in a `Cause`."""
    facts = facts_of(tensor)
    made_from = None
    if kind == "variable":
        made_from = frozenset([name])
    elif kind == "constant" and (facts is None or facts.size == 1):  # a larger one may be data
        made_from = frozenset()
    if facts is None or not facts.bad:
        return Value(tensor, facts, None, made_from)
    birth = Birth(Cause(kind, facts, name=name, value=as_array(tensor).copy()), run)
    return Value(tensor, facts, Lineage(birth), made_from)


def rows_of_table(rows: Tensor | None, name: str, indices: Tensor | None) -> Value:
    """The value of what an op has gathered from a variable that is too large to keep."""
    value = source(rows, "variable", name)
    if value.lineage:
        birth = value.lineage.birth
        bad = arrays.not_finite(as_array(rows))
        birth.cause = birth.cause._replace(value=None)
        if indices is not None and bad.shape[: indices.shape.rank] == tuple(indices.shape):
            is_bad = bad.reshape(*indices.shape, -1).any(-1)
            table_rows = np.unique(as_array(indices)[is_bad]).tolist()
            birth.cause = birth.cause._replace(table_rows=table_rows)
    return value._replace(made_from=None)


class Tracker:
    """Gives each result of a replay its lineage, and remembers the runs of each op."""

    def __init__(self) -> None:
        self.births: dict[OpRun, Birth] = {}
        self._runs: dict[Hashable, list[tuple[OpRun, list[Facts | None]]]]
        self._runs = collections.defaultdict(list)
        """For each op, each of its runs with the facts of what went in."""
        self.clues: dict[OpRun, list[Clue]] = {}
        """Those that the inputs of a run came with."""

    def follow(
        self,
        run: OpRun,
        inputs: Sequence[Value],
        outputs: Sequence[Tensor],
        again: Callable[[list[Tensor]], Sequence[Tensor]] | None,
    ) -> list[Value]:
        """Gives `outputs` their lineage. `again` runs the op on other inputs, if it can be."""
        run.turn = len(self._runs[run.op])
        self._runs[run.op].append((run, [value.facts for value in inputs]))
        spoiled = sorted((x for x in inputs if x.lineage), key=_blame_rank, reverse=True)
        made_from = None if again is None or "Random" in run.type else _made_from(inputs)
        if any(value.clue for value in inputs):
            self.clues[run] = clues.of_inputs(run.type, inputs)
        results = []
        for index, tensor in enumerate(outputs):
            facts = facts_of(tensor)
            lineage = None
            is_at_limit = facts is not None and facts.magnitude >= facts.largest
            if facts is not None and facts.bad:
                parent = _cause(inputs, spoiled, again, index)
                if parent is None:
                    kind = "opaque" if again is None else "op"
                    lineage = Lineage(self._give_birth(run, kind, inputs, tensor, facts))
                else:
                    lineage = _descend(parent, run, inputs, facts)
            elif spoiled and (tensor.dtype == tf.variant or is_at_limit):
                lineage = spoiled[0].lineage  # MaxPool gives the lowest float for a window of NaN
            elif facts is not None and run.type not in _MAKES_NO_USE and not index:
                _note_dropped(run, spoiled)
            clue = clues.of_result(run, inputs, facts) if facts and not facts.bad else None
            results.append(Value(tensor, facts, lineage, made_from, clue))
        return results

    def inputs_of(self, run: OpRun) -> list[Facts]:
        """The facts of its float inputs."""
        return list(filter(None, self._runs[run.op][run.turn][1]))

    def input_sizes(self, run: OpRun) -> list[float]:
        """The magnitude of its largest input, in each run of its op up to this one."""
        turns = [inputs for _, inputs in self._runs[run.op][: run.turn + 1]]
        by_input = [[facts.magnitude if facts else 0 for facts in over] for over in zip(*turns)]
        return max(by_input, key=lambda sizes: sizes[-1], default=[])

    def forward_of(self, run: OpRun) -> tuple[OpRun, bool] | None:
        """The run that a backward `run` differentiates, and whether it is surely that very run.

        The backward pass goes through the turns of a loop in reverse.
        """
        runs = self._runs.get(run.forward_op()) if run.is_backward() else None
        if not runs:
            return None
        if len(runs) == len(self._runs[run.op]):
            return runs[-1 - run.turn][0], True
        return runs[0][0], len(runs) == 1

    def _give_birth(
        self, run: OpRun, kind: str, inputs: Sequence[Value], result: Tensor, facts: Facts
    ) -> Birth:
        bad = arrays.not_finite(as_array(result))
        cause = Cause(
            kind,
            facts,
            reason=_reason(run, inputs, facts) if kind == "op" else None,
            made_from=[value.made_from for value in inputs if value.facts],
            bad_rows=np.asarray(bad.reshape(len(bad), -1).any(1)) if bad.ndim else None,
        )
        self.births[run] = Birth(cause, run)
        return self.births[run]


def _made_from(inputs: Sequence[Value]) -> frozenset[str] | None:
    known = [value.made_from for value in inputs if value.made_from is not None]
    return frozenset().union(*known) if len(known) == len(inputs) else None


def _descend(parent: Lineage, run: OpRun, inputs: Sequence[Value], facts: Facts) -> Lineage:
    """The lineage of a result of `run` that an input with the lineage `parent` has spoiled."""
    birth, first_use, became_nan, in_backward, times_zero = parent
    if run.is_backward():
        in_backward = in_backward or run
    else:  # whatever dropped the bad values, they have got past it on another path
        birth.dropped_by = None
        times_zero = times_zero or (run if clues.is_times_zero(run, inputs) else None)
    if facts.nan and birth.may_be_a_mask and not became_nan:
        became_nan = run, _reason(run, inputs, facts)
    return Lineage(birth, first_use or run, became_nan, in_backward, times_zero)


def _reason(run: OpRun, inputs: Sequence[Value], result: Facts) -> str | None:
    tensors = [value.tensor for value in inputs]
    if all(
        isinstance(tensor, tf.Tensor) and tensor.dtype.is_numpy_compatible for tensor in tensors
    ):
        return reasons.forward(run.type, list(map(as_array, tensors)), result)
    return None


def _cause(
    inputs: Sequence[Value],
    spoiled: list[Value],
    again: Callable[[list[Tensor]], Sequence[Tensor]] | None,
    output: int,
) -> Lineage | None:
    """The lineage of the input that spoiled this `output`, or None if the op itself is at fault.

    Where that is in doubt, the op is run again with ones in the place of the other bad values. So
    a mask of -Inf that did no harm is passed over, and so is a NaN that was never selected.
    """
    lineages = [value.lineage for value in spoiled if value.lineage]
    if not spoiled or again is None or any(value.facts is None for value in spoiled):
        return next(iter(lineages), None)

    def is_bad_with_only(kept: Birth | None) -> bool:
        tensors = [
            _mended(tensor) if lineage and lineage.birth is not kept else tensor
            for tensor, _, lineage, *_ in inputs
        ]
        return is_bad(again(tensors)[output])

    births = {lineage.birth for lineage in lineages}
    are_masks = all(value.facts and value.facts.like_a_mask for value in spoiled)
    if are_masks and all(birth.may_be_a_mask for birth in births) and is_bad_with_only(None):
        return None
    if len(births) == 1:
        return lineages[0]
    return next((lineage for lineage in lineages if is_bad_with_only(lineage.birth)), lineages[0])


def _mended(tensor: Tensor) -> Tensor:
    return tf.where(arrays.not_finite(as_array(tensor)), tf.ones_like(tensor), tensor)


def _note_dropped(run: OpRun, spoiled: list[Value]) -> None:
    for birth in (value.lineage.birth for value in spoiled if value.lineage and value.facts):
        is_clearer = birth.dropped_by is None or not birth.dropped_by.type.startswith("Select")
        if is_clearer and not run.is_backward():
            birth.dropped_by = run


def _blame_rank(value: Value) -> tuple[bool, ...]:
    """Orders bad inputs by how likely each is to blame. A constant -Inf is probably meant."""
    assert value.lineage is not None
    cause = value.lineage.birth.cause
    facts = value.facts or cause.facts
    return facts.nan, facts.posinf, cause.kind != "constant"

"""Runs a traced step again, one op at a time, going into its loops, branches and functions."""

from __future__ import annotations

import functools
import math
import re
from typing import Callable, Mapping, NamedTuple, Sequence

import numpy as np

from ..._core.guard import explain
from ..._tf import frames, tf
from ..._tf.training import graphs, single_ops
from ..._tf.types import Graph, Op, Tensor
from . import budget, lineage, origins, resources
from .dataflow import Dataflow, Turns
from .lineage import Tracker
from .plan import FEEDS, GATHERS, ITERATORS, REFERENCE_VARIABLES, ReplayPlan
from .values import UNKNOWN, OpRun, Value, Whereabouts

OUT_OF_MEMORY = (tf.errors.ResourceExhaustedError, MemoryError)
_PASSES_ON = frozenset(
    {
        "Identity",
        "IdentityN",
        "StopGradient",
        "PreventGradient",
        "CheckNumerics",
        "XlaOptimizationBarrier",
    }
)
_CONTROL_FLOW = ("Switch", "Enter", "Exit", "NextIteration", "LoopCond")
_HARMLESS = ("Random", "TruncatedNormal", "Multinomial", "CudnnRNN", "LookupTableFind")
"""Stateful ops that change nothing that the program can see."""
_MAY_DIFFER_UNDER_XLA = frozenset(
    {"SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "Pow", "Rsqrt", "Exp", "Softplus", "Xlogy", "Xdivy"}
)
_MOST_TURNS = 100_000
"""A loop whose end depends on a random draw might otherwise never end."""


class _Call(NamedTuple):
    """An op whose body is running."""

    op: Op
    phrase: str


class _GraphRun(OpRun):
    def __init__(self, op: Op, path: tuple[_Call, ...], turns: Turns = ()) -> None:
        self.op: Op = op
        self.type = op.type
        self._path = path
        self._turns = turns

    def is_backward(self) -> bool:
        return any(origins.enclosing_calls(origins.BACKWARD, op) for op in self._ops())

    def forward_op(self) -> Op | None:
        return origins.forward_of(self.op)

    def whereabouts(self) -> Whereabouts:
        ops = self._ops()
        lines = (frames.user_frame(op.traceback) for op in ops)
        layers = [call for op in ops for call in origins.enclosing_calls(origins.LAYER, op)]
        nesting = [call.phrase for call in self._path] + [_turn(n) for _, n in self._turns]
        scope = re.sub(r"(^|/)watch(_\d+)?(?=/|$)", "", ops[-1].name.rpartition("/")[0]).strip("/")
        return Whereabouts(next(filter(None, lines), None), layers, scope, nesting[::-1])

    def _ops(self) -> list[Op]:
        return [self.op, *(call.op for call in reversed(self._path))]


class Replay:
    """One replay. That of an eager step uses it too, for the functions which that step called.

    Attributes:
        problem: why some op could not be run.
        redrawn: an op that drew other random numbers than it had in the step.
    """

    def __init__(
        self, compiled: bool = False, as_xla_does: bool = False, most_ops: float = math.inf
    ) -> None:
        """`as_xla_does` compiles each op with a singular point, where XLA's result may differ."""
        self.tracker = Tracker()
        self._ops_left = most_ops
        self._compiled = compiled
        self.as_xla_does = as_xla_does
        self._compile = functools.lru_cache(None)(single_ops.compiled)
        self.problem: str | None = None
        self.redrawn: OpRun | None = None
        self._dataflow = functools.lru_cache(None)(lambda g: Dataflow(g.get_operations()))
        self._bodies = functools.lru_cache(None)(graphs.bodies)
        self._attributes = functools.lru_cache(None)(single_ops.attributes)

    def run_plan(
        self, plan: ReplayPlan, given: Mapping[str, np.ndarray], wanted: Sequence[Tensor]
    ) -> dict[str, Value]:
        """The values of the `wanted` tensors, by their names.

        `given` holds the sources by their keys, and any other tensor that a Session was fed.
        """
        if any(source.key not in given for source in plan.sources):
            self.problem = "not all of its batch was set aside"
            if plan.compiled:
                self.problem = "its batch was too large to set aside under XLA"
        kept = {source.key: source for source in plan.sources}

        @functools.lru_cache(None)
        def cell(key: str) -> Value:
            tensor = tf.constant(given[key], kept[key].spec.dtype) if key in given else None
            name = kept[key].variable or ""
            return Value(resources.Cell(lineage.source(tensor, "variable", name), name))

        def recorded(tensor: Tensor) -> Tensor | None:
            if tensor.name not in given:
                return None
            dtype = tensor.dtype.base_dtype
            return tf.constant(np.asarray(given[tensor.name]).astype(dtype.as_numpy_dtype), dtype)

        def compute(op: Op, arrived: dict[str, Value], turns: Turns) -> Sequence[Value]:
            run = _GraphRun(op, (), turns)
            used = (plan.variables.get((op.name, tensor.name)) for tensor in op.inputs)
            inputs = [
                cell(source.key) if source else arrived.get(tensor.name, UNKNOWN)
                for tensor, source in zip(op.inputs, used)
            ]
            known = list(map(recorded, op.outputs))
            rows = kept.get(op.outputs[0].name) if op.type in GATHERS else None
            if rows and not rows.is_whole:
                return [lineage.rows_of_table(known[0], rows.variable or "", inputs[1].tensor)]
            is_fed = any(t.name in given and t.name not in kept for t in op.outputs)
            if is_fed or _is_input(op) or any(t.name in plan.input_names for t in op.outputs):
                return [self._input(run, t, value, plan) for t, value in zip(op.outputs, known)]
            if all(tensor is None for tensor in known):
                return self._run_op(run, inputs, arrived, ())
            is_nest = graphs.has_body(op) or op.type.endswith(("Merge", "Exit"))
            replayed = self._run_op(run, inputs, arrived, ()) if is_nest else []
            return self.reconcile(run, inputs, replayed, known)

        return Dataflow(plan.ops).run(compute, {tensor.name for tensor in wanted})

    def reconcile(
        self,
        run: OpRun,
        inputs: Sequence[Value],
        replayed: Sequence[Value],
        recorded: Sequence[Tensor | None],
    ) -> list[Value]:
        """The results that an op really had, with the lineage of the replay's if those are bad."""
        results = []
        for index, tensor in enumerate(recorded):
            again = replayed[index] if index < len(replayed) else UNKNOWN
            facts = lineage.facts_of(tensor)
            if tensor is None or (facts is None and again.tensor is not None):
                results.append(again)
            elif facts and facts.bad and again.lineage:
                results.append(Value(tensor, facts, again.lineage))
            else:
                held = list(map(_content, inputs))
                results += self.tracker.follow(run, held, [tensor], None)
        return results

    def call(self, graph: Graph, inputs: Sequence[Value], path: tuple[_Call, ...]) -> list[Value]:
        """Runs a function, a branch or a part of a loop, inside the ops of `path`."""
        arguments = {placeholder.op: value for placeholder, value in zip(graph.inputs, inputs)}

        def compute(op: Op, arrived: dict[str, Value], turns: Turns) -> Sequence[Value]:
            if op in arguments:
                return [arguments[op]]
            values = [arrived.get(tensor.name, UNKNOWN) for tensor in op.inputs]
            return self._run_op(_GraphRun(op, path, turns), values, arrived, path)

        results = self._dataflow(graph).run(compute, {tensor.name for tensor in graph.outputs})
        return [results.get(tensor.name, UNKNOWN) for tensor in graph.outputs]

    def attempt(self, run: OpRun, count: int, action: Callable[[], list[Value]]) -> list[Value]:
        """The results of `action`, or so many unknown values if it fails."""
        budget.check()
        self._ops_left -= 1
        if self._ops_left < 0:
            raise budget.Spent("it has too many ops")
        try:
            return action()
        except (*OUT_OF_MEMORY, budget.Spent):  # each further try would hold the program up
            raise
        except Exception as error:  # what does not depend on this op may still tell
            self.problem = self.problem or f"{run.type} failed ({explain(error)})"
            return [UNKNOWN] * count

    def _input(self, run: OpRun, tensor: Tensor, value: Tensor | None, plan: ReplayPlan) -> Value:
        op = tensor.op
        if op.type in REFERENCE_VARIABLES:
            return lineage.source(value, "variable", op.name)
        if value is None and graphs.is_eager(graphs.outermost(tensor)):
            return lineage.source(graphs.outermost(tensor), "constant", run=run)
        is_component = op.type.startswith(ITERATORS) or len(op.outputs) > 1
        name = f"component {tensor.value_index} of {op.name}" if is_component else op.name
        return lineage.source(value, "batch", plan.input_names.get(tensor.name, name))

    def _run_op(
        self,
        run: _GraphRun,
        inputs: list[Value],
        arrived: dict[str, Value],
        path: tuple[_Call, ...],
    ) -> list[Value]:
        op = run.op
        if op.type in ("Merge", "RefMerge"):
            return [next(iter(arrived.values())), UNKNOWN]
        if op.type in _PASSES_ON or op.type.replace("Ref", "") in _CONTROL_FLOW:
            return inputs
        return self.attempt(run, len(op.outputs), lambda: self._results(run, inputs, path))

    def _results(self, run: _GraphRun, inputs: list[Value], path: tuple[_Call, ...]) -> list[Value]:
        op = run.op
        unknown = [UNKNOWN] * len(run.op.outputs)
        if graphs.has_body(op):
            return self._run_bodies(op, inputs, path) or unknown
        if inputs and resources.is_resource(inputs[0].tensor):
            return inputs[0].tensor.run(op, inputs, functools.partial(self._apply, run))
        if not op.outputs or op.type in FEEDS or any(v.tensor is None for v in inputs):
            return unknown
        if op.type == "Const":
            return [lineage.source(single_ops.constant(op), "constant", run=run)]
        if (graphs.is_stateful(op) and not op.type.startswith(_HARMLESS)) or "PyFunc" in op.type:
            created = resources.create(op, inputs)
            if created is None:
                self.problem = self.problem or f"its {op.type} may have effects"
            return created or unknown
        if graphs.is_stateful(op) and "Lookup" not in op.type:
            self.redrawn = self.redrawn or (None if "Cudnn" in op.type else run)
        again = functools.partial(self._run_plain, op)
        return self.tracker.follow(run, inputs, again([value.tensor for value in inputs]), again)

    def _run_plain(self, op: Op, tensors: list[Tensor]) -> list[Tensor]:
        # From the same seed, XLA's stateless generators give other numbers than TensorFlow's own.
        is_singular = self.as_xla_does and op.type in _MAY_DIFFER_UNDER_XLA
        if is_singular or (self._compiled and op.type.startswith("Stateless")):
            return self._compile(op)(*tensors)
        try:
            return single_ops.run(op.type, self._attributes(op), len(op.outputs), tensors)
        except OUT_OF_MEMORY:
            raise
        except tf.errors.OpError:
            if not self._compiled:
                raise
            return self._compile(op)(*tensors)  # XLA gives NaN where a kernel raises

    def _apply(self, run: OpRun, function: Callable[..., Tensor], *inputs: Value) -> Value:
        if any(value.tensor is None for value in inputs):
            return UNKNOWN
        result = function(*(value.tensor for value in inputs))
        return self.tracker.follow(run, inputs, [result], lambda x: [function(*x)])[0]

    def _run_bodies(self, op: Op, inputs: list[Value], path: tuple[_Call, ...]) -> list[Value]:
        bodies = self._bodies(op)
        if graphs.is_branch(op):
            if inputs[0].tensor is None:
                return []
            index = int(inputs[0].tensor.numpy().item())
            body = bodies[index if 0 <= index < len(bodies) else -1]
            return self.call(body, inputs[1:], (*path, _Call(op, "a branch of a cond")))
        if not op.type.endswith("While"):
            return self.call(bodies[0], inputs, (*path, _Call(op, "a nested function")))
        for turn in range(_MOST_TURNS):
            inner = (*path, _Call(op, _turn(turn)))
            more = self.call(bodies[0], inputs, inner)[0].tensor
            if more is None or not more:
                return [] if more is None else inputs
            inputs = self.call(bodies[1], inputs, inner)
        raise RuntimeError(f"the loop had not ended after {_MOST_TURNS} turns")


def _is_input(op: Op) -> bool:
    kinds = FEEDS | REFERENCE_VARIABLES
    return op.type in kinds or op.type.startswith(ITERATORS)


def _content(value: Value) -> Value:
    return value.tensor.value if isinstance(value.tensor, resources.Cell) else value


def _turn(number: int) -> str:
    return f"turn {number} (counting from 0) of a loop"

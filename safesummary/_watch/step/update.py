"""One call of an optimizer, in tensors and as a plain `Description`."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple, Sequence

import numpy as np

from ..._core import options
from ..._tf import frames, replica_id, tf
from ..._tf.training import graphs, optimizers, variables
from ..._tf.training.optimizers import Optimizer
from ..._tf.training.variables import Variable
from ..._tf.types import Graph, Tensor
from ..replay import causes, plan
from ..replay.diagnose import Suspect
from ..types import GRADIENT, LOSS, RATE, STATE, Code, Description, Reading

Gradient = Any
"""A tensor, `IndexedSlices`, or None."""


class State(NamedTuple):
    """A variable that the step has written.

    If it is known what that held `before`, an old NaN or Inf does not count. Nor does a new -Inf,
    which is taken for a mask.
    """

    name: str
    value: Tensor
    before: Tensor | None = None


class Update(NamedTuple):
    """What is checked of one update. With no `weights`, it is a check of the loss or the state.

    Attributes:
        gradients: one dense tensor for each of the `weights`.
        rows: for each weight that is a large table, the rows that its gradient is for.
        state: what the step wrote to other variables, such as BatchNorm's statistics.
        is_state_excused: whether an earlier bad update of the step accounts for bad state.
        iterations: how many updates the optimizer says it has made.
        scale: the loss scale, if it is dynamic.
        gradient_scale: the factor that is still in the gradients.
        limit: the norm at which the optimizer overflows, if it squares the gradients.
        is_for_optimizer: whether an optimizer has these gradients. Only those can be a spike.
        is_unapplied: whether the program may yet repair these gradients or throw them away. The
            step is then refused only for its `state`.
    """

    weights: list[Variable]
    gradients: list[Tensor]
    rows: list[Tensor | None]
    loss: Tensor | None = None
    state: Sequence[State] = ()
    is_state_excused: Tensor | None = None
    rate: Tensor | float | None = None
    iterations: Tensor | None = None
    scale: Tensor | None = None
    gradient_scale: Tensor | float = 1.0
    limit: optimizers.Limit | None = None
    is_for_optimizer: bool = False
    is_unapplied: bool = False

    @property
    def graph(self) -> Graph:
        return [*self.gradients, *(state.value for state in self.state)][0].graph

    def checked(self) -> list[Suspect]:
        """All that the check looks at before the update. Some may be numbers or None."""
        return [
            Suspect(RATE, self.rate),
            Suspect(LOSS, self.loss),
            *(Suspect(STATE, state.value) for state in self.state),
            *(Suspect(GRADIENT, tensor) for tensor in self.gradients),
        ]

    def suspects(self, reading: Reading) -> list[Suspect]:
        """Those of its graph's checked tensors that were not finite."""
        seen = [reading.rate, reading.loss, *reading.state, *reading.gradients]
        bad = [suspect for suspect, size in zip(self.checked(), seen) if not np.isfinite(size)]
        return [suspect for suspect in bad if graphs.is_in(self.graph, suspect.tensor)]

    def plan_replay(self) -> plan.ReplayPlan:
        return plan.make(self.graph, [tensor for _, tensor in self.checked()], self.weights)


def of_optimizer(
    optimizer: Optimizer, pairs: Sequence[tuple[Gradient, Variable]], global_step: Variable | None
) -> Update:
    """The update that `optimizer` is about to make. Only TensorFlow 1 has a `global_step`."""
    gradients = [tf.convert_to_tensor(dense(gradient)) for gradient, _ in pairs]
    scale = optimizers.dynamic_scale(optimizer)
    return Update(
        weights=[weight for _, weight in pairs],
        gradients=gradients if tf.executing_eagerly() else graphs.local(gradients),
        rows=[_rows(*pair) for pair in pairs],
        rate=optimizers.learning_rate(optimizer),
        iterations=optimizers.iterations(optimizer) if global_step is None else global_step,
        scale=scale,
        gradient_scale=optimizers.gradient_scale(optimizer, scale),
        limit=optimizers.limit(optimizer, [gradient.dtype for gradient in gradients]),
        is_for_optimizer=True,
    )


def dense(gradient: Gradient) -> Tensor | None:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def describe(update: Update, optimizer: Optimizer | None) -> Description:
    """`optimizer` is None for gradients that none has been given."""
    strategy = tf.distribute.get_strategy()
    names = list(map(variables.name_of, update.weights))
    constraints = zip(names, (getattr(weight, "constraint", None) for weight in update.weights))
    dtypes = {variables.unwrapped(weight).dtype.base_dtype for weight in update.weights}
    description = Description(
        names=names,
        identities=list(map(variables.identities, update.weights)),
        whole=[rows is None for rows in update.rows],
        state_names=[state.name for state in update.state],
        has_loss=update.loss is not None,
        has_rate=update.rate is not None,
        is_scaled=update.scale is not None,
        is_float16=tf.float16 in dtypes,
        constraints={name: _code(found) for name, found in constraints if found is not None},
        replica=replica_id(),
        replicas=strategy.num_replicas_in_sync,
        local_replicas=len(strategy.extended.worker_devices) if tf.distribute.has_strategy() else 1,
        options=options.current(),
    )
    if optimizer is None:
        return description
    schedule = optimizers.schedule(optimizer)
    return description._replace(
        optimizer=type(optimizers.innermost(optimizer)).__name__,
        settings=optimizers.settings(optimizer),
        schedule=_code(schedule) if callable(schedule) else None,
    )


def _rows(gradient: Gradient, weight: Variable) -> Tensor | None:
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    return gradient.indices if is_sparse and variables.is_large(weight) else None


def _code(function: Any) -> Code:
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)
    if code is None or not frames.is_users(code.co_filename):
        return Code(name)
    return Code(name, causes.source_line(frames.Line(code.co_filename, code.co_firstlineno)))

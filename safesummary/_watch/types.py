"""The plain data that the parts of watch pass to each other. It needs no TensorFlow."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from .._core.options import Options

Number = Any
"""A float64 scalar: NumPy's, or a tensor while a graph's check is being built."""


class SourceLine(NamedTuple):
    """A line of the user's own code."""

    file: str
    number: int
    text: str


class Code(NamedTuple):
    """A function or a callable object of the program."""

    name: str
    line: SourceLine | None = None


class Position(NamedTuple):
    """A batch of Keras' `fit`. The numbers count from 1, as the progress bar does.

    Attributes:
        epochs: the last epoch that `fit` was asked for.
        model: an object that stands for the model in all its fits.
        given: what the running `fit` was given as `x`, `y` and `sample_weight`, by name.
    """

    epoch: int
    batch: int
    has_class_weight: bool = False
    epochs: int | None = None
    model: object = None
    given: Sequence[tuple[str, Any]] = ()


# The stages of a step that have a check.
UPDATE = "update"
GRADIENTS = "gradients"
"""Gradients that wait for a later update, as when they are accumulated."""
LATE_STATE = "late state"
"""What the step writes that no update's check has seen."""


class Description(NamedTuple):
    """What is known of a call of an optimizer, or of another stage of a step, before it runs.

    Attributes:
        names: those of the weights.
        identities: for each weight, the numbers by which it is known wherever it is used.
        whole: for each weight, False if it is a large table, of which only some rows are checked.
        state_names: those of the other variables that the step has written.
        is_scaled: whether the optimizer has a dynamic loss scale.
        optimizer: the name of its class.
        settings: the numbers that it was made with, of those that can spoil an update.
        schedule: what gives the learning rate, if that is no number.
        constraints: by the name of the weight.
        replicas: how many there are in all; `local_replicas` of them are in this process.
        repeats: whether the same function has made an update with this optimizer before this one.
        moves_weights: whether the step also writes the weights itself, as SAM does. A skipped one
            puts them back only after they were measured.
        keeps_update: for late state, whether the update stays when that state is put back.
    """

    names: Sequence[str]
    identities: Sequence[Sequence[int]]
    whole: Sequence[bool]
    state_names: Sequence[str] = ()
    has_loss: bool = True
    has_rate: bool = True
    is_scaled: bool = False
    is_float16: bool = False
    optimizer: str = ""
    settings: Mapping[str, float] = {}
    schedule: Code | None = None
    constraints: Mapping[str, Code] = {}
    replica: int = 0
    replicas: int = 1
    local_replicas: int = 1
    options: Options = Options()
    stage: str = UPDATE
    repeats: bool = False
    moves_weights: bool = False
    keeps_update: bool = False

    def of_late_state(self, state_names: Sequence[str], keeps_update: bool) -> Description:
        """That of what the step writes after this update."""
        return self._replace(
            stage=LATE_STATE,
            state_names=state_names,
            keeps_update=keeps_update,
            has_loss=False,
            has_rate=False,
            is_scaled=False,
        )

    @property
    def leads(self) -> bool:
        """Whether this is the first replica of its process, whose readings are logged."""
        return self.replica % self.local_replicas == 0

    @property
    def is_last(self) -> bool:
        """Whether this is the last replica of its process."""
        return (self.replica + 1) % self.local_replicas == 0

    @property
    def has_other_workers(self) -> bool:
        return self.replicas > self.local_replicas


class CheckState(NamedTuple):
    """What the check carries from one update to the next.

    Attributes:
        number: that of the last update.
        strikes: how often loss scaling has overflowed at a scale of 1 or less since it last rose.
        scale: the loss scale of the last update.
        alarmed: 1 once a bad step has set its evidence aside. Later ones leave that as it is.
        halted: 1 once `bad_update="stop"` has refused an update. Later ones are refused too.
        peak: the recent peak of the gradient norm, into which so many updates were `applied`.
        spikes: how many of the latest updates were spikes.
        spiked: 1 once a spike that was applied has set its batch aside.
    """

    number: Number = 0.0
    strikes: Number = 0.0
    scale: Number = 0.0
    alarmed: Number = 0.0
    halted: Number = 0.0
    peak: Number = 1.0
    applied: Number = 0.0
    spikes: Number = 0.0
    spiked: Number = 0.0

    def rearmed(self) -> CheckState:
        """The state in which the next bad update raises the alarm, and a good one is applied."""
        return self._replace(strikes=0.0, alarmed=0.0, halted=0.0, spiked=0.0)


class Reading(NamedTuple):
    """What Python learns of one update.

    Attributes:
        number: that of the update, counting from 1.
        bad: whether its loss, gradients, state or learning rate were not finite, or its gradients
            are a reason to skip it although they were.
        alarm: whether it is the bad update whose evidence was set aside.
        skipped: whether `bad_update` kept it from being applied.
        scale: the dynamic loss scale, or 1.
        gradient_scale: the factor that was still in the gradients when the optimizer got them.
        gradients: the norm of each, without that factor.
        weights: the norm of each, after the update.
        state: for each other variable that the step has written, a number that is finite unless
            that variable has newly stopped being so.
        spikes: 0, or else how many spikes in a row there have been with this one.
        peak: that of the gradient norm before it.
        is_too_large: whether its optimizer would overflow on its finite gradients.
        keeps_batch: whether it is the applied spike whose batch was set aside.
    """

    number: int
    bad: bool
    alarm: bool
    skipped: bool
    loss: float
    rate: float
    scale: float
    gradient_scale: float
    gradients: np.ndarray
    weights: np.ndarray
    state: np.ndarray
    spikes: int = 0
    peak: float = 1.0
    is_too_large: bool = False
    keeps_batch: bool = False

    @staticmethod
    def parse(record: np.ndarray, weights: int) -> Reading:
        """Reads the vector that `check.record_of` has made for so many `weights`."""
        number, bad, alarm, skipped, loss, rate, scale, gradient_scale = record[:8].tolist()
        spikes, peak, is_too_large, keeps_batch = record[8:12].tolist()
        with np.errstate(all="ignore"):
            norms = np.sqrt(2 * record[12:])
            gradients = norms[:weights] / gradient_scale
        return Reading(
            number=int(number),
            bad=bool(bad),
            alarm=bool(alarm),
            skipped=bool(skipped),
            loss=loss,
            rate=rate,
            scale=scale,
            gradient_scale=gradient_scale,
            gradients=gradients,
            weights=norms[len(norms) - weights :],
            state=norms[weights : len(norms) - weights],
            spikes=int(spikes),
            peak=peak,
            is_too_large=bool(is_too_large),
            keeps_batch=bool(keeps_batch),
        )

    @staticmethod
    def of_spoiled_state(number: int, variables: int) -> Reading:
        """The reading for a step that Python has found to spoil so many `variables`."""
        record = [number, True, True, True, 0, 0, 1, 1, 0, 1, 0, 0, *[np.nan] * variables]
        return Reading.parse(np.array(record, np.float64), weights=0)

    @property
    def norm(self) -> float:
        """The global norm of the gradients."""
        return total_norm(self.gradients)

    @property
    def is_huge(self) -> bool:
        """Whether all was finite, and only the size of its gradients is at issue."""
        return bool(self.spikes) or self.is_too_large

    @property
    def has_spoiled_weights(self) -> bool:
        return not all(map(math.isfinite, self.weights.tolist()))


def total_norm(norms: np.ndarray) -> float:
    return math.sqrt(sum([norm * norm for norm in norms.tolist()]))  # NumPy is slower for so few


class Aftermath(NamedTuple):
    """How things stand after a skip.

    Attributes:
        spoiled: the names of the variables that have been left with NaN or Inf.
        has_own_check: whether the step has an op of the program's that raises on NaN or Inf.
        is_known: False if the variables could not be looked at, or a part of undoing is missing.
    """

    spoiled: Sequence[str] = ()
    has_own_check: bool = False
    is_known: bool = True


class Facts(NamedTuple):
    """What a tensor of floats holds, in a few numbers.

    Attributes:
        zero: whether one of its finite values is 0.
        range: that of its finite values, or None if it has none.
        dtype: the name of its type.
        largest: the largest finite value that this type has.
    """

    nan: bool
    posinf: bool
    neginf: bool
    zero: bool
    range: tuple[float, float] | None
    size: int
    dtype: str
    largest: float

    @property
    def bad(self) -> bool:
        return self.nan or self.posinf or self.neginf

    @property
    def like_a_mask(self) -> bool:
        return self.neginf and not (self.nan or self.posinf)

    @property
    def magnitude(self) -> float:
        """The largest absolute value among its finite ones."""
        return max(map(abs, self.range or [0.0]))


class Layer(NamedTuple):
    """A Keras layer. `kind` is the name of its class."""

    name: str
    kind: str
    has_adapt: bool = False


class Place(NamedTuple):
    """An op, and where it is in the program.

    Attributes:
        op: its type.
        line: the user's innermost line around it.
        layer: the innermost layer around it.
        stock_layer: the layer of Keras' own that it belongs to, if the user did not write the op.
        scope: its name scope.
        nesting: phrases for the loops, branches and functions around it, innermost first.
        is_backward: whether this place is in the backward pass.
        is_gradient_of: whether it is there as the gradient of `op`, which is a forward op.
    """

    op: str
    line: SourceLine | None = None
    layer: Layer | None = None
    stock_layer: Layer | None = None
    scope: str = ""
    nesting: Sequence[str] = ()
    is_backward: bool = False
    is_gradient_of: bool = False


# The kinds of `Hint`.
LEAP = "leap"
LOST_EPSILON = "lost epsilon"
EMPTY_MASK = "empty mask"
OWN_SUM = "own sum"
DETERMINANT = "determinant"
TIMES_ZERO = "times zero"


class Hint(NamedTuple):
    """Another op than the one that made the bad value, which helps to explain that.

    Attributes:
        figures: for a `LEAP`, the size of the op's inputs and that of its result.
    """

    kind: str
    place: Place
    figures: Sequence[float] = ()


class Cause(NamedTuple):
    """The first value of a step that was not finite, and what became of it.

    Attributes:
        kind: "batch", "variable" or "constant" for a source that was bad already. Otherwise "op",
            or "opaque" for an op that could not be run again.
        facts: those of the bad value.
        place: the op that made it, or else the first that used it.
        hints: what other ops show about it.

    Attributes of a source:
        name: what the user calls it.
        value: the source itself, or None for a large table.
        table_rows: the bad ones among the rows that the step read from that table, if known.
        used_at: for a constant, where the program has it.
        held_in: for a constant, the variables of its layer that it is a copy of.
        is_eager: whether it came from outside an eager tape.

    Attributes of an op:
        inputs: the facts of its float inputs.
        reason: why it gave this result, if the inputs show that.
        is_overflow: whether it overflowed, or its inputs were huge.
        made_from: for each float input, the variables that it depends on, or None if it depends
            on data too.
        sizes_in_loop: if the op overflowed, the size of its largest input each time that it ran.
        bad_rows: for each index of the result's first axis, whether that is not finite.

    Attributes of what followed:
        became_nan: for a -Inf, which may be meant as a mask, the op that turned it into NaN.
        nan_reason: why that op did.
        dropped_by: the op of the forward pass that took the bad values and gave finite ones.
        spoiled_gradient: the first op of the backward pass that they reached all the same.
    """

    kind: str
    facts: Facts
    place: Place | None = None
    hints: Sequence[Hint] = ()
    name: str = ""
    value: np.ndarray | None = None
    table_rows: Sequence[int] = ()
    used_at: Place | None = None
    held_in: Sequence[str] = ()
    is_eager: bool = False
    inputs: Sequence[Facts] = ()
    reason: str | None = None
    is_overflow: bool = False
    made_from: Sequence[frozenset[str] | None] = ()
    sizes_in_loop: Sequence[float] = ()
    bad_rows: np.ndarray | None = None
    became_nan: Place | None = None
    nan_reason: str | None = None
    dropped_by: Place | None = None
    spoiled_gradient: Place | None = None

    @property
    def is_source(self) -> bool:
        return self.kind in ("batch", "variable", "constant")


class Sources(NamedTuple):
    """What a step started from.

    Attributes:
        inputs: the batch, in the structure that the step was given.
        batch: the same, by name.
        variables: each variable's name and value, by its identity.
    """

    inputs: Any = None
    batch: Mapping[str, np.ndarray] = {}
    variables: Mapping[int, tuple[str, np.ndarray]] = {}


# What a check can find not to be finite.
RATE = "rate"
LOSS = "loss"
STATE = "state"
GRADIENT = "gradient"
PREDICTION = "prediction"


class Diagnosis(NamedTuple):
    """What the replay of a bad step has shown.

    Attributes:
        cause: None if it has shown none.
        obstacle: a sentence that says why it has shown no cause, or has not confirmed one.
        suspect: which of the kinds above the cause has spoiled.
        is_from_elsewhere: whether the gradients were already bad when the step got them.
        redrawn: an op that drew other random numbers in the replay than in the step.
        is_only_under_xla: whether TensorFlow's own kernels gave a finite result.
        earlier_call: if the gradients came from another call, which one since the last update.
        later_bad_calls: how many calls after that one gave bad gradients too.
        carrier: the variable that had kept the gradients of that call.
    """

    cause: Cause | None = None
    sources: Sources = Sources()
    suspect: str | None = None
    obstacle: str | None = None
    is_from_elsewhere: bool = False
    redrawn: Place | None = None
    is_only_under_xla: bool = False
    earlier_call: int = 0
    later_bad_calls: int = 0
    carrier: str | None = None

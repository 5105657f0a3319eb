"""How an optimizer's weights and gradients have grown, and whether they have blown up."""

from __future__ import annotations

import statistics
from typing import Iterator, NamedTuple

from ..._core import blowup
from ..._core.findings import Finding

_MOST_POINTS = 120
_UNTHINNED = 20
"""So many of the latest points are kept when the others are thinned out."""
_NOTABLE = 2
"""Weights that are this many times their earlier size are said to have grown."""
_FAR = 10
"""A loss has moved far if it has changed by this factor."""
_LEAP = 5
"""A learning rate has leapt if it is this many times the highest before it."""


class Point(NamedTuple):
    """One update that was finite."""

    number: int
    gradients: float
    weights: float
    """Their norm after the update."""
    rate: float | None
    loss: float | None = None
    time: float = 0.0


class History:
    """The sizes of one optimizer's finite updates."""

    def __init__(self) -> None:
        self.initial: float | None = None
        """The norm of the weights before the first update."""
        self.points: list[Point] = []
        """Oldest first. The older they are, the fewer are kept."""
        self.spike: Finding | None = None
        """The first that was applied."""
        self.fit_start = 0
        """The first update of the latest `fit`, whose data may have a loss of another size."""
        self._calm_loss: float | None = None
        """The usual loss before the first warning."""
        self._highest_rate = 0.0
        self._leap: tuple[float, Point] | None = None
        """The latest leap of the learning rate: from where, and at which update."""

    def add(self, point: Point) -> None:
        rate = point.rate or 0.0
        # A warm-up starts near 0, and so its first steps are no leaps.
        if len(self.points) > 2 and rate >= _LEAP * self._highest_rate > 0:
            self._leap = self._highest_rate, point
        self._highest_rate = max(self._highest_rate, rate)
        self.points.append(point)
        if len(self.points) > _MOST_POINTS:
            self.points[1:-_UNTHINNED] = self.points[1:-_UNTHINNED:2]

    def is_sustained(self) -> bool:
        """Whether the weights or the gradients have been blown up for several updates."""

        def lasts(sizes: list[float]) -> bool:
            earlier = sizes[: -blowup.SUSTAINED]
            latest = sizes[-blowup.SUSTAINED :]
            return bool(earlier) and blowup.has_blown_up(min(latest), earlier)

        if self.points and max(self.points[-1].weights, self.points[-1].gradients) < blowup.FACTOR:
            return False  # which spares nearly every update a look at all the points
        return lasts(self._weights()) or lasts([point.gradients for point in self.points])

    def has_grown(self) -> bool:
        sizes = self._weights()
        return len(sizes) > 1 and sizes[-1] > _NOTABLE * max(min(sizes), 1)

    def has_blown_up(self) -> bool:
        *earlier, size = self._weights() or [0.0]
        # A slow blow-up becomes the usual size, so the first size is compared with as well.
        return blowup.has_blown_up(size, earlier) or blowup.has_blown_up(size, earlier[:1])

    def sentences(
        self, now: tuple[int, float] | None = None, has_other_cause: bool = False
    ) -> Iterator[str]:
        """Whole sentences about the updates so far, if the weights or the gradients have grown.

        `now` is the next update's number and rate. The rate is not blamed if something else that
        was seen can explain a blow-up, as a huge input can.
        """
        norms = [point.gradients for point in self.points]
        is_steep = bool(norms) and blowup.has_blown_up(max(norms[-blowup.SUSTAINED :]), norms[:1])
        if not self.points or not (is_steep or self.has_grown() or self.has_blown_up()):
            return
        rates = [(point.number, point.rate) for point in self.points if point.rate is not None]
        rates += [now] if now else []
        shown = [f"{rate:.3g}" for _, rate in rates]
        is_steady = len(set(shown)) == 1
        rate = f", at a learning rate of {shown[0]}" if is_steady and float(shown[0]) else ""
        last = self.points[-1]
        if self.has_blown_up():
            yield from self._blow_up(rate, has_other_cause)
        elif self.has_grown():
            yield (
                f"The weights had grown: their norm went from {min(self._weights()):.3g} to "
                f"{last.weights:.3g} by update {last.number}{rate}."
            )
        if shown and not is_steady:
            yield _course_of_the_rate(rates)
        if is_steep and len(norms) > 1:
            peak = max(self.points, key=lambda point: point.gradients)
            is_spike = peak.gradients > _NOTABLE * max(norms[0], norms[-1])
            spike = f", with a peak of {peak.gradients:.3g} at update {peak.number}"
            spike = spike if is_spike else ""
            rate = "" if self.has_grown() or self.has_blown_up() else rate
            yield f"The gradient norm went from {norms[0]:.3g} to {norms[-1]:.3g}{spike}{rate}."

    def blown_up_since(self) -> Point | None:
        """The update with which the weights began to blow up, if they have."""
        return self.points[self._onset()] if self.points and self.has_blown_up() else None

    def has_learnt_since(self, point: Point) -> bool:
        """Whether the loss has fallen far, as it does where weights grow to fit huge targets."""
        before = self.usual_loss(until=max(point.number - 1, self.points[0].number))
        now = self.usual_loss()
        return before is not None and now is not None and 0 <= now < before / _FAR

    def note_warning(self, since: int) -> None:
        """`since` is the number of the update with which the trouble began."""
        if self._calm_loss is None and self.points and since > self.fit_start:
            self._calm_loss = self.usual_loss(until=max(since - 1, self.points[0].number))

    def is_set_back(self) -> bool:
        """Whether the loss is still far above that from before, even beside the first loss."""
        now = self.usual_loss()
        if self._calm_loss is None or now is None:
            return False
        margin = max((_FAR - 1) * abs(self._calm_loss), abs(self.points[0].loss or 0) / _FAR**2)
        return now > self._calm_loss + margin

    def about_the_spike(self) -> Iterator[str]:
        if self.spike:
            culprit = self.spike.culprit
            where = f", where {culprit} had an extreme value" if culprit else ""
            yield f"The gradients first had a spike at update {self.spike.update}{where}."

    def usual_loss(self, until: float = float("inf")) -> float | None:
        """The median over the last few updates up to that number."""
        known = (each for each in self.points if each.number <= until)
        losses = [each.loss for each in known if each.loss is not None]
        return statistics.median(losses[-_UNTHINNED:]) if losses else None

    def _onset(self) -> int:
        """The index of the point at which the blow-up began."""
        sizes = self._weights()
        if len(sizes) == 1:
            return 0
        usual = min(blowup.usual(sizes[:-1]), sizes[0] * blowup.FACTOR)
        index = len(sizes) - 1
        while index > 1:
            earlier = sizes[index - 1]
            is_growing = earlier > max(blowup.GROWING * sizes[index - 2], _NOTABLE * usual)
            if not (is_growing or blowup.has_blown_up(earlier, [usual])):
                break
            index -= 1
        return index - (len(sizes) - len(self.points))

    def _blow_up(self, rate: str, has_other_cause: bool) -> Iterator[str]:
        sizes = self._weights()
        last = self.points[-1]
        if len(sizes) == 1:
            yield f"The weights had blown up to a norm of {last.weights:.3g}{rate}."
            return
        onset = self._onset()
        calm = onset - 1 + len(sizes) - len(self.points)
        first = self.points[onset]
        span = f"updates {first.number} to" if first is not last else "update"
        yield (
            f"The weights had blown up: their norm went from {sizes[calm]:.3g} to "
            f"{last.weights:.3g} in {span} {last.number}{rate}."
        )
        yield from self._reason(onset, has_other_cause)

    def _reason(self, onset: int, has_other_cause: bool) -> Iterator[str]:
        """Why the weights blew up from the point at `onset` on, as far as the evidence goes."""
        first = self.points[onset]
        loss = self.points[-1].loss
        before = [point.gradients for point in self.points[:onset]]
        was_calm = len(before) > 2 and max(before) <= _FAR * max(before[0], 1)
        has_extreme_value = self.spike and self.spike.culprit
        if loss is not None and -loss >= blowup.FACTOR:
            yield f"The loss had fallen to {loss:.3g}, so it seems to have no lower bound."
            yield "Look at its sign, and at its targets: a cross-entropy needs them from 0 to 1."
        elif self._leap and abs(first.number - self._leap[1].number) <= 2 * blowup.SUSTAINED:
            earlier, leapt = self._leap
            yield (
                f"The learning rate is too high: it leapt from {earlier:.3g} to {leapt.rate:.3g} "
                f"at update {leapt.number}."
            )
        elif was_calm and not self.spike and blowup.has_blown_up(first.gradients, [max(before)]):
            yield (
                f"That began with one gradient of norm {first.gradients:.3g} at update "
                f"{first.number}, where none had been over {max(before):.3g}."
            )
        elif not (has_other_cause or has_extreme_value) and self._has_overshot(onset):
            yield "That happens when the learning rate is too high for the model and its data."

    def _has_overshot(self, onset: int) -> bool:
        """A step that is too long makes the loss rise. Weights that grow to fit make it fall."""
        first, last = (self.points[index].loss for index in (onset, -1))
        return first is None or last is None or last >= first

    def _weights(self) -> list[float]:
        first = [] if self.initial is None else [self.initial]
        return first + [point.weights for point in self.points]


def _course_of_the_rate(rates: list[tuple[int, float]]) -> str:
    peak = max(rates, key=lambda pair: pair[1])
    shown = [rates[0], rates[-1]]
    if peak[1] > max(rates[0][1], rates[-1][1]):
        shown.insert(1, peak)
    *earlier, last = (f"{rate:.3g} at update {number}" for number, rate in shown)
    return f"The learning rate was {', '.join(earlier)} and {last}."

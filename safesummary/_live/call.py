"""One call of a summary function: what it must check and say while it runs."""

from __future__ import annotations

from typing import Any, Callable

from .. import _tf
from .._core import ledger, options
from .._core.guard import Fault, report
from .._measure.reduce import Point
from .._tf import tf
from . import flusher, graph_messages


class Call:
    """Says things at once if eager, and otherwise builds the ops that will.

    Attributes:
        tag: a `str`; in a portable graph it may be a string tensor.
        portable: whether the graph may be run by another process, and so cannot call Python.
        checks: conditions that only the running graph can judge, each with its fault.
    """

    def __init__(self, tag: Any, portable: bool = False, where: str | None = None) -> None:
        self.tag, self.where = tag, where
        self.portable = portable and not tf.executing_eagerly()
        self.checks: list[tuple[Any, Fault]] = []

    def report(self, fault: Fault) -> None:
        report(self.tag, fault, self.where)

    def require(self, condition: Any, fault: Fault) -> None:
        if _tf.is_tensor(condition) and not tf.executing_eagerly():
            self.where = _tf.user_line() if self.where is None else self.where
            self.checks.append((condition, fault))
        elif not condition:
            if fault.dropped:
                raise fault
            self.report(fault)

    def checked(self, body: Callable[[], Any], skipped: Callable[[], Any]) -> Any:
        """`body()`, or `skipped()` if one of the checks drops the summary."""
        if not self.checks:
            return body()
        condition, fault = self.checks.pop(0)

        def failed() -> Any:
            with tf.control_dependencies([self._tell(fault)]):
                return tf.identity(skipped())

        if fault.dropped:
            return _tf.cond(condition, lambda: self.checked(body, skipped), failed)
        with tf.control_dependencies([_tf.cond(condition, skipped, failed)]):
            return self.checked(body, skipped)

    def clean(self) -> list[Any]:
        """The ops that note a record with only finite values."""
        limit = options.current().stop_after
        if not limit:
            return []
        if self.portable:
            return [graph_messages.end_streak(self.tag)]
        tag = self.tag
        return _ops(self._in_python(lambda: ledger.observe("", tag, None, ledger.Tally(0))))

    def nonfinite(self, step: Any, point: Point, instead: str) -> list[Any]:
        """The ops that note a record with non-finite values, and warn about the first."""
        if self.portable:
            return graph_messages.nonfinite(self.tag, step, point, instead)
        tag, in_graph = self.tag, not tf.executing_eagerly()

        def observe(size: Any, counts: Any, at: Any = None) -> None:
            if in_graph:  # a loop inside one tf.function never reaches the next call
                flusher.stop_if_diverged()
            at = None if at is None else int(at)
            tally = ledger.Tally(int(size), *counts.tolist())
            ledger.observe("", tag, at, tally)
            if ledger.is_news(tag, "nonfinite"):
                ledger.say(
                    ledger.messages.nonfinite(tag, ledger.messages.place(at), tally, instead)
                )

        steps = [] if step is None else [step]
        return _ops(self._in_python(observe, point.size, point.nonfinite, *steps))

    def _tell(self, fault: Fault) -> Any:
        tag, where = self.tag, self.where or ""
        if self.portable:
            return graph_messages.fault(tag, fault, where)
        return _tf.in_python(lambda: report(tag, fault, where))

    def _in_python(self, action: Callable[..., Any], *args: Any) -> Any:
        if options.current().stop_after and not tf.executing_eagerly():
            # An error from inside the graph would arrive as an OpError, not as Diverged.
            _tf.on_every_call(flusher.stop_if_diverged)
        return _tf.in_python(action, *args)


def _ops(op: Any) -> list[Any]:
    return [] if op is None else [op]

"""One call of a summary function: what it must check and say while it runs."""

from __future__ import annotations

from typing import Any, Callable

from . import _flusher, _graph_messages, _ledger, _options, _tf
from ._guard import Fault, report
from ._reduce import Point
from ._tf import tf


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
        limit = _options.current().stop_after
        if not limit:
            return []
        if self.portable:
            return [_graph_messages.end_streak(self.tag)]
        tag = self.tag
        return _ops(self._in_python(lambda: _ledger.observe(tag, None, ())))

    def nonfinite(self, step: Any, point: Point, instead: str) -> list[Any]:
        """The ops that note a record with non-finite values, and warn about the first."""
        if self.portable:
            return _graph_messages.nonfinite(self.tag, step, point, instead)
        tag, in_graph = self.tag, not tf.executing_eagerly()

        def observe(size: Any, counts: Any, at: Any = None) -> None:
            if in_graph:  # a loop inside one tf.function never reaches the next call
                _flusher.stop_if_diverged()
            at = None if at is None else int(at)
            _ledger.observe(tag, at, counts.tolist())
            if _ledger.is_news(tag, "nonfinite"):
                when, figures = _ledger.at_step(at), [str(count) for count in counts]
                _ledger.say(_ledger.nonfinite_message(tag, when, str(size), figures, instead))

        steps = [] if step is None else [step]
        return _ops(self._in_python(observe, point.size, point.nonfinite, *steps))

    def _tell(self, fault: Fault) -> Any:
        tag, where = self.tag, self.where or ""
        if self.portable:
            return _graph_messages.fault(tag, fault, where)
        return _tf.in_python(lambda: report(tag, fault, where))

    def _in_python(self, action: Callable[..., None], *args: Any) -> Any:
        if _options.current().stop_after and not tf.executing_eagerly():
            # An error from inside the graph would arrive as an OpError, not as Diverged.
            _tf.on_every_call(_flusher.stop_if_diverged)
        return _tf.in_python(action, *args)


def _ops(op: Any) -> list[Any]:
    return [] if op is None else [op]

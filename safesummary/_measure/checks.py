"""What one call of a summary function needs of its arguments."""

from __future__ import annotations

from .. import _tf
from .._core.guard import Fault, report
from .._tf import tf
from .._tf.types import Bool, String, Tensor


class Checks:
    """Judges a condition at once if it can, and otherwise keeps it for the running graph.

    Attributes:
        tag: a `str`; in a Session's graph it may be a string tensor.
        where: the user's line, once it is needed.
        pending: the conditions that are left, each with the fault for when it is false.
    """

    graph_api = False
    """Stock's two APIs raise different errors for one mistake, and `strict` follows them."""

    def __init__(self, tag: String, where: str | None = None) -> None:
        self.tag = tag
        self.where = where
        self.pending: list[tuple[Tensor, Fault]] = []

    def report(self, fault: Fault) -> None:
        report(self.tag, fault, self.where)

    def require(self, condition: Bool, fault: Fault) -> None:
        if _tf.is_tensor(condition) and not tf.executing_eagerly():
            self.where = _tf.user_line() if self.where is None else self.where
            self.pending.append((condition, fault))
        elif not condition:
            if fault.dropped:
                raise fault
            self.report(fault)

    def passed(self) -> Bool:
        """Whether no pending check drops the summary."""
        return _tf.all_of(condition for condition, fault in self.pending if fault.dropped)

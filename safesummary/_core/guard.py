"""The one guard against errors: each is said once and counted, or raised if `strict`."""

from __future__ import annotations

import collections
import functools
import traceback
from types import TracebackType
from typing import Any, Callable, TypeVar, cast

from .. import _tf
from .._tf import wrappers
from .._tf.context import is_end_of_replica
from . import ledger, options, signals
from .options import Options

F = TypeVar("F", bound=Callable[..., Any])

SKIPPED = "skipped it"

swallowed: collections.deque[tuple[str, bool, str]] = collections.deque(maxlen=100)
"""The latest errors that no `Fault` foresaw: their cause, whether stock does no such work, and
their text. The tests fail on these."""


class Fault(Exception):
    """Something that keeps a summary from being written as it was asked for.

    Attributes:
        cause: the key under which `status()` counts it.
        detail: what is wrong, for the user.
        outcome: what is done about it.
        error: what `strict` raises, or None where stock accepts the input.
        dropped: how many summaries are lost to it.
    """

    def __init__(
        self,
        cause: str,
        detail: str,
        outcome: str = SKIPPED,
        error: type[Exception] | None = ValueError,
        dropped: int | None = None,
    ) -> None:
        super().__init__(detail)
        self.cause = cause
        self.detail = detail
        self.outcome = outcome
        self.error = error
        self.dropped = int(outcome == SKIPPED) if dropped is None else dropped

    def fatal(self, settings: Options | None = None) -> bool:
        return self.error is not None and (settings or options.current()).strict

    def message(self, subject: str, where: str, settings: Options | None = None) -> str:
        place = f" ({where})" if where else ""
        outcome = "" if self.fatal(settings) else f"; {self.outcome}"
        return f"'{subject}'{place}: {self.detail}{outcome}."


def report(
    subject: str, fault: Fault, where: str | None = None, settings: Options | None = None
) -> None:
    """Says and counts `fault`, at the user's current line unless `where` names another."""
    if fault.error and fault.fatal(settings):
        message = "safesummary: " + fault.message(subject, where or "", settings)
        node_and_op = (None, None) if issubclass(fault.error, _tf.tf.errors.OpError) else ()
        raise fault.error(*node_and_op, message) from None
    ledger.count_dropped(fault.cause, fault.dropped)
    is_shared = fault.cause == "step type"  # one step serves hundreds of tags
    if ledger.is_first_time("" if is_shared else subject, fault.cause):
        ledger.say(fault.message(subject, _tf.user_line() if where is None else where, settings))


def explain(error: BaseException) -> str:
    """The first line of an error, without the name of the op that TensorFlow puts before it."""
    text = str(getattr(error, "message", error)).strip().split("\n")[0].split("}} ")[-1]
    return f"{type(error).__name__}: {text[:300].rstrip('.')}"


class guard:
    """Reports any error in its block, after which the caller carries on below the block.

    Ctrl-C, what a signal handler raises, and `Diverged` pass through. The user's own callables
    belong outside the block.
    """

    def __init__(
        self,
        subject: object,
        cause: str = "error",
        outcome: str = SKIPPED,
        lenient: bool = False,
        settings: Options | None = None,
    ) -> None:
        """`lenient` is for work that stock does not do, which only warns even if `strict`.

        `settings` are the options that a graph was traced with.
        """
        self.settings = settings
        self.subject = subject
        self.cause = cause
        self.outcome = outcome
        self.lenient = lenient

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or isinstance(error, ledger.Diverged):
            return False
        if signals.raised_by_handler(error) or is_end_of_replica(error):
            return False
        if not isinstance(error, Fault):
            if (self.settings or options.current()).strict and not self.lenient:
                return False
            swallowed.append((self.cause, self.lenient, explain(error)))
            error = Fault(self.cause, explain(error), self.outcome, error=None)
        report(str(self.subject), error, settings=self.settings)
        return True


def stands_in_for(path: str) -> Callable[[F], F]:
    """Makes a function a drop-in for `tf.compat.<path>`.

    It calls that one when we are switched off, or when our own code breaks outside any guard.
    """

    def stock(*args: Any, **kwargs: Any) -> Any:
        return functools.reduce(getattr, path.split("."), _tf.compat)(*args, **kwargs)

    def decorate(safe: F) -> F:
        @functools.wraps(safe)
        def face(*args: Any, **kwargs: Any) -> Any:
            if is_switched_off():
                return stock(*args, **kwargs)
            try:
                return safe(*args, **kwargs)
            except (AttributeError, ImportError, LookupError, TypeError) as error:
                if options.current().strict or not _arose_in_this_package(error):
                    raise
                cause = explain(error)
            with wrappers.as_stock():
                result = stock(*args, **kwargs)  # if the call is simply wrong, stock raises too
            swallowed.append(("fallback", True, cause))
            outcome = "used TensorFlow's own function, unprotected"
            report(path.split(".", 1)[1], Fault("fallback", cause, outcome, None))
            return result

        return cast(F, _tf.without_autograph(face))

    return decorate


def is_switched_off() -> bool:
    """Whether calls go straight to stock."""
    return options.current().disable or wrappers.runs_stock() or _tf.on_tpu()


def _arose_in_this_package(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("safesummary.")

"""The options: their names, their valid values, and their spelling in the environment."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, TypeVar

from .findings import Finding

if TYPE_CHECKING:
    from typing import Literal, ParamSpec

    P = ParamSpec("P")

R = TypeVar("R")

ENV_PREFIX = "SAFESUMMARY_"

_TRUTHS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


class Rule(NamedTuple):
    """All that is known of one option besides its name and its type.

    Attributes:
        valid: the values that it `accepts`, in words.
        read: turns the text of its flag or variable into a value. None if it has neither.
        placeholder: what stands for that text in the command's help. A switch has none.
    """

    default: Any
    help: str
    valid: str
    accepts: Callable[[Any], bool]
    read: Callable[[str], Any] | None
    placeholder: str = ""


def _option(rule: Rule) -> Any:
    return dataclasses.field(default=rule.default, metadata={"rule": rule})


def _word(text: str) -> Any:
    word = text.strip().lower()
    return int(word) if word.isdecimal() else None if word == "none" else word


def _switch(default: bool, help: str) -> Any:
    def read(text: str) -> Any:
        return _TRUTHS.get(text.strip().lower(), text)

    return _option(Rule(default, help, "True or False", lambda x: isinstance(x, bool), read))


def _choice(*choices: str, help: str) -> Any:
    """The first is the default."""
    valid = " or ".join(map(repr, choices))
    placeholder = "{" + ",".join(choices) + "}"
    return _option(Rule(choices[0], help, valid, lambda x: x in choices, _word, placeholder))


def _count(help: str) -> Any:
    def accepts(value: Any) -> bool:
        return value is None or (type(value) is int and value > 0)

    return _option(Rule(None, help, "a positive integer or None", accepts, _word, "N"))


def _directory(help: str) -> Any:
    def accepts(value: Any) -> bool:
        return value is None or (isinstance(value, (str, os.PathLike)) and value != "")

    def read(text: str) -> str | None:
        return None if _word(text) is None else text

    return _option(Rule(None, help, "a directory or None", accepts, read, "DIR"))


def _function(help: str) -> Any:
    return _option(Rule(None, help, "a function or None", lambda x: x is None or callable(x), None))


@dataclasses.dataclass(frozen=True)
class Options:
    """The one list of them, from which the keywords, the flags and the variables are made."""

    strict: bool = _switch(False, "raise where stock raises for misuse and I/O")
    fraction: Literal["always", "nonfinite"] = _choice(
        "always", "nonfinite", help="when to write the non-finite fraction"
    )
    keep_nonfinite_scalars: bool = _switch(False, "write NaN and Inf scalars as stock does")
    stop_after: int | None = _count("stop once one tag is non-finite in this many records in a row")
    estimator_nan_loss: Literal["raise", "stop", "continue"] = _choice(
        "raise", "stop", "continue", help="what an Estimator does when its loss is NaN"
    )
    keep_last_finite: bool = _switch(True, "preserve the last checkpoint with finite weights")
    disable: bool = _switch(False, "stock behaviour throughout")
    watch: bool = _switch(False, "check each update, and name the op where NaN or Inf is born")
    watch_histograms: int | None = _count(
        "with watch, log each gradient's histogram every so many updates"
    )
    bad_update: Literal["apply", "skip", "stop"] = _choice(
        "apply", "skip", "stop", help="what to do with an update that is not finite; implies watch"
    )
    skip_spikes: bool = _switch(
        False, "also skip an update whose gradients spike; implies bad_update skip"
    )
    save_findings: str | os.PathLike[str] | None = _directory(  # noqa: RUF009
        "where to save each finding with its batch and weights; implies watch"
    )
    on_finding: Callable[[Finding], object] | None = _function(
        "what to call with each finding and warning; implies watch"
    )

    @property
    def waits_for_records(self) -> bool:
        """Whether a record must be judged before the program goes on, since it may end it."""
        return self.strict or bool(self.stop_after)


RULES: dict[str, Rule] = {
    field.name: field.metadata["rule"] for field in dataclasses.fields(Options)
}
FLAGS = [name for name, rule in RULES.items() if rule.read]
"""The options that can also be given as flags and as variables."""

_current: Options | None = None

on_watch: list[Callable[[], None]] = []
"""Each is called when `watch` is switched on, which needs patches of its own."""


def current() -> Options:
    global _current
    if _current is None:
        _current = _from_environment()
    return _current


class _Unchanged:
    def __repr__(self) -> str:
        return "<unchanged>"


def takes(declared: Callable[P, Options]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Gives a function of `**changes` the `declared` keywords, for checkers, editors and help."""

    def decorate(function: Callable[..., R]) -> Callable[P, R]:
        @functools.wraps(function)
        def checked(**changes: object) -> R:
            for name, value in changes.items():
                _check(name, value, spelled=name)
            return function(**changes)

        keywords = [
            each.replace(kind=each.KEYWORD_ONLY, default=_Unchanged())
            for each in inspect.signature(declared).parameters.values()
        ]
        lines = "".join(f"        {name}: {x.help}; {x.valid}.\n" for name, x in RULES.items())
        raises = "ValueError: for an unknown name or an invalid value. No option is changed then."
        checked.__doc__ = f"{function.__doc__}\n    Args:\n{lines}\n    Raises:\n        {raises}\n"
        vars(checked)["__signature__"] = inspect.signature(function).replace(parameters=keywords)
        return checked  # type: ignore[return-value]

    return decorate


@takes(Options)
def configure(**changes: Any) -> None:
    """Changes the given options for the whole process, and leaves the others as they are.

    Graphs and `tf.function`s keep the options they were built with, so call this at start-up.

    >>> safesummary.configure(stop_after=20, fraction="nonfinite")
    """
    global _current
    was_watching = current().watch
    if changes.get("bad_update") == "apply":
        changes.setdefault("skip_spikes", False)
    _current = _with_implied(dataclasses.replace(current(), **changes))
    if _current.watch and not was_watching:
        for listener in on_watch:
            listener()


def _with_implied(changes: Options) -> Options:
    if changes.skip_spikes and changes.bad_update == "apply":
        changes = dataclasses.replace(changes, bad_update="skip")
    has_use = changes.save_findings is not None or changes.on_finding is not None
    return dataclasses.replace(
        changes, watch=changes.watch or has_use or changes.bad_update != "apply"
    )


def variable(name: str) -> str:
    return ENV_PREFIX + name.upper()


def parse(name: str, text: str, spelled: str) -> Any:
    """Reads an option from a flag or variable, which an error names as `spelled`."""
    read = RULES[name].read if name in RULES else None
    if read is None:
        names = ", ".join(map(variable, FLAGS))
        raise ValueError(f"safesummary: unknown option {spelled}; use one of {names}")
    value = read(text)
    _check(name, value, spelled)
    return value


def _check(name: str, value: Any, spelled: str) -> None:
    if name not in RULES:
        raise ValueError(f"safesummary: unknown option {spelled}; use one of {', '.join(RULES)}")
    if not RULES[name].accepts(value):
        raise ValueError(f"safesummary: {spelled} must be {RULES[name].valid}, not {value!r}")


def _from_environment() -> Options:
    options = {}
    for key, text in os.environ.items():
        if key.startswith(ENV_PREFIX) and text:
            name = key[len(ENV_PREFIX) :].lower()
            options[name] = parse(name, text, spelled=key)
    return _with_implied(Options(**options))

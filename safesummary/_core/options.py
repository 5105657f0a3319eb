"""The options: their names, their valid values, and their spelling in the environment."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, TypeVar, cast

if TYPE_CHECKING:
    from typing import Literal

    Fraction = Literal["always", "nonfinite"]
    NanLoss = Literal["raise", "stop", "continue"]
    BadUpdate = Literal["apply", "skip", "stop"]

F = TypeVar("F", bound=Callable[..., object])

ENV_PREFIX = "SAFESUMMARY_"


class _Keep:
    def __repr__(self) -> str:
        return "<unchanged>"


KEEP: Any = _Keep()


class Options(NamedTuple):
    strict: bool = False
    fraction: str = "always"
    keep_nonfinite_scalars: bool = False
    stop_after: int | None = None
    estimator_nan_loss: str = "raise"
    keep_last_finite: bool = True
    disable: bool = False
    watch: bool = False
    watch_histograms: int | None = None
    bad_update: str = "apply"
    save_findings: str | os.PathLike[str] | None = None

    @property
    def waits_for_records(self) -> bool:
        """Whether a record must be judged before the program goes on, since it may end it."""
        return self.strict or bool(self.stop_after)


class Rule(NamedTuple):
    valid: str
    accepts: Callable[[Any], bool]
    help: str
    placeholder: str = ""
    """What stands for the flag's value in the command's help."""


def _switch(help: str) -> Rule:
    return Rule("True or False", lambda value: isinstance(value, bool), help)


def _choice(*choices: str, help: str) -> Rule:
    placeholder = "{" + ",".join(choices) + "}"
    return Rule(" or ".join(map(repr, choices)), lambda value: value in choices, help, placeholder)


def _count(help: str) -> Rule:
    return Rule(
        "a positive integer or None",
        lambda value: value is None or (type(value) is int and value > 0),
        help,
        "N",
    )


RULES = {
    "strict": _switch("raise where stock raises for misuse and I/O"),
    "fraction": _choice("always", "nonfinite", help="when to write the non-finite fraction"),
    "keep_nonfinite_scalars": _switch("write NaN and Inf scalars as stock does"),
    "stop_after": _count("stop once one tag is non-finite in this many records in a row"),
    "estimator_nan_loss": _choice(
        "raise", "stop", "continue", help="what an Estimator does when its loss is NaN"
    ),
    "keep_last_finite": _switch("preserve the last checkpoint with finite weights"),
    "disable": _switch("stock behaviour throughout"),
    "watch": _switch("check each update, and name the op where NaN or Inf is born"),
    "watch_histograms": _count("with watch, log each gradient's histogram every so many updates"),
    "bad_update": _choice(
        "apply", "skip", "stop", help="what to do with an update that is not finite; implies watch"
    ),
    "save_findings": Rule(
        "a directory or None",
        lambda value: value is None or (isinstance(value, (str, os.PathLike)) and value != ""),
        "where to save each finding with its batch and weights; implies watch",
        "DIR",
    ),
}

_current: Options | None = None

on_watch: list[Callable[[], None]] = []
"""Each is called when `watch` is switched on, which needs patches of its own."""


def current() -> Options:
    global _current
    if _current is None:
        _current = _from_environment()
    return _current


def documented(function: F) -> F:
    """For a function of the options: lists them in its help, and names the valid ones on a slip."""

    @functools.wraps(function)
    def checked(**changes: object) -> object:
        for name, value in changes.items():
            if value is not KEEP:
                _check(name, value, spelled=name)
        return function(**changes)

    lines = (f"        {name}: {rule.help}; {rule.valid}.\n" for name, rule in RULES.items())
    raises = "ValueError: for an unknown name or an invalid value. No option is changed then."
    checked.__doc__ = (
        f"{function.__doc__}\n    Args:\n{''.join(lines)}\n    Raises:\n        {raises}\n"
    )
    return cast(F, checked)


@documented
def configure(
    *,
    strict: bool = KEEP,
    fraction: Fraction = KEEP,
    keep_nonfinite_scalars: bool = KEEP,
    stop_after: int | None = KEEP,
    estimator_nan_loss: NanLoss = KEEP,
    keep_last_finite: bool = KEEP,
    disable: bool = KEEP,
    watch: bool = KEEP,
    watch_histograms: int | None = KEEP,
    bad_update: BadUpdate = KEEP,
    save_findings: str | os.PathLike[str] | None = KEEP,
) -> None:
    """Changes the given options for the whole process, and leaves the others as they are.

    Graphs and `tf.function`s keep the options they were built with, so call this at start-up.

    >>> safesummary.configure(stop_after=20, fraction="nonfinite")
    """
    changes = {name: value for name, value in locals().items() if value is not KEEP}
    global _current
    was_watching = current().watch
    _current = _with_implied(current()._replace(**changes))
    if _current.watch and not was_watching:
        for listener in on_watch:
            listener()


def _with_implied(changes: Options) -> Options:
    needs_watch = changes.bad_update != "apply" or changes.save_findings is not None
    return changes._replace(watch=changes.watch or needs_watch)


def variable(name: str) -> str:
    return ENV_PREFIX + name.upper()


def parse(name: str, text: str, spelled: str) -> Any:
    """Reads an option from a flag or variable, which an error names as `spelled`."""
    value: Any = text.strip().lower()
    if isinstance(Options._field_defaults.get(name), bool):
        truths = dict.fromkeys(("1", "true", "yes", "on"), True)
        truths.update(dict.fromkeys(("0", "false", "no", "off"), False))
        value = truths.get(value, text)
    elif name == "save_findings" and value != "none":
        value = text
    elif value.isdecimal():
        value = int(value)
    elif value == "none":
        value = None
    _check(name, value, spelled)
    return value


def _check(name: str, value: Any, spelled: str) -> None:
    if name not in RULES:
        names = map(variable, RULES) if spelled.startswith(ENV_PREFIX) else RULES
        raise ValueError(f"safesummary: unknown option {spelled}; use one of {', '.join(names)}")
    if not RULES[name].accepts(value):
        raise ValueError(f"safesummary: {spelled} must be {RULES[name].valid}, not {value!r}")


def _from_environment() -> Options:
    options = {}
    for key, text in os.environ.items():
        if key.startswith(ENV_PREFIX) and text:
            name = key[len(ENV_PREFIX) :].lower()
            options[name] = parse(name, text, spelled=key)
    return _with_implied(Options(**options))

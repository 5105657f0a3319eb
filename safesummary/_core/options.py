"""The options: their names, their valid values, and their spelling in the environment."""

from __future__ import annotations

import os
from typing import Any, Callable, NamedTuple

ENV_PREFIX = "SAFESUMMARY_"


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


class Rule(NamedTuple):
    valid: str
    accepts: Callable[[Any], bool]
    help: str


def _switch(help: str) -> Rule:
    return Rule("True or False", lambda value: isinstance(value, bool), help)


def _choice(*choices: str, help: str) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda value: value in choices, help)


def _count(help: str) -> Rule:
    return Rule(
        "a positive integer or None",
        lambda value: value is None or (type(value) is int and value > 0),
        help,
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
}

_current: Options | None = None


def current() -> Options:
    global _current
    if _current is None:
        _current = _from_environment()
    return _current


def configure(**options: Any) -> None:
    """Changes the given options for the whole process, and leaves the others as they are.

    Graphs and `tf.function`s keep the options they were built with, so call this at start-up.

    Raises:
        ValueError: for an unknown name or an invalid value. No option is changed then.
    """
    global _current
    for name, value in options.items():
        _check(name, value, spelled=name)
    _current = current()._replace(**options)


def variable(name: str) -> str:
    return ENV_PREFIX + name.upper()


def parse(name: str, text: str, spelled: str) -> Any:
    """Reads an option from a flag or variable, which an error names as `spelled`."""
    value: Any = text.strip().lower()
    if isinstance(Options._field_defaults.get(name), bool):
        truths = dict.fromkeys(("1", "true", "yes", "on"), True)
        truths.update(dict.fromkeys(("0", "false", "no", "off"), False))
        value = truths.get(value, text)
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
    return Options(**options)

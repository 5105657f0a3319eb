"""Which versions of TensorFlow are protected, and the one message about any other."""

from __future__ import annotations

import importlib
import re
from typing import Any

from . import ledger


def parse(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check(version: str) -> bool:
    """Whether this TensorFlow is one that we protect. Says so once if it is too old, or untried."""
    numbers = parse(version)
    supported = numbers == (1, 15) or numbers >= (2, 10)
    if not supported and ledger.is_first_time("tensorflow", "version"):
        ledger.say(
            f"TensorFlow {version} is not supported (1.15, and 2.10 and later, are): the TF2 "
            "summary API runs as stock's, unprotected, and only the graph API is protected."
        )
    if numbers >= (3,) and ledger.is_first_time("tensorflow", "version"):
        ledger.say(
            f"this release was not tested with TensorFlow {version}. It treats it as "
            "TensorFlow 2, and names any part that it has to leave unprotected."
        )
    return supported


def import_tensorflow() -> Any:
    """Without `_tf`, which can fail on a TensorFlow whose private parts have moved."""
    try:
        return importlib.import_module("tensorflow")
    except ModuleNotFoundError:
        return importlib.import_module("safesummary._tf")  # which says how to install it


def say_unusable(version: str, error: Exception) -> None:
    if ledger.is_first_time("tensorflow", "unusable"):
        ledger.say(
            f"this release cannot use TensorFlow {version} ({type(error).__name__}: {error}). "
            "Summaries run as stock's, unprotected."
        )

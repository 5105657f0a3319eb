"""Which versions of TensorFlow are protected, and the one message about any other."""

from __future__ import annotations

import re

from . import ledger


def parse(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check(version: str) -> bool:
    """Whether this TensorFlow is supported. If not, says so once."""
    supported = parse(version) == (1, 15) or parse(version) >= (2, 10)
    if not supported and ledger.is_news("tensorflow", "version"):
        ledger.say(
            f"TensorFlow {version} is not supported (1.15, and 2.10 and later, are): the TF2 "
            "summary API runs as stock's, unprotected, and only the graph API is protected."
        )
    return supported

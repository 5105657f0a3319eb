"""The names of the scalars written beside a summary. Writers and readers share them."""

from __future__ import annotations

import re
from typing import NamedTuple

PREFIX = "nonfinite/"
FRACTION = "fraction"
KINDS = ("nan", "posinf", "neginf")
LEAVES = (FRACTION, *KINDS)
KIND_LABELS = ("NaN", "+Inf", "-Inf")

# TensorBoard opens on the first group of tags, and "!" sorts before letters.
OVERVIEW = "!nonfinite/tags"
FIRST = "!nonfinite/first: "
"""With the first bad tag appended, since that screen shows no text but the names of charts."""
ONSET = "!nonfinite/onset"
STOPPED = "!nonfinite/stopped"

_COMPANION = re.compile(rf"{PREFIX}(.*)/({FRACTION}|{'|'.join(KINDS)})", re.DOTALL)


class Companion(NamedTuple):
    tag: str
    leaf: str


def companion(tag: str, leaf: str) -> str:
    return f"{PREFIX}{tag}/{leaf}"


def on_replica(tag: str, replica: int) -> str:
    return f"{tag}/replica_{replica}"


def parse(name: str) -> Companion | None:
    match = _COMPANION.fullmatch(name)
    return Companion(*match.groups()) if match else None


def owner(name: str) -> str:
    """The tag that a v1 image or audio value was logged under: stock appends to it."""
    return re.sub(r"/(image|audio)(/\d+)?$", "", name)


def printable(text: str) -> str:
    """`text` with everything that a terminal would act on spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)

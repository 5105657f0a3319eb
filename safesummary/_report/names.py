"""What a tag's name tells: whose it is, and what its steps count."""

from __future__ import annotations

import os
import re
from typing import Callable, Collection

from .._core import paths
from .results import Growth, Onset, TagReport

ROLL_UP = "!nonfinite/"
HPARAMS = "_hparams_/"
WATCH = "watch/"
FINDING = WATCH + "finding"
SKIPS = "/skipped_updates"
WEIGHT_NORM = "/weight_norm"

STEP = "step"
EPOCH = "epoch"
ITERATION = "iteration"

# Keras names a weight `dense/kernel/histogram`, or in older versions `dense/kernel_0`.
_BY_EPOCH = re.compile(r"^epoch_|/(histogram|image)$|/(kernel|bias|gamma|beta|moving_[a-z]+)_0$")

Clock = Callable[[str], str]
"""Gives what a tag's steps count."""


def clock_for(directory: str, logged: Collection[str]) -> Clock:
    """Keras' callback logs by epoch, by batch and by iteration into one run."""
    by_keras = paths.is_keras_run(directory)
    by_keras |= "batch_loss" in logged
    if not (by_keras and "epoch_loss" in logged):
        return lambda tag: STEP
    return _keras_clock


def _keras_clock(tag: str) -> str:
    return ITERATION if tag.endswith("_vs_iterations") else EPOCH if _BY_EPOCH.search(tag) else STEP


def is_gauge(tag: str) -> bool:
    return tag.startswith(WATCH) and tag.endswith((SKIPS, WEIGHT_NORM))


def is_evaluation(directory: str) -> bool:
    name = os.path.basename(paths.absolute(directory))
    return paths.is_part_of_a_run(name) and not name.startswith("train")


def unit(logged: Onset | TagReport | Growth) -> str:
    """What the text calls a tag's steps. Watch's count updates from 1, as its findings do."""
    return "update" if logged.tag.startswith(WATCH) else logged.clock


def moment(step: int, clock: str) -> str:
    """A step as the user knows it: Keras prints `Epoch 1/9` for the one that it logs as 0."""
    return f"{clock} {number(step, clock)}"


def number(step: int, clock: str) -> int:
    return step + (clock == EPOCH)


def natural(name: str) -> list[str | int]:
    """A key that sorts `trial2` before `trial10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

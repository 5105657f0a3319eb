"""What a path tells by its spelling alone."""

from __future__ import annotations

import os
import re

_PART_OF_A_RUN = re.compile(r"train(ing)?|val(id(ation)?)?|test|eval.*")


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    return os.path.abspath(path) if is_local(path) else path.rstrip("/")


def is_keras_run(directory: str) -> bool:
    """Whether it has one of the two names that Keras' TensorBoard callback gives its runs."""
    return os.path.basename(absolute(directory)) in ("train", "validation")


def is_part_of_a_run(directory: str) -> bool:
    """Whether it is named for a phase, as when one run logs training and evaluation apart."""
    return bool(_PART_OF_A_RUN.fullmatch(os.path.basename(directory)))


def home(directory: str) -> str:
    """The directory that holds all the phases of the run that logs to `directory`."""
    return os.path.dirname(directory) if is_part_of_a_run(directory) else directory

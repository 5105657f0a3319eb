"""Keeps the work of watch from touching the program: its errors, its warnings and its ops."""

from __future__ import annotations

import contextlib
from typing import Iterator

import numpy as np

from .. import _tf
from .._core import ledger, options
from .._core.guard import Fault, guard
from .._tf import tf
from .._tf.training import graphs

NOT_PUT_BACK = "cannot put back what this step writes"


def is_wanted() -> bool:
    """Whether what is being run or traced now is to be watched."""
    return options.current().watch and not _tf.building_for_export()


@contextlib.contextmanager
def warn_on_error(outcome: str) -> Iterator[None]:
    """Watching is work that stock does not do, so its failures only warn, even with `strict`.

    NumPy says nothing in here, because the values that we look at are often NaN.
    """
    with guard("watch", outcome, outcome, lenient=True), np.errstate(all="ignore"):
        yield


@contextlib.contextmanager
def building(outcome: str) -> Iterator[None]:
    """For making our own ops, which must leave no mark on the program's."""
    own = graphs.making_own_ops()
    with warn_on_error(outcome), _tf.without_op_callbacks(), own, tf.name_scope("watch"):
        yield


@contextlib.contextmanager
def undoing(outcome: str = NOT_PUT_BACK, makes_ops: bool = True) -> Iterator[None]:
    """Guards work without which no finding may claim that a step was undone."""
    with building(outcome) if makes_ops else warn_on_error(outcome):
        try:
            yield
        except Exception:
            ledger.undoing_gaps.add(outcome)
            raise


def unwatched() -> str:
    """The outcome of a fault that keeps an update from being checked."""
    if options.current().bad_update == "apply":
        return "left this update unwatched"
    return "left this update unwatched, and cannot skip it"


def cannot_watch(detail: str) -> Fault:
    return Fault("watch", detail, unwatched(), None)

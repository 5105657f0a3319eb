"""Around a Session's `run`, which is a step if it reaches an update."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Sequence

from ..._core import options
from ..._core.guard import Fault
from ..._tf import tf
from ..guarding import unwatched, warn_on_error
from ..step import by_hand
from ..step.differentiations import Differentiations
from ..step.session import Feeds, SessionStep, names_of, updates_in
from ..step.session_graph import WatchedGraph


def run(
    stock: Callable[..., Any],
    session: Any,
    fetches: Any,
    feed_dict: Feeds = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    by_hand.seen.gradients |= bool(Differentiations.of(session.graph))
    feeds = feed_dict or {}
    step = None
    if WatchedGraph.of(session.graph).updates:
        # If variables are not initialized, the program's own run will say so.
        with warn_on_error(unwatched()), contextlib.suppress(tf.errors.FailedPreconditionError):
            step = SessionStep(session, functools.partial(stock, session), fetches, feeds)
    if step is None or not step.is_wanted():
        return stock(session, fetches, feed_dict, *args, **kwargs)
    both = fetches, step.fetches
    results, fetched = stock(session, both, {**feeds, **step.feeds}, *args, **kwargs)
    step.end(fetched)
    return results


def check_loss(stock: Callable[..., None], hook: Any, run_context: Any, run_values: Any) -> None:
    """Around an Estimator's check of its loss, which is to see the run without a skipped batch."""
    if not WatchedGraph.of(run_context.session.graph).was_skipped:
        stock(hook, run_context, run_values)


def make_callable(stock: Callable[..., Any], session: Any, fetches: Any, *a: Any, **k: Any) -> Any:
    _say_if_unseen(session, names_of(fetches))
    return stock(session, fetches, *a, **k)


def callable_from(stock: Callable[..., Any], session: Any, callable_options: Any) -> Any:
    _say_if_unseen(session, [*callable_options.fetch, *callable_options.target])
    return stock(session, callable_options)


def _say_if_unseen(session: Any, fetched: Sequence[str]) -> None:
    with warn_on_error(unwatched()):
        if options.current().bad_update != "apply" and updates_in(session.graph, fetched):
            detail = "it does not see the runs of `Session.make_callable`"
            raise Fault("callable", detail, "cannot skip an update that is made through one", None)

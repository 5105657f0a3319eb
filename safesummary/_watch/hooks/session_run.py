"""Around a Session's `run`, which is a step if it reaches an update."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Sequence

from ..._tf import tf, v1
from ..._tf.training import graphs
from ..guarding import is_wanted, unwatched, warn_on_error
from ..step import by_hand
from ..step.differentiations import Differentiations
from ..step.session import routes
from ..step.session.step import Feeds, SessionStep
from ..step.session.updates import WatchedGraph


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
    with contextlib.ExitStack() as stack:
        # If variables are not initialized, the program's own run will say so.
        with warn_on_error(unwatched()), contextlib.suppress(tf.errors.FailedPreconditionError):
            if is_wanted() or WatchedGraph.of(session.graph).updates:
                found = SessionStep(session, functools.partial(stock, session), fetches, feeds)
                if found.is_wanted():
                    stack.push(lambda error, *_: found.fail() if error else None)
                    stack.enter_context(found.keeping())
                    step = found
        if step is None:
            return stock(session, fetches, feed_dict, *args, **kwargs)
        both = fetches, step.fetches
        results, fetched = stock(session, both, {**feeds, **step.feeds}, *args, **kwargs)
        step.put_back(fetched)
    step.end()
    return results


def add_checks(stock: Callable[[], Any]) -> Any:
    """Around `add_check_numerics_ops`, which is to check the program's tensors and none of ours."""
    if tf.executing_eagerly():
        return stock()
    with graphs.hiding_own_ops(v1.get_default_graph()):
        return stock()


def check_loss(stock: Callable[..., None], hook: Any, run_context: Any, run_values: Any) -> None:
    """Around an Estimator's check of its loss, which is to see the run without a skipped batch."""
    if not WatchedGraph.of(run_context.session.graph).was_skipped:
        stock(hook, run_context, run_values)


def make_callable(
    stock: Callable[..., Any], session: Any, fetches: Any, feed_list: Any = None, *a: Any, **k: Any
) -> Any:
    if not feed_list:  # with one, TensorFlow calls `run`
        _say_if_unseen(session, routes.names_of(fetches))
    return stock(session, fetches, feed_list, *a, **k)


def callable_from(stock: Callable[..., Any], session: Any, callable_options: Any) -> Any:
    _say_if_unseen(session, [*callable_options.fetch, *callable_options.target])
    return stock(session, callable_options)


def _say_if_unseen(session: Any, fetched: Sequence[str]) -> None:
    with warn_on_error(unwatched()):
        reached = routes.reached_by(session.graph, fetched) if is_wanted() else set()
        routes.say_if_built_unseen(reached)
        if any(update.gate in reached for update in WatchedGraph.of(session.graph).updates):
            routes.say_unwatched("makes an update through a callable, whose runs watch cannot see")

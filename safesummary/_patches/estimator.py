"""What happens when an Estimator, or any monitored Session, finds that its loss is NaN."""

from __future__ import annotations

from typing import Any, Callable, List

import numpy as np

from .._core import ledger, options
from .._core.guard import guard
from .._tf import state_of, v1
from .._tf.training import private_state
from . import checkpoints

_ACTIONS = {"raise": "raising", "stop": "stopping", "continue": "carrying on"}


class _SummaryHooks(List[Any]):
    """The SummarySaverHooks of one graph."""


def begin_summaries(stock: Callable[..., None], hook: Any) -> None:
    stock(hook)
    state_of(v1.get_default_graph(), _SummaryHooks).append(hook)


def after_run(stock: Callable[..., None], hook: Any, run_context: Any, run_values: Any) -> None:
    if not np.isnan(run_values.results).any():
        return stock(hook, run_context, run_values)
    policy = options.current().estimator_nan_loss if private_state.hook_raises(hook) else "stop"
    if not vars(hook).get("_safesummary_told"):
        hook._safesummary_told = True
        for summary_hook in state_of(run_context.session.graph, _SummaryHooks):
            with guard("NaN loss", "error", "left this step's summaries out", lenient=True):
                _write_summaries(summary_hook, run_context)
        _explain(policy)
    if policy == "raise":
        stock(hook, run_context, run_values)
    elif policy == "stop":
        run_context.request_stop()
    return None


def _write_summaries(hook: Any, run_context: Any) -> None:
    """Summaries run only every so many steps, so this step's may have to be run now."""
    writer, global_step, pending = private_state.hook_summaries(hook)
    if writer is None:
        return
    try:
        if pending:
            feed = run_context.original_args.feed_dict
            step, summaries = run_context.session.run([global_step, pending], feed)
            for summary in summaries:
                writer.add_summary(summary, step)
    finally:
        writer.flush()


def _explain(policy: str) -> None:
    tags = ledger.name_first_tags(ledger.status().nonfinite) or "none of the logged tags"
    checkpoint = checkpoints.last_finite() or "none was saved by this process"
    ledger.say(
        f"the loss is NaN; {_ACTIONS[policy]} (estimator_nan_loss={policy!r}). "
        f"Not finite: {tags}. Last finite checkpoint: {checkpoint}"
    )

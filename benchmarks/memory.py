"""The peak memory of one histogram. Runs without oneDNN, whose allocator's pool would hide it."""

from . import per_call, resources


def measure(logdir, quick, size, vary, cross):
    for case, contenders in per_call.cases(logdir, size, vary, cross):
        rows, working = per_call.warm_up(contenders)
        for name, row in rows.items():
            found = {"extra_mb": resources.extra_mb(working[name])} if name in working else row
            yield {**case, "contender": name, **found}

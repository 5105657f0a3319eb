"""Times logging in real models on a GPU, and prints one table with the aims."""

import argparse
import concurrent.futures
import contextlib
import functools
import importlib
import json
import multiprocessing
import os
import pathlib
import sys
import tempfile
import threading
import time

from .. import output, worker

JOBS = [
    *(
        ("steps", {"model": model, "mode": mode})
        for model in ("ResNet-50", "GPT-2 small")
        for mode in ("XLA", "no XLA", "fit")
    ),
    ("session", {}),
    ("counting", {}),
]
QUICK_JOBS = [
    job for job in JOBS if job[1].get("model") != "GPT-2 small" or job[1]["mode"] == "no XLA"
]
"""Every model and every mode, but not every pair."""

AIMS = {
    "the loss": ("no logging", 1.01),
    "watch": ("no logging", 1.01),
    "everything": ("no logging", 1.05),
    "safesummary.histogram": ("two reads", 2),
}
"""For a contender: its baseline, and the most that it may take of that time."""


def _measure(section, job, quick, warm, turn):
    import safesummary

    @contextlib.contextmanager
    def alone():
        warm.wait()
        with turn:
            yield
        warm.wait()  # a process that is shutting down would disturb the next one's times

    try:
        module = importlib.import_module(f"{__package__}.{section}")
        with tempfile.TemporaryDirectory() as logdir:
            rows = list(module.measure(logdir, quick, alone, **job))
            status = safesummary.status()
    except Exception as error:
        warm.abort()
        if isinstance(error, threading.BrokenBarrierError):
            return []  # another process has failed, and says why
        raise RuntimeError(f"{section} {job} failed; if memory ran out, try --jobs 1") from error
    if any(status) or status.findings:
        raise RuntimeError(f"{section} {job} was not healthy, so its times mean nothing: {status}")
    return rows


def _side_by_side(jobs, quick):
    """Compiling takes most of the time, so the jobs do that together. Each is then timed alone."""
    # By its full name, because a spawned process does not import a package's `__main__`.
    measure = importlib.import_module(f"{__package__}.__main__")._measure
    context = multiprocessing.get_context("spawn")
    pool = concurrent.futures.ProcessPoolExecutor(len(jobs), context)
    with context.Manager() as manager, pool:
        shared = quick, manager.Barrier(len(jobs)), manager.Lock()
        futures = [pool.submit(measure, *job, *shared) for job in jobs]
        return [(job[0], row) for job, future in zip(jobs, futures) for row in future.result()]


def _in_this_process(jobs):
    """For a quick run, in which starting TensorFlow would take most of the time."""
    measure = functools.partial(
        _measure, quick=True, warm=threading.Barrier(1), turn=threading.Lock()
    )
    return [(job[0], row) for job in jobs for row in measure(*job)]


def _aims(rows):
    ms = {(row["case"], row["contender"]): row["ms"] for row in rows}
    for (case, name), own in ms.items():
        if name in AIMS:
            baseline, most = AIMS[name]
            ratio = own / ms[case, baseline]
            yield {
                "case": case,
                "contender": name,
                "baseline": baseline,
                "ratio": ratio,
                "most": most,
            }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny models: checks that it works")
    parser.add_argument("--jobs", type=int, help="processes that share the GPU; 4 by default")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("benchmark-results"))
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

    start = time.monotonic()
    (machine,) = worker.run("machine", "cpu", quick=args.quick)
    if "gpu" not in machine["devices"] and not args.quick:
        raise SystemExit("TensorFlow finds no GPU. With --quick, this checks itself on the CPU.")
    found = []
    at_once = args.jobs or 4
    plan = QUICK_JOBS if args.quick else JOBS
    for index in range(0, len(plan), at_once):
        jobs = plan[index : index + at_once]
        print(f"[{index + len(jobs)}/{len(plan)}] {jobs}", file=sys.stderr)
        is_light = args.quick and not args.jobs
        found += _in_this_process(jobs) if is_light else _side_by_side(jobs, args.quick)

    results = {"machine": machine, "quick": args.quick, "seconds": time.monotonic() - start}
    for section, row in found:
        results.setdefault(section, []).append({"device": machine["devices"][-1], **row})
    results["aims"] = list(_aims(row for _, row in found))
    table = output.markdown(results)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "gpu.json").write_text(json.dumps(results, indent=1))
    (args.out / "gpu.md").write_text(table, encoding="utf-8")
    print(f"{table}\nWritten to {args.out}/ after {results['seconds']:.0f} s")


if __name__ == "__main__":
    main()

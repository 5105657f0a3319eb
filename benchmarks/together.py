"""Several sections in one process. In a quick run, starting TensorFlow would take the longest."""

import importlib
import tempfile

import safesummary


def measure(logdir, quick, plan):
    for section, job in plan:
        module = importlib.import_module(f"benchmarks.{section}")
        for row in module.measure(tempfile.mkdtemp(dir=logdir), quick=quick, **job):
            yield {"section": section, **row}
        if safesummary.status().dropped:
            raise SystemExit(f"{section} {job} dropped summaries: {safesummary.status().dropped}")

"""Reads what `export` wrote."""

import json

BUCKETS = 30
MANY = 128
SHIPPED = "rows", f"rows, as {MANY} tensors"
STEPS = "steps.json"


def load(directory):
    bundles = [json.loads(path.read_text()) for path in directory.glob("*-*.json")]
    if not bundles:
        raise SystemExit(f"No kernels in {directory}/: run python -m benchmarks.gpu.export")
    return sorted(bundles, key=lambda bundle: (bundle["size"], bundle["dtype"]))

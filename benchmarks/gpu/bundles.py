"""Reads what `export` wrote."""

import json


def load(directory):
    bundles = [json.loads(path.read_text()) for path in directory.glob("*.json")]
    if not bundles:
        raise SystemExit(f"No kernels in {directory}/: run python -m benchmarks.gpu.export")
    return sorted(bundles, key=lambda bundle: (bundle["size"], bundle["dtype"]))


def designs(bundle):
    """The names of the candidate binning kernels. Each runs after the one named "range"."""
    return [name for name in bundle["programs"] if name.endswith("lanes")]

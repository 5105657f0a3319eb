"""Compiles what `export` wrote for an H100 without one, and fails if a count is over its limit."""

import argparse
import json
import os
import pathlib

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax
from jax.experimental import topologies
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib import xla_client

from .. import output, targets
from . import bundles, hlo

COLUMNS = {
    "launches": "launches",
    "bytes": "MB",
    "copied": "MB of copies",
    "instructions": "instructions a value",
    "float64": "float64 a value",
    "scratch": "scratch, MB",
    "waits": "conditionals and loops",
    "scatters": "scatters",
}
LIMITS = {
    ("16M float32", "planes"): (14, 235, 0, 55, 0, 36, 0, 0),
    ("16M float32", "planes" + bundles.AS_MANY): (14, 205, 0, 86, 0, 32, 0, 0),
    ("mlp", "record_if"): (18, 7, 0, 85, 0, 1, 0, 0),
    ("two blocks", "the loss"): (5, 1, 0, 0, 0, 1, 0, 0),
    ("two blocks", "histograms"): (44, 345, 0, 85, 0, 8, 0, 0),
    ("two blocks", "record_if"): (54, 470, 0, 85, 0, 12, 1, 0),
    ("two blocks", "record_if, not recorded"): (33, 120, 0, 1, 0, 12, 1, 0),
    ("two blocks", "watch"): (19, 260, 0, 22, 0, 8, 0, 0),
    ("two blocks", "skip"): (22, 265, 0, 23, 0, 8, 0, 0),
}
"""The most that a case may add to its step, in the order of the columns."""

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 4 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000
}
"""


def _compile(text, device):
    with mlir.make_ir_context():
        return device.client.compile(
            ir.Module.parse(text),
            executable_devices=xla_client.DeviceList((device,)),
            compile_options=xla_client.CompileOptions(),
        )


def figures(text, values, device):
    """For each branch that the program can take: its name, and a figure for each column."""
    executable = _compile(text, device)
    module = hlo.Module(executable.hlo_modules()[0].to_string())
    has_branch = module.count("conditional")
    for branch, name in {"true": "", "false": ", not recorded"}.items():
        found = module.work(branch)
        found["scratch"] = executable.get_compiled_memory_stats().temp_size_in_bytes
        found["waits"] = has_branch + module.count("while")
        # Under op determinism, and on about 2.10 always, TensorFlow turns a scatter into a loop.
        found["scatters"] = text.count('"stablehlo.scatter"')
        units = dict.fromkeys(["bytes", "copied", "scratch"], 1e6)
        units.update(instructions=values, float64=values)
        yield name, [found[column] / units.get(column, 1) for column in COLUMNS]
        if not has_branch:
            return


def of_kernels(bundle, device):
    for design, text in bundle["programs"].items():
        yield design, max(row for _, row in figures(text, bundle["size"], device))


def of_steps(bundle, device):
    """The first row is the step's own, and the others are what a case adds to it."""
    plain = None
    for case, text in bundle["programs"].items():
        for branch, row in figures(text, bundle["values"], device):
            yield case + branch, [own - base for own, base in zip(row, plain)] if plain else row
            plain = plain or row


def skipped_casts(directory, device):
    """XLA drops a cast from float32 to 16 bits and back. Ours must stay, or hide an overflow."""
    for kind, text in json.loads((directory / bundles.CASTS).read_text()).items():
        if f" {kind}[" not in _compile(text, device).hlo_modules()[0].to_string():
            yield f"A value that the program holds as {kind} is counted as the float32 before it."


def show(title, subject, rows):
    """Prints a table, and returns what in it is over its limit."""
    rows = list(rows)
    lines = [[name, *(f"{round(figure):,}" for figure in row)] for name, row in rows]
    print(output.table(title, ["", *COLUMNS.values()], lines), flush=True)
    return [
        f"{subject}, {name}: {column} is {figure:.1f}, and may be {limit}"
        for name, row in rows
        for column, figure, limit in zip(COLUMNS.values(), row, LIMITS.get((subject, name), ()))
        if round(figure) > limit
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=pathlib.Path, default=pathlib.Path("kernels"))
    directory = parser.parse_args().kernels
    jax.config.update("jax_enable_x64", True)
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    device = topology.devices[0]

    print(f"Compiled for an H100 by JAX {jax.__version__}, and not run.\n")
    excesses = list(skipped_casts(directory, device))
    for bundle in bundles.kernels(directory):
        subject = f"{targets.label(bundle['size'])} {bundle['dtype']}"
        excesses += show(subject, subject, of_kernels(bundle, device))
    for bundle in bundles.steps(directory):
        title = f"{bundle['model']}: {bundle['values']:,} values in weights and gradients"
        excesses += show(title, bundle["model"], of_steps(bundle, device))
    if excesses:
        raise SystemExit("\n".join(excesses))


if __name__ == "__main__":
    main()

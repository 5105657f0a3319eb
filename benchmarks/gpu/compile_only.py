"""Compiles the exported kernels for an H100 without one, and checks the shipped design's limits."""

import argparse
import json
import math
import os
import pathlib
import re
from typing import NamedTuple

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax
from jax.experimental import topologies
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib import xla_client

from .. import output, targets
from . import bundles

MOST_KERNELS = 8
PASSES = 2
MOST_SCRATCH_BYTES = 10**6
"""Many tensors are first packed, which takes one more pass and a float32 copy."""
RING_BYTES = 16 << 20
"""A step whose scratch is as large as this is copying the ring."""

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

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:,|$)")
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


class Profile(NamedTuple):
    kernels: int
    passes: int
    """The kernels that read as many values as the input has."""
    scratch_bytes: int
    wide: bool
    """Whether a kernel holds a float64 for each value."""
    atomic: bool


def _largest(shapes, dtype=r"\w+"):
    found = re.findall(dtype + r"\[([\d,]+)\]", shapes)
    return max((math.prod(map(int, each.split(","))) for each in found), default=1)


def _compile(text, device, is_deterministic=False):
    options = xla_client.CompileOptions()
    # These are the flags that TensorFlow's `enable_op_determinism()` stands for in XLA.
    options.env_option_overrides = [
        ("xla_gpu_deterministic_ops", is_deterministic),
        ("xla_gpu_exclude_nondeterministic_ops", is_deterministic),
    ]
    with mlir.make_ir_context():
        return device.client.compile(
            ir.Module.parse(text),
            executable_devices=xla_client.DeviceList((device,)),
            compile_options=options,
        )


class Step(NamedTuple):
    """On a GPU, each conditional and each loop stops the thread that launches the step."""

    conditionals: int
    loops: int
    deterministic_loops: int
    scatters: int
    """Before compiling. The XLA of about TensorFlow 2.10 turns each into a loop."""
    scratch_bytes: int


def step_profile(text, device):
    executable = _compile(text, device)
    module = executable.hlo_modules()[0].to_string()
    deterministic = _compile(text, device, is_deterministic=True).hlo_modules()[0].to_string()
    return Step(
        module.count(" conditional("),
        module.count(" while("),
        deterministic.count(" while("),
        text.count('"stablehlo.scatter"'),
        executable.get_compiled_memory_stats().temp_size_in_bytes,
    )


def profile(text, size, device):
    executable = _compile(text, device)
    module = executable.hlo_modules()[0].to_string()
    sizes = {}
    kernels = 0
    passes = 0
    for line in module.split("\nENTRY ")[1].split("\n}")[0].splitlines()[1:]:
        name, shape, opcode, operands = _INSTRUCTION.match(line).groups()
        sizes[name] = _largest(shape)
        if opcode not in _FREE:
            kernels += 1
            passes += sum(map(sizes.get, set(re.findall(r"%[\w.-]+", operands)))) >= size
    scratch = executable.get_compiled_memory_stats().temp_size_in_bytes
    return Profile(kernels, passes, scratch, _largest(module, "f64") >= size, " scatter(" in module)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=pathlib.Path, default=pathlib.Path("kernels"))
    directory = parser.parse_args().kernels
    found = bundles.load(directory)
    jax.config.update("jax_enable_x64", True)
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")

    lines = []
    met = True
    for bundle in (bundle for bundle in found if bundle["size"] == found[-1]["size"]):
        for name, text in bundle["programs"].items():
            each = profile(text, bundle["size"], topology.devices[0])
            if name in bundles.SHIPPED:
                packed = name == bundles.SHIPPED[1]
                met &= not (each.wide or each.atomic) and each.passes == PASSES + packed
                scratch = each.scratch_bytes - packed * 4 * bundle["size"]
                met &= each.kernels <= MOST_KERNELS and scratch < MOST_SCRATCH_BYTES
            case = f"{targets.label(bundle['size'])} {bundle['dtype']}"
            cells = [*each[:2], f"{each.scratch_bytes / 1e3:,.0f}", *each[3:]]
            lines.append([case, name, *map(str, cells)])
    header = ["", "design", "kernels", "passes", "scratch, KB", "float64", "atomics"]
    print(output.table(f"Compiled for an H100 by JAX {jax.__version__}, not run", header, lines))
    steps = json.loads((directory / bundles.STEPS).read_text())
    lines = []
    for name, text in steps.items():
        step = step_profile(text, topology.devices[0])
        met &= not any(step[:4]) and step.scratch_bytes < RING_BYTES
        lines.append([name, *map(str, step[:4]), f"{step.scratch_bytes / 1e3:,.0f}"])
    header = ["", "conditionals", "while loops", "with op determinism", "scatters", "scratch, KB"]
    print(output.table("A training step, likewise", header, lines))
    if not met:
        raise SystemExit("The shipped design is over its limits.")


if __name__ == "__main__":
    main()

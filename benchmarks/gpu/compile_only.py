"""Compiles the exported kernels for an H100 without one, and checks the shipped design's limits."""

import argparse
import math
import os
import pathlib
import re

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax
from jax.experimental import topologies
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib import xla_client

from .. import output, targets
from . import bundles

MOST_KERNELS, PASSES, MOST_SCRATCH_BYTES = 8, 2, 10**6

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


def profile(text, size, device):
    """The kernels launched, those of them that read `size` values or more, and scratch bytes."""
    with mlir.make_ir_context():
        executable = device.client.compile(
            ir.Module.parse(text),
            executable_devices=xla_client.DeviceList((device,)),
            compile_options=xla_client.CompileOptions(),
        )
    entry = executable.hlo_modules()[0].to_string().split("\nENTRY ")[1].split("\n}")[0]
    large, kernels, passes = set(), 0, 0
    for line in entry.splitlines()[1:]:
        name, shape, opcode, operands = _INSTRUCTION.match(line).groups()
        for dimensions in re.findall(r"\[([\d,]+)\]", shape):
            if math.prod(map(int, dimensions.split(","))) >= size:
                large.add(name)
        if opcode not in _FREE:
            kernels += 1
            passes += bool(large.intersection(re.findall(r"%[\w.-]+", operands)))
    return kernels, passes, executable.get_compiled_memory_stats().temp_size_in_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=pathlib.Path, default=pathlib.Path("kernels"))
    found = bundles.load(parser.parse_args().kernels)
    jax.config.update("jax_enable_x64", True)
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")

    lines, met = [], True
    for bundle in (bundle for bundle in found if bundle["size"] == found[-1]["size"]):
        each = {
            name: profile(text, bundle["size"], topology.devices[0])
            for name, text in bundle["programs"].items()
        }
        for name in (*bundles.designs(bundle), "stock"):
            parts = [each[name]] if name == "stock" else [each["range"], each[name]]
            kernels, passes, scratch = map(sum, zip(*parts))
            if name == bundle["shipped"]:
                met &= kernels <= MOST_KERNELS and passes == PASSES and scratch < MOST_SCRATCH_BYTES
                name += " (shipped)"
            case = f"{targets.label(bundle['size'])} {bundle['dtype']}"
            lines.append([case, name, str(kernels), str(passes), f"{scratch / 1e3:,.0f}"])
    header = ["", "design", "kernels", "passes", "scratch, KB"]
    print(output.table(f"Compiled for an H100 by JAX {jax.__version__}, not run", header, lines))
    if not met:
        raise SystemExit("The shipped design is over its limits.")


if __name__ == "__main__":
    main()

"""Whether we try XLA on a GPU, on a machine whose CUDA toolkit is made up of files."""

import contextlib

import pytest
import tensorflow as tf

from safesummary import _tf
from safesummary._measure import xla_probe

pytestmark = pytest.mark.tf2

PLACES = {
    "PATH": "path",
    "XLA_FLAGS": "named/bin",
    "system": "system/bin",
    "pip": "packages/nvidia/cuda_nvcc/bin",
    "elsewhere": "other/bin",
}


@pytest.mark.parametrize(
    "version, place, is_tried",
    [
        *(("2.15.1", place, place != "elsewhere") for place in PLACES),
        ("2.10.1", "pip", False),
        ("2.21.0", "elsewhere", False),
        ("2.22.0", "elsewhere", True),
    ],
)
def test_nothing_is_compiled_where_a_missing_ptxas_aborts(
    version, place, is_tried, tmp_path, monkeypatch
):
    (tmp_path / "packages" / "tensorflow").mkdir(parents=True)
    (tmp_path / PLACES[place]).mkdir(parents=True)
    (tmp_path / PLACES[place] / "ptxas").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("XLA_FLAGS", f"--xla_gpu_cuda_data_dir={tmp_path / 'named'}")
    monkeypatch.setattr(xla_probe, "_SYSTEM_TOOLKIT", str(tmp_path / "system"))
    monkeypatch.setattr(_tf.tf.sysconfig, "get_lib", lambda: str(tmp_path / "packages/tensorflow"))
    monkeypatch.setattr(_tf.tf.test, "is_built_with_cuda", lambda: True)
    monkeypatch.setattr(_tf, "VERSION", version)
    monkeypatch.setattr(_tf.tf, "device", lambda name: contextlib.nullcontext())
    tried = []
    monkeypatch.setattr(_tf, "call", lambda *args, jit: tried.append(jit))
    assert xla_probe.compiles.__wrapped__(gpu=True) == is_tried
    assert tried == [True] * is_tried


def test_a_compilation_that_fails_means_no(monkeypatch):
    assert xla_probe.compiles.__wrapped__(gpu=False)
    monkeypatch.setattr(xla_probe, "_probe", lambda values: [tf.strings.as_string(values)])
    assert not xla_probe.compiles.__wrapped__(gpu=False)

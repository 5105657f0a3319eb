"""The fixtures and hooks of the tests that use TensorFlow. `conftest.py` loads them on demand."""

import gc

import hypothesis
import pytest
import tensorflow as tf
from support import IS_V1, Log

import safesummary
from benchmarks import standin
from safesummary._core import guard as _guard
from safesummary._core import ledger as _ledger
from safesummary._core import options as _options
from safesummary._live import sink as _sink
from safesummary._patches import checkpoints as _checkpoints
from safesummary._tf import devices, in_xla, summaries
from safesummary._watch.step.eager import step as eager_step

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

COUNT = pytest.StashKey()


def pytest_configure(config):
    config.stash[COUNT] = standin.Unavailable("needs a GPU, or --stand-in-gpu")
    if config.getoption("stand_in_gpu"):
        try:
            config.stash[COUNT] = standin.plug_in(2)
        except standin.Unavailable as reason:
            config.stash[COUNT] = reason
    if not IS_V1:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
        )


def pytest_collection_finish():
    """Spares each full garbage collection the objects of TensorFlow's import."""
    gc.freeze()


@pytest.fixture
def count(request):
    """Gives the stand-in GPU's counts for an action."""
    found = request.config.stash[COUNT]
    if isinstance(found, standin.Unavailable):
        pytest.skip(str(found))
    return found


@pytest.fixture
def gpu_ops(monkeypatch):
    """A compiled function gets the ops that it would get on a GPU, and runs them on the CPU."""
    is_gpu = devices.is_gpu
    monkeypatch.setattr(devices, "is_gpu", lambda device: in_xla() or is_gpu(device))


def pytest_runtest_setup(item):
    if item.get_closest_marker("tf2") and IS_V1:
        pytest.skip("needs TensorFlow 2")
    if item.get_closest_marker("gpu") and not tf.config.experimental.list_physical_devices("GPU"):
        pytest.skip(str(item.config.stash[COUNT]))


@pytest.fixture(autouse=True)
def fresh_state(request):
    """Runs on default options. Only a lenient test may drop summaries, for a foreseen cause.

    Only one that is marked `swallows` may make an error that the guards of `watch` or of the
    checkpoints then swallow.
    """
    if request.config.getoption("gpu_ops"):
        request.getfixturevalue("gpu_ops")
    _guard.swallowed.clear()
    safesummary.configure(**vars(_options.Options()))
    yield
    dropped = safesummary.status().dropped
    unforeseen = dropped.get("error") if request.node.get_closest_marker("lenient") else dropped
    safesummary.uninstall()
    for sink in _sink.sinks():  # or a later test's `watch` would log to one that is still open
        sink.closed = True
        sink.withheld = {}  # or a later test would hear that these went to a closed writer
        sink.overview = None
        sink.before_flush = None
    _ledger.reset()
    _ledger.undoing_gaps.clear()
    _checkpoints._newest.clear()
    _checkpoints._series.clear()
    if not IS_V1:
        summaries.state().writer = summaries.state().step = None
        eager_step.current().__init__()  # a test may end in the middle of an eager step
    assert not unforeseen
    if not request.node.get_closest_marker("swallows"):
        assert not [text for cause, extra, text in _guard.swallowed if extra or cause == "error"]


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "logs")


@pytest.fixture
def stock_log(tmp_path):
    return Log(tmp_path / "stock")


@pytest.fixture
def said(capfd):
    """Gives our lines on standard error so far, from Python and from graphs alike."""
    lines = []

    def read():
        _ledger.collect()
        lines.extend(x for x in capfd.readouterr().err.splitlines() if "safesummary:" in x)
        return list(lines)

    return read

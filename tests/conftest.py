"""What all tests share. It imports no TensorFlow, so that `tests/unit` runs without it."""

import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
pytest.register_assert_rewrite("support", "watching", "skipping")


def pytest_addoption(parser):
    parser.addoption("--stand-in-gpu", action="store_true", help="for the tests marked gpu")
    parser.addoption("--gpu-ops", action="store_true", help="compile the ops that a GPU would get")
    parser.addoption("--thin", type=int, default=1, help="run one in so many of the slow cases")


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.parent.name != "unit":
        parent.config.pluginmanager.import_plugin("harness")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks those cases of a test as slow for whose parameters its `quick_if` is false.

    `--thin` leaves out only slow cases, and never the first case of a test.
    """
    first_cases = {}
    further = []
    for item in items:
        marker = item.get_closest_marker("quick_if")
        if marker and not marker.kwargs["case"](**item.callspec.params):
            item.add_marker(pytest.mark.slow)
        is_first = first_cases.setdefault(item.function, item) is item
        if item.get_closest_marker("slow") and not is_first:
            further.append(item)
    left_out = set(further) - set(further[:: config.getoption("thin")])
    items[:] = [item for item in items if item not in left_out]

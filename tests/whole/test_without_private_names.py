"""A later TensorFlow may move any private name that we use."""

import functools
import json
import os
import sys

import pytest
import skipping
import tensorflow as tf
from pages import ROOT
from support import python, succeeded
from watching import IS_KERAS_3, WRAPS, keras

import safesummary
from safesummary._core import versions
from safesummary._patches import watch_routes

pytestmark = pytest.mark.slow


@pytest.mark.skipif(
    not hasattr(tf.keras, "ops"), reason="the newest TensorFlow is the next to move"
)
@pytest.mark.parametrize("half", [0, 1])
def test_training_goes_on_without_any_one_private_name_and_the_user_is_told(half):
    """Each name is taken from the cheapest program that reaches it; with PROGRAMS=5, from all."""
    program = ROOT / "tests" / "programs" / "without_private_names.py"
    output = succeeded(python(program, os.getenv("PROGRAMS", 1), half, 2)).stdout
    runs = [json.loads(line) for line in output.splitlines()]
    assert len(runs) > 40 and [run for run in runs if run[2]] == []


def ways_through(hook):
    if "session" in hook or "graph" in hook:
        return ["session"]
    if hook.startswith(("writes:", "tapes:", "functions:")):
        return ["eager", "function"]
    return ["fit", "eager fit"] if hook.startswith(("replicas:", "layers:")) else ["fit"]


def train(way, batches):
    if way == "session":
        return skipping.session(batches, resource=True)[0]
    if "fit" in way:
        return skipping.in_fit(batches, keras.optimizers.SGD, run_eagerly=way != "fit")[0]
    return skipping.loop(batches, WRAPS[way], optimizer=keras.optimizers.SGD)[0]


@functools.lru_cache(None)
def on_stock(way):
    return train(way, [1, 3])


def is_here(route):
    version = getattr(sys.modules.get(route.package), "__version__", None)
    return version is not None and route.exists(versions.parse(version))


@pytest.mark.swallows
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.skipif(not IS_KERAS_3, reason="the newest TensorFlow is the next to move")
@pytest.mark.parametrize("hook", sorted({route.replacement for route in watch_routes.ROUTES}))
def test_without_the_routes_to_a_hook_the_loss_is_told_and_no_skip_is_falsely_clean(
    hook, monkeypatch, said
):
    gone = [route for route in watch_routes.ROUTES if route.replacement == hook and is_here(route)]
    if not gone:
        pytest.skip("this version has no such route")
    ways = ways_through(hook.rpartition(".")[2])
    expected = {way: on_stock(way) for way in ways}
    routes = [
        route._replace(attribute="moved") if route in gone else route
        for route in watch_routes.ROUTES
    ]
    monkeypatch.setattr(watch_routes, "ROUTES", routes)
    safesummary.install(bad_update="skip")
    assert said() and all(line.startswith(f"safesummary: {gone[0].loss}: ") for line in said())
    for way in ways:
        safesummary.reset()
        values = train(way, [1, 2, 3])
        if any(finding.outcome == "undone" for finding in safesummary.status().findings):
            skipping.assert_same(values, expected[way], to_the_bit=False)

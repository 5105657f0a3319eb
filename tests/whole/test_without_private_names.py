"""A later TensorFlow may move any private name that we use."""

import json
import os

import pytest
import tensorflow as tf
from pages import ROOT
from support import python, succeeded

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

"""A finding offers its batch, and `save_findings` keeps that with the weights."""

import os
import pickle
import shutil

import numpy as np
import pytest
import skipping
import tensorflow as tf
from pages import ROOT, blocks
from skipping import ALL, BATCHES, WAYS, assert_same, each_of
from support import NAN, python, quick_if, succeeded
from watching import ONES, WRAPS, every_way, keras, root, stepper, tf2

import safesummary
from safesummary._watch.output import saving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@tf2
@every_way
def test_a_finding_offers_the_batch_as_the_step_was_given_it(wrap):
    safesummary.install(watch=True)
    weight, optimizer = tf.Variable(1.0), keras.optimizers.SGD()

    @wrap
    def step(features, count):
        with tf.GradientTape() as tape:
            loss = weight * features["size"] / tf.cast(count, tf.float32)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    step({"size": tf.constant([1.0, 2.0]), "id": tf.constant([7, 8])}, tf.constant([1, 0]))
    (finding,) = pickle.loads(pickle.dumps(safesummary.status().findings))
    features, count = finding.inputs.values() if wrap is WRAPS["eager"] else finding.inputs
    assert (features["id"].tolist(), count.tolist(), count.dtype) == ([7, 8], [1, 0], np.int32)


@tf2
def test_the_batch_of_fit_comes_with_its_text_and_is_saved_without_pickle(tmp_path):
    safesummary.install(save_findings=tmp_path)
    inputs = {
        "file": keras.Input([1], dtype="string", name="file"),
        "n": keras.Input([1], name="n"),
    }
    words = keras.layers.StringLookup(vocabulary=["a"], output_mode="one_hot")(inputs["file"])
    words = keras.layers.Lambda(lambda x: tf.cast(x, "float32"), output_shape=(2,))(words)
    joined = keras.layers.Concatenate()([words, inputs["n"]])
    model = keras.Model(inputs, keras.layers.Dense(1)(joined))
    model.compile("sgd", "mse")
    data = {"file": [["a"], ["b"]], "n": [[1.0], [NAN]]}, [0.0, 1.0]
    model.fit(tf.data.Dataset.from_tensors(data), verbose=0)
    x, y = safesummary.status().findings[0].inputs
    assert (x["file"].tolist(), y.tolist()) == ([[b"a"], [b"b"]], [0, 1])
    assert np.load(tmp_path / "update-1" / "batch.npz")["x['file']"].tolist() == [[b"a"], [b"b"]]


@quick_if(lambda train: train is not WAYS["fit with XLA"])
@each_of({name: WAYS[name] for name in ("fit with XLA", "eager", "session")})
def test_the_saved_weights_are_those_from_before_the_update(train, tmp_path):
    expected, _ = train([0, 1])
    safesummary.install(save_findings=str(tmp_path))
    train(ALL)
    (finding,) = safesummary.status().findings
    home = tmp_path / "update-3"
    assert finding.text.endswith(f"Saved in {home}: finding.txt, batch.npz, weights.npz.")
    assert finding.text.startswith((home / "finding.txt").read_text().strip())
    batch, weights = (np.load(str(home / name)) for name in ("batch.npz", "weights.npz"))
    np.testing.assert_array_equal(next(iter(batch.values())), BATCHES[2])
    ending = "kernel" if train is skipping.session else "first/kernel"
    first = next(name for name in weights if name.endswith(ending))
    assert_same([weights[first]], expected[:1], to_the_bit=False)


@tf2
def test_a_full_disk_only_warns_and_a_process_saves_few_findings(tmp_path, monkeypatch):
    safesummary.install(save_findings=tmp_path, strict=True)
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 0}))
        stepper(root)(0 * ONES), safesummary.status()
    for _ in range(saving.MOST_SAVED):
        stepper(root)(0 * ONES)
    first, *_, last = safesummary.status().findings
    assert "It could not be saved in" in first.text and "half of the free space" in first.text
    assert last.text.endswith("It is not saved whole, because this process has saved 3 findings.")
    assert sorted(os.listdir(tmp_path)) == ["update-1", "update-1-2"]


@pytest.mark.slow
@tf2
def test_the_manuals_saved_finding_gives_the_same_fault_in_a_fresh_process(tmp_path):
    (example,) = blocks(ROOT / "docs" / "bad-updates.md", "python")
    loading = example.split("\n\n")[-1]
    building = example[: example.index("x, y = ")]
    succeeded(python("-c", example[: example.index(loading)], cwd=tmp_path))
    loaded = "assert model.get_weights()[1].any()  # the bias, which starts at 0"
    check = loading.replace("batch = np.load", f"{loaded}\nbatch = np.load")
    succeeded(python("-c", building + check, cwd=tmp_path))

"""A watched step that is exported, vectorized, or called under XLA."""

import pytest
import tensorflow as tf
from watching import ONES, root, stepper, text, tf2, watched, xla

pytestmark = watched


@tf2
def test_a_concrete_step_is_watched_when_xla_calls_it():
    concrete = stepper(root).get_concrete_function(tf.TensorSpec([3, 2]))
    xla(lambda x: (concrete(x), x)[1])(0 * ONES)
    assert "the gradient of sqrt at 0 is infinite" in text()


@tf2
@pytest.mark.parametrize("way", ["function", "signature", "attribute", "TFLite"])
@pytest.mark.parametrize("specs", [None, [tf.TensorSpec([2])]])
def test_an_exported_training_step_holds_nothing_of_ours(specs, way, tmp_path, said):
    class Learner(tf.Module):
        def __init__(self):
            self.weight, self.optimizer = tf.Variable([1.0, 2.0]), tf.keras.optimizers.SGD(0.1)

        @tf.function(input_signature=specs)
        def step(self, x):
            self.optimizer.apply_gradients([(self.weight * x, self.weight)])
            return {"x": x}

    module = Learner()
    module.step(tf.ones([2]))
    concrete = module.step.get_concrete_function(tf.ones([2]))
    assert "L2Loss" in str(concrete.graph.as_graph_def())
    if way == "TFLite":
        saved = tf.lite.TFLiteConverter.from_concrete_functions([concrete], module).convert()
    else:
        module.concrete = concrete if way == "attribute" else None
        tf.saved_model.save(module, str(tmp_path), concrete if way == "signature" else None)
        saved = (tmp_path / "saved_model.pb").read_bytes()
    assert b"PyFunc" not in saved and b"L2Loss" not in saved and not said()


@tf2
def test_a_function_that_only_computes_gradients_can_still_be_nested_and_exported(tmp_path):
    class Slope(tf.Module):
        weight = None

        @tf.function(input_signature=[tf.TensorSpec([2])])
        def of(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(self.weight * x))
            return tape.gradient(loss, self.weight)

    module, x = Slope(), tf.ones([2])
    module.weight = tf.Variable([1.0, 2.0])
    with tf.GradientTape() as tape:
        slope = module.of(x)
    assert tape.gradient(slope, module.weight).numpy().tolist() == [2, 2]
    tf.saved_model.save(module, str(tmp_path), module.of.get_concrete_function())
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    for found in [
        xla(lambda x: module.of(x))(x),
        *tf.data.Dataset.from_tensors(x).map(module.of),
        loaded.of(x),
    ]:
        assert found.numpy().tolist() == [2, 4]


@pytest.mark.tf2
@pytest.mark.parametrize("is_concrete", [False, True])
@pytest.mark.parametrize("jit", [False, True])
def test_a_function_of_gradients_that_has_run_alone_can_be_vectorized(jit, is_concrete, said):
    weight = tf.Variable([1.0, 2.0])

    @tf.function(jit_compile=jit)
    def gradient(row):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(weight * row))
        return tape.gradient(loss, weight)

    rows = tf.constant([[1.0, 1.0], [2.0, 3.0]])
    gradient = gradient.get_concrete_function(rows[0]) if is_concrete else gradient
    alone = [gradient(row).numpy().tolist() for row in rows]
    assert tf.vectorized_map(gradient, rows).numpy().tolist() == alone == [[2, 4], [8, 36]]
    assert said() == []

"""Only what training computes from can make a step bad."""

import numpy as np
import pytest
import tensorflow as tf
from support import INF, NAN
from watching import HAS_OLD_OPTIMIZERS, WRAPS, finding, keras, tf2, two_ways

import safesummary

pytestmark = [tf2, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def skipping(fresh_state):
    safesummary.install(bad_update="skip")


def in_strategy(step):
    return lambda *args: tf.distribute.get_strategy().run(step, args)


WAYS = {"function": tf.function, "strategy.run": in_strategy}


def train(wrap, values, under=lambda x: 1.0, after=lambda x: None):
    """Each sound update takes 1 from a weight, times what `under` gives. Returns that weight."""
    weight = tf.Variable(0.0)
    optimizer = keras.optimizers.SGD(1.0)

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            loss = weight * under(x)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
        after(x)

    for value in values:
        step(tf.constant(value, tf.float32))
    return weight.numpy(), safesummary.status().skipped_updates


def state(value=0.0):
    return tf.Variable(value, trainable=False)


@pytest.mark.parametrize("wrap", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("place", ["under", "after"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_gauge_condemns_nothing(wrap, place, nested):
    gauge = state()

    def show(x):
        gauge.assign(0.5 * gauge + x)
        return tf.constant(1.0)

    assert train(wrap, [1, NAN, 1], **{place: tf.function(show) if nested else show}) == (-3, 0)
    assert np.isnan(gauge) and not safesummary.status().findings


@two_ways
@pytest.mark.parametrize("is_carried_on", [False, True])
def test_a_layers_variable_condemns_if_the_layer_carries_it_on(wrap, is_carried_on):
    class Shows(keras.layers.Layer):
        def build(self, _):
            self.shown = self.add_weight(name="shown", shape=[], trainable=False)

        def call(self, x):
            self.shown.assign(x + self.shown if is_carried_on else x)
            return tf.constant(1.0)

    layer = Shows()
    layer(tf.constant(0.0))
    assert train(wrap, [1, NAN, 1], layer) == ((-2, 1) if is_carried_on else (-3, 0))


@pytest.mark.parametrize("wrap", WAYS.values(), ids=WAYS)
def test_a_normalizer_that_is_poisoned_after_the_update_takes_that_update_back(wrap):
    scale = state(1.0)
    stays = HAS_OLD_OPTIMIZERS and wrap is in_strategy
    assert train(wrap, [2, INF, 3, 1], lambda _: scale, scale.assign) == (-8 if stays else -6, 1)
    assert ("has been applied" in finding().text) == stays


def test_so_does_a_sum_that_a_normalizer_is_made_from_in_the_next_step():
    total = state()
    scale = state(1.0)

    def after(x):
        scale.assign(total + 1)
        total.assign_add(x)

    assert train(tf.function, [1, NAN, 1, 1, 1], lambda _: scale, after) == (-7, 1)


@pytest.mark.parametrize("wrap", WAYS.values(), ids=WAYS)
def test_a_mask_that_training_reads_condemns_nothing(wrap):
    logits = state([0.0, 0.0])

    def mask(x):
        logits.assign(tf.where([x > 0, x <= 0], 0.0, -INF))

    assert train(wrap, [1, 0, 1], lambda _: tf.exp(tf.reduce_max(logits)), mask) == (-3, 0)


def gradients_of(weight, seen, wrap):
    @wrap
    def gradient(x):
        with tf.GradientTape() as tape:
            seen.assign_add(1.0)
            loss = weight * x
        return tape.gradient(loss, weight)

    return gradient


@two_ways
@pytest.mark.parametrize("repairs", [False, True])
def test_a_function_that_returns_gradients_shares_the_fate_of_their_update(wrap, repairs):
    weight = tf.Variable(0.0)
    seen = state()
    optimizer = keras.optimizers.SGD(1.0)
    gradient = gradients_of(weight, seen, tf.function)

    @wrap
    def update(given):
        given = tf.where(tf.math.is_finite(given), given, 8.0) if repairs else given
        optimizer.apply_gradients([(given, weight)])

    for value in (1.0, NAN, 2.0):
        update(gradient(tf.constant(value)))
    found = weight.numpy(), seen.numpy(), safesummary.status().skipped_updates
    assert found == ((-11, 3, 0) if repairs else (-3, 2, 1))


@two_ways
def test_gradients_that_are_thrown_away_take_no_finite_state_with_them(wrap):
    weight = tf.Variable(0.0)
    seen = state()
    optimizer = keras.optimizers.SGD(1.0)
    gradient = gradients_of(weight, seen, wrap)
    for found in map(gradient, tf.constant([1.0, NAN, 2.0])):
        if np.isfinite(found):
            optimizer.apply_gradients([(found, weight)])
    assert (weight.numpy(), seen.numpy(), safesummary.status().skipped_updates) == (-3, 3, 0)


def test_gradients_that_are_repaired_before_they_are_summed_are_all_counted():
    weight = tf.Variable(0.0)
    total = state()
    gradient = gradients_of(weight, state(), WRAPS["eager"])

    @tf.function
    def accumulate(x):
        found = gradient(x)
        total.assign_add(tf.where(tf.math.is_finite(found), found, 8.0))

    for value in (1.0, NAN):
        accumulate(tf.constant(value))
    assert total.numpy() == 9


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_a_generator_goes_back_with_its_step(wrap):
    def run(values):
        noise = tf.random.Generator.from_seed(1)
        return train(wrap, values, lambda x: x * noise.normal([]))[0]

    assert run([1, NAN, NAN, 2, NAN, 3]) == run([1, 2, 3])


@two_ways
def test_a_step_that_draws_its_own_bad_batch_gets_past_it(wrap):
    noise = tf.random.Generator.from_seed(1)
    second = tf.random.Generator.from_seed(1)
    bad = [second.normal([]) for _ in range(2)][1]
    found = train(wrap, [1] * 8, lambda _: tf.where(noise.normal([]) == bad, NAN, 1.0))
    assert found == (-4, 4)


@two_ways
def test_only_the_rows_that_were_read_from_a_large_table_are_kept(wrap, monkeypatch):
    buffer = state(tf.ones([1 << 19]))
    read = safesummary._tf.private_variables.read
    sizes = []

    def noting(*args):
        value = read(*args)
        sizes.append(value.shape.num_elements() or 0)
        return value

    def sample(x):
        buffer.scatter_nd_update([[70]], [x])
        return tf.reduce_sum(tf.gather(buffer, [5, 70]))

    monkeypatch.setattr(safesummary._tf.private_variables, "read", noting)
    assert train(wrap, [1, NAN, 2], sample) == (-5, 1)
    assert "The step read NaN from the variable 'Variable', in its row 70." in finding().text
    assert max(sizes) < 100 or wrap is tf.function  # which looks at it once after a skip


def test_a_skipped_update_of_a_large_table_copies_nothing():
    table = tf.Variable(tf.ones([1 << 19, 1]))
    optimizer = tf.compat.v1.train.AdagradOptimizer(1.0, initial_accumulator_value=9.0)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = x * tf.reduce_sum(tf.gather(table, [3]))
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])

    for value in (NAN, 4.0):
        step(tf.constant(value))
    assert table[3].numpy() == pytest.approx(0.2) and finding().culprit == "x"
    graph = step.get_concrete_function(tf.constant(1.0)).graph
    bodies = [function.node_def for function in graph.as_graph_def().library.function]
    nodes = [node for body in [graph.as_graph_def().node, *bodies] for node in body]
    shapes = [shape for node in nodes for shape in node.attr["_output_shapes"].list.shape]
    shapes += [out.shape.as_proto() for op in graph.get_operations() for out in op.outputs]
    assert not [shape for shape in shapes if shape.dim and shape.dim[0].size == 1 << 19]


@pytest.mark.parametrize("kind", ["starts as a constant of the loss", "copies the batch"])
def test_an_eager_gauge_is_not_taken_for_a_tensor_with_the_same_values(kind):
    gauge = state(tf.zeros([2]))

    def under(x):
        labels = tf.constant([NAN, 5.0])
        gauge.assign(labels if kind == "copies the batch" else x * labels)
        return tf.reduce_min(tf.where(labels > 0, 1.0, 1 + tf.zeros([2])))

    assert train(WRAPS["eager"], [1, 1, 1], under) == (-3, 0)


@two_ways
def test_a_slice_that_was_assigned_goes_back(wrap):
    queue = state(tf.ones([2]))

    def under(x):
        queue[1].assign(queue[1] + x)
        return tf.reduce_sum(queue)

    assert train(wrap, [1, NAN, 1], under) == (-7, 1)
    assert wrap is not tf.function or finding().culprit == "x"

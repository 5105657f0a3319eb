"""The rules of undoing that only an unusual step shows."""

import numpy as np
import pytest
import tensorflow as tf
from support import INF, NAN, v1
from watching import HAS_OLD_OPTIMIZERS, finding, keras, tf2

import safesummary
from safesummary._watch.step.session.kept import Keeper
from safesummary._watch.step.traced.step import Applied, TracedStep
from safesummary._watch.types import Description
from safesummary._watch.watcher import Watcher

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def skipping(fresh_state):
    safesummary.install(bad_update="skip")


def in_strategy(step):
    return lambda *args: tf.distribute.get_strategy().run(step, args)


whole_steps = pytest.mark.parametrize("wrap", [tf.function, in_strategy])


def state(value=0.0):
    return tf.Variable(value, trainable=False)


def skips():
    return safesummary.status().skipped_updates


class Trainer:
    def __init__(self, optimizer=None, shape=()):
        self.weight = tf.Variable(tf.zeros(shape))
        self.optimizer = optimizer or keras.optimizers.SGD(1.0)

    def gradient(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(self.weight * x)
        return tape.gradient(loss, self.weight)

    def apply(self, gradient):
        self.optimizer.apply_gradients([(gradient, self.weight)])

    def step(self, x):
        self.apply(self.gradient(x))


def feed(step, *values):
    for value in values:
        step(tf.constant(value, tf.float32))


@tf2
@whole_steps
def test_a_skipped_update_still_clears_the_sum_that_it_read(wrap):
    trainer = Trainer()
    total = state(NAN)

    @wrap
    def update():
        trainer.apply(total.read_value())
        total.assign(0.0)

    update()
    assert (total.numpy(), trainer.weight.numpy(), skips()) == (0, 0, 1)


@tf2
def test_so_does_one_that_clears_it_first_in_an_eager_step():
    trainer = Trainer()
    total = state(NAN)

    @in_strategy
    def update():
        gradient = total.read_value()
        total.assign(0.0)
        trainer.apply(gradient)

    update()
    assert (total.numpy(), skips()) == (0, 1)


@tf2
@whole_steps
def test_what_is_written_after_a_skipped_update_goes_back(wrap):
    trainer = Trainer()
    seen = state()
    feed(wrap(lambda x: [trainer.step(x), seen.assign_add(1.0)]), 1, NAN)
    assert seen.numpy() == 1


@tf2
@whole_steps
def test_a_step_that_only_sums_gradients_leaves_a_bad_one_out(wrap):
    trainer = Trainer()
    total = state()
    feed(wrap(lambda x: [total.assign_add(trainer.gradient(x))]), 1, NAN, 2)
    trainer.apply(total.read_value())
    assert (trainer.weight.numpy(), skips()) == (-3, 1)


@tf2
def test_a_sum_of_gradients_is_not_copied_to_be_put_back_later():
    trainer = Trainer()
    total = state()
    accumulate = tf.function(lambda x: [total.assign_add(trainer.gradient(x))])
    feed(accumulate, 1, 2)
    trainer.apply(tf.constant(NAN))
    assert (total.numpy(), skips()) == (3, 1)


@tf2
def test_under_stop_a_bad_sum_reaches_its_update():
    safesummary.configure(bad_update="stop")
    trainer = Trainer()
    total = state()
    feed(tf.function(lambda x: [total.assign_add(trainer.gradient(x))]), 1, NAN)
    with pytest.raises(safesummary.Diverged):
        trainer.apply(total.read_value())


@tf2
@pytest.mark.parametrize(
    "values, shown, expected",
    [([1, NAN], 5, 5), ([NAN, NAN], 5, 0), ([1, NAN], INF, 0), ([1, 1], INF, INF)],
)
def test_the_function_around_several_steps_goes_back_with_all_or_with_their_nan(
    values, shown, expected
):
    trainer = Trainer()
    trainer.step(0.0)
    total = state()

    @tf.function
    def epoch(batches, more):
        for x in batches:
            trainer.step(x)
        total.assign_add(more)

    epoch(tf.constant(values, tf.float32), tf.constant(shown, tf.float32))
    assert total.numpy() == expected


@tf2
def test_the_gauge_of_a_step_in_a_loop_is_not_named_as_left_spoiled():
    trainer = Trainer()
    trainer.step(0.0)
    gauge = state()

    @tf.function
    def epoch(batches):
        for x in batches:
            gauge.assign(0 * x / 0)
            trainer.step(x)

    feed(epoch, [1, NAN])
    assert np.isnan(gauge) and finding().outcome == "undone"


@tf2
@whole_steps
def test_late_state_takes_back_all_that_was_done_to_the_weights(wrap):
    if HAS_OLD_OPTIMIZERS and wrap is in_strategy:
        pytest.skip("that update stays")
    trainer = Trainer()
    scale = state(2.0)

    def step(x):
        trainer.weight.assign_add(8.0)
        trainer.step(scale)
        scale.assign(x)

    feed(wrap(step), 2, INF)
    assert (trainer.weight.numpy(), scale.numpy(), skips()) == (6, 2, 1)


@tf2
@whole_steps
def test_state_from_gradients_that_overflow_is_left_to_loss_scaling(wrap):
    optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=4)
    trainer = Trainer(optimizer)
    usual = state(2.0)

    def step(x):
        with tf.GradientTape() as tape:
            loss = trainer.weight * x * tf.minimum(usual, 2.0)
        gradient = tape.gradient(loss, trainer.weight) * 1e38
        trainer.apply(gradient)
        usual.assign(gradient)

    feed(wrap(step), 8)
    assert (usual.numpy(), skips()) == (INF, 0)


@tf2
@pytest.mark.parametrize("size", [1, 5000])
def test_each_write_of_an_optimizer_is_undone(size):
    decay = {} if HAS_OLD_OPTIMIZERS else {"weight_decay": 0.5}
    trainer = Trainer(keras.optimizers.RMSprop(0.1, **decay), [size])
    step = tf.function(trainer.step)
    feed(step, 1)
    own = trainer.optimizer.variables
    everything = [trainer.weight, *(own() if callable(own) else own)]
    before = [variable.numpy() for variable in everything]
    feed(step, NAN)
    np.testing.assert_equal([variable.numpy() for variable in everything], before)


@tf2
@whole_steps
def test_a_sound_update_keeps_the_clipping_of_its_weights(wrap):
    first, second = Trainer(), Trainer()

    def step(x):
        gradients = first.gradient(4.0), second.gradient(x)
        first.apply(gradients[0])
        first.weight.assign(tf.maximum(first.weight, -1))
        second.apply(gradients[1])

    feed(wrap(step), NAN)
    assert (first.weight.numpy(), second.weight.numpy()) == (-1, 0)


@tf2
@pytest.mark.parametrize("wrap", [tf.function, lambda step: step])
def test_an_infinity_that_a_layer_already_held_does_not_count(wrap):
    trainer = Trainer()
    lowest = state([9.0, INF])

    def step(x):
        with tf.GradientTape() as tape:
            lowest.assign(tf.minimum(lowest, tf.stack([x, INF])))
            loss = trainer.weight * lowest[0]
        trainer.apply(tape.gradient(loss, trainer.weight))

    feed(wrap(step), 2)
    assert (trainer.weight.numpy(), skips()) == (-2, 0)


@tf2
@pytest.mark.parametrize("name, skipped", [("clipnorm", 0), ("global_clipnorm", 1)])
def test_only_a_global_norm_overflows_on_several_gradients_together(name, skipped):
    optimizer = keras.optimizers.SGD(**{name: 1.0})
    optimizer.apply_gradients([(tf.constant(1.5e19), tf.Variable(0.0)) for _ in range(2)])
    assert skips() == skipped


@tf2
@whole_steps
@pytest.mark.parametrize("bad", [0, 1])
def test_state_that_one_loss_of_a_gan_has_spoiled_costs_only_its_update(wrap, bad):
    trainers = [Trainer(), Trainer()]
    mean = state()

    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            losses = [trainer.weight * 1 for trainer in trainers]
            losses[bad] *= mean.assign_add(x)
        gradients = [tape.gradient(loss, each.weight) for loss, each in zip(losses, trainers)]
        for trainer, gradient in zip(trainers, gradients):
            trainer.apply(gradient)

    feed(wrap(step), NAN)
    weights = [trainers[index].weight.numpy() for index in (bad, 1 - bad)]
    assert (weights, mean.numpy(), skips()) == ([0, -1], 0, 1)


@pytest.mark.parametrize("replicas, undone", [(1, 1), (2, 0)])
def test_late_state_takes_no_update_back_that_another_worker_keeps(replicas, undone):
    step = TracedStep()
    description = Description(["w"], [[7]], [True], replicas=replicas)
    step.add_update(Applied(Watcher(), description, None, range(0)))
    assert len(step._undone_by_late_state()) == undone


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as running:
        yield running


def minimize(loss):
    return v1.train.GradientDescentOptimizer(1.0).minimize(loss)


def test_a_sessions_skipped_update_still_clears_the_sum_that_it_read(session):
    weight = v1.get_variable("w", initializer=0.0)
    total = v1.get_variable("total", initializer=NAN, trainable=False)
    update = v1.train.GradientDescentOptimizer(1.0).apply_gradients([(total, weight)])
    with tf.control_dependencies([update]):
        clear = total.assign(0.0)
    session.run(v1.global_variables_initializer())
    session.run(clear)
    assert (session.run([total, weight]), skips()) == ([0, 0], 1)


def test_a_sessions_sound_update_keeps_the_clipping_of_its_weights(session):
    x = v1.placeholder(tf.float32, [])
    first, second = (v1.get_variable(name, initializer=0.0) for name in "ab")
    with tf.control_dependencies([minimize(4 * first)]):
        train = first.assign(tf.maximum(first.read_value(), -1.0)), minimize(x * second)
    session.run(v1.global_variables_initializer())
    session.run(train, {x: NAN})
    assert session.run([first, second]) == [-1, 0]


@tf2
def test_a_sessions_generator_goes_back_for_three_skips(session):
    x = v1.placeholder(tf.float32, [])
    noise = tf.random.Generator.from_seed(1)
    train = minimize(x * noise.normal([]) * v1.get_variable("w", initializer=0.0))
    session.run(v1.global_variables_initializer())
    counters = []
    for _ in range(5):
        counters.append(session.run(noise.state)[0])
        session.run(train, {x: NAN})
    assert counters[:4] == [1] * 4 and counters[4] > 1


def test_a_run_beside_a_bad_one_keeps_the_last_sound_values():
    keeper = Keeper()
    variable = object()
    bad_run = keeper.keeping(lambda _: [1.0], [variable])
    with bad_run, keeper.keeping(lambda _: [NAN], [variable]) as before:
        assert before == {id(variable): 1}
    with keeper.keeping(lambda _: [INF], [variable]) as before:  # which the program has assigned
        assert before == {id(variable): INF}

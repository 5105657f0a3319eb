"""What goes back with a skipped step, what is left alone, and what is said about it."""

import numpy as np
import pytest
import tensorflow as tf
from support import INF, NAN, quick_if, v1
from watching import ONES, WRAPS, every_way, finding, keras, stepper, tf2, two_replicas, two_ways

import safesummary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def skipping(fresh_state):
    safesummary.install(bad_update="skip")


def state(value, name="state"):
    return tf.Variable(value, trainable=False, name=name)


def around(wrap, before=lambda x: None, after=lambda x: None):
    """A step that does something else before its tape, and after its update."""
    inner = stepper(tf.square, WRAPS["eager"], keras.optimizers.SGD(0.01))

    def step(x):
        before(x)
        inner(x)
        after(x)

    wrapped = wrap(step)
    return lambda value: wrapped(tf.constant(np.float32(value) * ONES))


def skips():
    return safesummary.status().skipped_updates


@tf2
@pytest.mark.parametrize("place", ["before", "after"])
def test_outside_an_eager_tape_what_is_spoiled_stays_and_is_named(place):
    total = state(0.0)
    step = around(WRAPS["eager"], **{place: lambda x: total.assign_add(x[0, 0])})
    for value in (1, NAN, 1, NAN):
        step(value)
    assert np.isnan(total) and skips() == 2
    assert [found.left for found in safesummary.status().findings if found.left] == [("state",)]


@tf2
@two_ways
@pytest.mark.parametrize("persistent", [False, True])
def test_a_tape_that_is_entered_again_goes_on_with_its_step(wrap, persistent):
    """The older Keras optimizers do that in `minimize`."""
    weight = tf.Variable(1.0)
    total = state(0.0)
    optimizer = keras.optimizers.SGD(0.25)

    @wrap
    def step(x, label):
        with tf.GradientTape(persistent) as tape:
            total.assign_add(x)
            output = x * weight
        with tape:
            loss = output * label
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    for x, label in ([1.0, 1.0], [4.0, NAN], [2.0, 1.0]):
        step(tf.constant(x), tf.constant(label))
    assert (total.numpy(), weight.numpy(), skips()) == (3, 0.25, 1)


@tf2
@two_ways
def test_a_metric_that_is_undefined_skips_nothing(wrap):
    precision = keras.metrics.Mean()
    step = stepper(lambda h: [precision.update_state(0 * h / 0), tf.square(h)][1], wrap)
    step(ONES)
    assert skips() == 0 and np.isnan(precision.result())


@tf2
@two_ways
def test_a_weight_that_is_meant_to_be_infinite_stops_nothing(wrap):
    bias = tf.Variable([0.0, 0.0, -INF])
    optimizer = keras.optimizers.Adam()

    @wrap
    def step():
        with tf.GradientTape() as tape:
            loss = -tf.math.log(tf.nn.softmax(bias)[0])
        optimizer.apply_gradients([(tape.gradient(loss, bias), bias)])

    for _ in range(3):
        step()
        assert not safesummary.status().findings
    assert bias[0] > 0.002


@tf2
@two_ways
@pytest.mark.parametrize("dtype, size", [(tf.float16, 6e4), (tf.float64, 1e200)])
def test_our_own_sums_do_not_overflow(wrap, dtype, size):
    weight = tf.Variable(tf.ones([3], dtype))

    @wrap
    def step():
        with tf.GradientTape() as tape:
            loss = weight * size
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    optimizer = v1.train.GradientDescentOptimizer(0.0)
    step()
    assert skips() == 0


@tf2
@quick_if(lambda wrap, bad: wrap is tf.function)
@every_way
@pytest.mark.parametrize("bad", [0, 1])
def test_the_sound_update_of_a_gan_goes_on(wrap, bad):
    weights = [tf.Variable(1.0), tf.Variable(1.0)]
    optimizers = [keras.optimizers.SGD(0.25), keras.optimizers.SGD(0.25)]
    statistic = state(0.0)

    @wrap
    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            statistic.assign_add(tf.reduce_sum(x))
            losses = [x[0] * weights[0], x[1] * weights[1]]
        gradients = list(map(tape.gradient, losses, weights))
        for optimizer, gradient, weight in zip(optimizers, gradients, weights):
            optimizer.apply_gradients([(gradient, weight)])

    step(tf.constant([1.0, 1.0]))
    step(tf.constant(np.roll(np.float32([NAN, 1]), bad)))
    assert [weights[bad].numpy(), weights[1 - bad].numpy(), statistic.numpy()] == [0.75, 0.5, 2]
    assert skips() == 1 and finding().culprit == "x"


@tf2
def test_a_function_that_unrolls_several_steps_loses_only_the_bad_one():
    total = state(0.0)
    inner = stepper(tf.square, WRAPS["eager"])

    @tf.function
    def steps(batches):
        for batch in tf.unstack(batches):
            inner(batch)
            total.assign_add(batch[0, 0])

    steps(np.float32([ONES, NAN * ONES, 2 * ONES]))
    assert (total.numpy(), skips()) == (3, 1)


@tf2
@pytest.mark.slow
def test_many_updates_on_one_bad_batch_do_not_stop_the_run():
    inner = stepper(tf.square, WRAPS["eager"])
    step = tf.function(lambda x: [inner(x) for _ in range(21)])
    for value in (NAN, 1):
        step(value * ONES)
        assert skips() == 21


@tf2
def test_an_eager_tape_is_undone_by_an_update_in_a_function():
    weight, total = tf.Variable(1.0), state(0.0)
    optimizer = keras.optimizers.SGD()

    @tf.function
    def update(gradient):
        optimizer.apply_gradients([(gradient, weight)])

    for value in (1.0, NAN, 2.0):
        with tf.GradientTape() as tape:
            total.assign_add(value)
            loss = weight * value
        update(tape.gradient(loss, weight))
    assert (total.numpy(), skips()) == (3, 1)


@tf2
@pytest.mark.parametrize("wrap", [tf.function, pytest.param(WRAPS["xla"], marks=pytest.mark.slow)])
def test_a_bad_batch_is_left_out_of_accumulated_gradients(wrap):
    weight, total = tf.Variable(0.0), state(0.0)
    optimizer = keras.optimizers.SGD(1.0)

    @wrap
    def accumulate(x):
        with tf.GradientTape() as tape:
            loss = weight * x
        total.assign_add(tape.gradient(loss, weight))

    @wrap
    def update():
        optimizer.apply_gradients([(total.read_value(), weight)])
        total.assign(0.0)

    for group in ([1.0, 2.0], [NAN, 4.0]):
        for value in group:
            accumulate(tf.constant(value))
        update()
    assert (weight.numpy(), skips(), finding().update, finding().culprit) == (-7, 1, 2, "x")
    assert finding().text.endswith("That batch was left out of the update, and training goes on.")


@tf2
def test_accumulated_gradients_that_overflow_still_lower_the_loss_scale():
    weight, total = tf.Variable(0.0), state(0.0)
    optimizer = keras.mixed_precision.LossScaleOptimizer(
        keras.optimizers.SGD(), initial_scale=2**20
    )
    scale_loss = getattr(optimizer, "scale_loss", None) or optimizer.get_scaled_loss

    @tf.function
    def accumulate():
        with tf.GradientTape() as tape:
            loss = scale_loss(tf.cast(tf.cast(weight, tf.float16) * 2, tf.float32))
        total.assign_add(tape.gradient(loss, weight))

    accumulate()
    assert (total.numpy(), skips()) == (INF, 0)


@pytest.mark.parametrize("resource", [False, True])
def test_a_session_leaves_a_bad_batch_out_of_accumulated_gradients(resource):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [], "x")
        weight = v1.get_variable("w", initializer=0.0, use_resource=resource)
        total = v1.get_variable("total", initializer=0.0, trainable=False, use_resource=resource)
        optimizer = v1.train.GradientDescentOptimizer(1.0)
        accumulate = total.assign_add(optimizer.compute_gradients(weight * x)[0][0])
        update = optimizer.apply_gradients([(total, weight)])
        session.run(v1.global_variables_initializer())
        for value in (1, NAN, 4):
            session.run(accumulate, {x: value})
        session.run(update)
        assert (session.run(weight), skips(), finding().culprit) == (-5, 1, "x")


def test_a_session_puts_back_state_that_it_finds_spoiled_only_after_the_update():
    with tf.Graph().as_default(), v1.Session() as session:
        side = v1.placeholder(tf.float32, [], "side")
        weight = v1.get_variable("w", initializer=0.0)
        total = v1.get_variable("total", initializer=0.0, trainable=False)
        train = v1.train.GradientDescentOptimizer(1.0).minimize(weight * tf.cos(0 * total))
        with tf.control_dependencies([train]):
            train = total.assign_add(side)
        session.run(v1.global_variables_initializer())
        for value in (1, NAN):
            session.run(train, {side: value})
        assert (session.run([weight, total]), skips(), finding().culprit) == ([-2, 1], 1, "side")
        assert "The update itself was finite, and has been applied." in finding().text


def test_a_queue_runner_gets_no_warning(said):
    with tf.Graph().as_default():
        x = v1.train.batch([tf.ones([3])], 4)
        train = v1.train.GradientDescentOptimizer(0.01).minimize(x * v1.Variable(1.0))
        with v1.train.MonitoredSession() as session:
            session.run(train)
    assert not said()


@tf2
@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="it came in Keras 3")
def test_the_optimizers_in_a_multi_optimizer_are_skipped_as_one():
    optimizer = keras.optimizers.MultiOptimizer(lambda _: keras.optimizers.SGD())
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    model.train_on_batch(NAN * ONES, ONES[:, :1])
    assert (skips(), finding().culprit, int(optimizer.iterations)) == (1, "x", 0)


@tf2
def test_a_variable_that_is_left_spoiled_is_named_and_nothing_is_promised(said):
    outside, meant = state(0.0, "outside"), state(INF, "meant")
    step = around(tf.function, after=lambda x: [outside + 0, meant + 0])
    step(1)
    outside.assign(INF)
    step(NAN)
    assert finding().text.endswith("The update was skipped, but NaN or Inf is still in 'outside'.")
    meant.assign(NAN)
    step(NAN)
    assert "safesummary: after a skip, NaN or Inf is still in 'meant'." in said()


@tf2
@pytest.mark.parametrize("place", ["before", "after"])
def test_the_programs_own_check_raises_after_the_step_is_undone(place):
    total = state(0.0)

    def check(x):
        total.assign_add(x[0, 0])
        tf.debugging.check_numerics(x, "the program's own")

    step = around(tf.function, **{place: check})
    step(1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="the program's own"):
        step(NAN)
    assert total.numpy() == 1
    assert finding().text.endswith("has a check of its own that raises if it meets NaN or Inf.")


@tf2
@two_ways
def test_each_cause_is_told_once(wrap):
    step = stepper(tf.sqrt, wrap)
    for value in (NAN, 1, NAN, 1, -1, NAN, -1):
        step(tf.constant(value * ONES))
        safesummary.status()
    found = [(each.update, each.culprit) for each in safesummary.status().findings]
    assert (found, skips()) == ([(1, "x"), (5, "Sqrt")], 5)


@tf2
def test_a_variable_that_its_first_step_initializes_is_no_obstacle():
    made = []

    def remember(x):
        made[:] = made or [state(tf.where(x > 0, 1.0, 1.0))]
        made[0].assign_add(x)

    inner = stepper(tf.square, WRAPS["eager"])
    step = tf.function(lambda x: [remember(x + 0), inner(x)])
    for value in (NAN, 1, 1):
        step(tf.constant(value * ONES))
    assert (made[0].numpy() == 3).all()


@tf2
@pytest.mark.parametrize("nesting", ["function", "loop"])
def test_what_a_nested_tape_wrote_goes_back_with_the_update_outside_it(nesting):
    weight, total, mean = tf.Variable(1.0), state(0.0), state(0.0)
    optimizer = keras.optimizers.SGD()

    def slope(x):
        with tf.GradientTape() as tape:
            total.assign_add(x)
            loss = weight * (x - mean)
        return tape.gradient(loss, weight)

    @tf.function
    def step(x):
        if nesting == "function":
            gradient = tf.function(slope)(x)
        else:
            gradient = tf.while_loop(
                lambda _: True, lambda _: [slope(x)], [x], maximum_iterations=1
            )
        optimizer.apply_gradients([(tf.reshape(gradient, []), weight)])
        mean.assign_add(x)

    for value in (1.0, NAN, 2.0):
        step(tf.constant(value))
    assert (total.numpy(), mean.numpy(), skips()) == (3, 3, 1)


@tf2
def test_an_eager_loop_with_a_guard_of_its_own_loses_no_sound_update():
    weight, total = tf.Variable(0.0), state(0.0)
    optimizer = keras.optimizers.SGD(1.0)
    for value in (1.0, NAN, 2.0):
        with tf.GradientTape() as tape:
            total.assign_add(value)
            loss = weight * value
        gradient = tape.gradient(loss, weight)
        if np.isfinite(gradient):
            optimizer.apply_gradients([(gradient, weight)])
    assert (weight.numpy(), total.numpy(), skips()) == (-3, 3, 1)


def test_a_session_puts_back_variables_that_share_their_initial_value():
    with tf.Graph().as_default(), v1.Session() as session:
        x, zero = v1.placeholder(tf.float32, []), tf.zeros([])
        sums = [v1.Variable(zero, trainable=False) for _ in range(2)]
        update = v1.train.GradientDescentOptimizer(1.0).minimize(x * v1.Variable(1.0))
        train = update, sums[0].assign_add(x), sums[1].assign_add(x * x)
        session.run(v1.global_variables_initializer())
        for value in (3, NAN):
            session.run(train, {x: value})
        assert session.run(sums) == [3, 9]


@tf2
def test_an_error_on_one_replica_is_raised_while_the_other_waits_in_our_check():
    strategy = two_replicas()
    with strategy.scope():
        weight, optimizer = tf.Variable(1.0), keras.optimizers.SGD()

    def step():
        if tf.distribute.get_replica_context().replica_id_in_sync_group == 1:
            raise ValueError("the program's own")
        optimizer.apply_gradients([(tf.constant(1.0), weight)])

    with pytest.raises(ValueError, match="the program's own"):
        strategy.run(step)


@tf2
def test_a_cause_that_always_comes_right_after_another_is_told_too():
    step = stepper(tf.sqrt)
    for _ in range(3):
        for value in (NAN, -1, 1):
            step(tf.constant(value * ONES))
        safesummary.status()
    assert [each.culprit for each in safesummary.status().findings] == ["x", "Sqrt"]


@tf2
def test_polling_the_status_does_not_delay_a_stop():
    step = stepper(tf.square)
    with pytest.raises(safesummary.Diverged, match="the last 20 updates were all skipped"):
        for _ in range(21):
            step(NAN * ONES)
            safesummary.status()


@tf2
@two_ways
def test_a_step_that_moves_its_weights_itself_gets_them_back_and_goes_on(wrap):
    """As SAM does, which makes them NaN for a moment."""
    weight = tf.Variable(1.0)
    optimizer = keras.optimizers.SGD(0.25)

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            weight.assign_add(x)
            loss = weight * x
        gradient = tape.gradient(loss, weight)
        weight.assign_sub(x)
        optimizer.apply_gradients([(gradient, weight)])

    for value in [NAN, 1] * 10:
        step(tf.constant(value, tf.float32))
        safesummary.status()
    assert (weight.numpy(), skips()) == (-1.5, 10)


@tf2
def test_a_variable_that_is_given_as_an_argument_is_protected():
    optimizer = keras.optimizers.SGD(0.25)
    image = tf.Variable(1.0)

    @tf.function
    def step(given, x):
        with tf.GradientTape() as tape:
            loss = given * x
        optimizer.apply_gradients([(tape.gradient(loss, given), given)])
        given.assign(tf.clip_by_value(given * x, -9, 9))

    for value in (1.0, NAN, 2.0):
        step(image, tf.constant(value))
    assert (image.numpy(), skips(), finding().culprit) == (0.5, 1, "x")

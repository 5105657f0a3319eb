"""Causes that lie inside loops, in the optimizer or in state, and sentences that must be true."""

import numpy as np
import pytest
import tensorflow as tf
from support import IS_V1, NAN, v1
from test_watch import ONES, adam_without_epsilon, root, stepper, text, xla

import safesummary
from safesummary._core.findings import ELSEWHERE
from safesummary._watch import by_hand

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
tf2 = pytest.mark.tf2
keras = tf.keras
WRAPS = {"eager": lambda step: step, "function": tf.function, "xla": xla}
every_way = pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
two_ways = pytest.mark.parametrize("wrap", list(WRAPS.values())[:2], ids=list(WRAPS)[:2])


@pytest.fixture(autouse=True)
def watching(fresh_state):
    safesummary.install(watch=True)


def holds(*parts):
    found = text()
    assert [part for part in parts if part not in found] == [], found


def finding():
    (found,) = safesummary.status().findings
    return found


def fit(layers, x, y=None, optimizer="sgd", loss="mse", jit=False, eager=False, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    model.compile(optimizer, loss, jit_compile=jit, run_eagerly=eager)
    y = np.ones([len(x), 1], "f") if y is None else y
    model.fit(x, y, **{"batch_size": 4, "shuffle": False, "verbose": 0, **options})
    return model


def table(rows=16, columns=3):
    return np.random.RandomState(0).normal(size=[rows, columns]).astype("f")


# Inside loops, branches and functions


def squared_log(h):
    return tf.math.log(h * h)


def absolute(h):
    return tf.sqrt(h * h)


INSIDE = [
    (squared_log, "Born in Log, in turn 2 (counting from 0) of a loop", "log(0) is infinite"),
    (absolute, "backward pass of Sqrt, in turn 2 (counting from 0) of a loop", "sqrt at 0 is"),
]


def sequences():
    x = np.ones([4, 5, 2], "f")
    x[1, 2] = 0
    return x


@tf2
@pytest.mark.parametrize(("link", "place", "reason"), INSIDE)
@pytest.mark.parametrize("jit", [False, True])
def test_an_op_in_a_recurrent_cell_is_named_with_its_turn(link, place, reason, jit):
    class Cell(keras.layers.Layer):
        state_size = 2

        def build(self, shape):
            self.kernel = self.add_weight(name="kernel", shape=(2, 2), initializer="ones")

        def call(self, x, states):
            h = link(x @ self.kernel) + states[0] / 2
            return h, [h]

    fit([keras.layers.RNN(Cell(name="cell"))], sequences(), jit=jit)
    holds(place + ", in layer 'cell':", reason, "return tf.")


@pytest.mark.parametrize(("link", "place", "reason"), INSIDE)
@pytest.mark.parametrize("resource", [False, True])
def test_an_op_in_a_v1_loop_is_named_with_its_turn(link, place, reason, resource):
    was_v2 = not IS_V1 and v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 5, 2])
            kernel = v1.get_variable("kernel", initializer=tf.ones([2, 2]), use_resource=resource)
            by_time = tf.transpose(x, [1, 0, 2])
            states = tf.scan(lambda h, now: link(now @ kernel) + h / 2, by_time, x[:, 0])
            train = v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(states))
            session.run(kernel.initializer)
            session.run(train, {x: sequences()})
    finally:
        v1.enable_control_flow_v2() if was_v2 else None
    holds(place, reason, "return tf.")


@pytest.mark.skipif(not IS_V1, reason="TensorFlow 2 has these cells from Keras")
def test_a_bad_batch_is_traced_through_a_dynamic_rnn_with_dropout():
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 5, 2], "x")
        cell = v1.nn.rnn_cell.DropoutWrapper(v1.nn.rnn_cell.LSTMCell(3), output_keep_prob=0.9)
        outputs, _ = v1.nn.dynamic_rnn(cell, x, [5, 4, 5, 3], dtype=tf.float32)
        train = v1.train.AdamOptimizer().minimize(tf.reduce_sum(outputs))
        session.run(v1.global_variables_initializer())
        session.run(train, {x: np.where(sequences(), 1, NAN)})
    holds("x has NaN in row 1, in position 2, in all 2 features.")


@tf2
@every_way
@pytest.mark.parametrize(("value", "place"), [(-1, "in Sqrt"), (0, "in the backward pass of Sqrt")])
def test_an_op_in_a_nested_function_is_named(wrap, value, place):
    stepper(tf.function(root), wrap)(tf.constant(value * ONES))
    holds(f"Born {place}", "return tf.sqrt(h)", f"Its input was {value}, and")


@tf2
def test_an_op_in_a_branch_is_named():
    stepper(lambda h: tf.cond(h[0, 0] > 0, lambda: h, lambda: root(h)))(0 * ONES)
    holds("the backward pass of Sqrt, in a branch of a cond", "return tf.sqrt(h)")


@tf2
def test_the_replay_writes_none_of_the_programs_variables():
    calls = tf.Variable(0.0)

    @tf.function
    def counting(h):
        calls.assign_add(1)
        return tf.math.log(h - calls)

    step = stepper(counting)
    step(2 * ONES), step(2 * ONES)
    holds("update 2 is", "Its input was 0, and log(0) is infinite")
    assert calls.numpy() == 2


@tf2
def test_an_op_that_cannot_be_run_again_shows_what_went_in_and_came_out():
    def spoil(h):
        return h * tf.numpy_function(lambda x: x * np.float32(NAN), [h], tf.float32)

    stepper(spoil)(ONES)
    holds("Born in a Python function", "Its input was 1.", "What came out held NaN.")


@tf2
def test_a_replay_that_draws_its_own_numbers_says_so():
    stepper(tf.function(lambda h: root(-h * tf.random.uniform([], 1, 2))))(ONES)
    holds("Born in Sqrt", "could not repeat all random draws")


# Eager steps


@tf2
def test_an_eager_batch_is_named_as_the_program_names_it():
    weight, optimizer = tf.Variable([1.0, 1.0]), keras.optimizers.SGD()
    features = {"age": np.float64([[1, 1], [1, NAN]])}
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight * features["age"])
    optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
    holds("The batch was already bad: features['age'] has NaN in row 1, in column 1.")


@tf2
def test_an_eager_fit_names_the_layer_the_epoch_and_the_batch():
    x = table()
    x[5, 1] = 1e30
    fit([keras.layers.Dense(1, name="head")], x, eager=True)
    holds("update 2 (epoch 1, batch 2)", "overflows float32", "x reaches N in row 1, column 1")


@tf2
def test_gradients_that_go_bad_after_the_tape_are_not_blamed_on_it():
    weight, optimizer = tf.Variable([1.0], name="w"), keras.optimizers.SGD()
    with tf.GradientTape() as tape:
        loss = 0 * weight
    gradient = tape.gradient(loss, weight)
    optimizer.apply_gradients([(gradient / tf.norm(gradient), weight)])
    holds("They were finite when the tape gave them, so look at what is done to them after that.")


# The optimizer


@tf2
@pytest.mark.parametrize("eager", [False, True])
def test_a_schedule_that_gives_nan_is_named(eager):
    class Warm(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01 * tf.sqrt(1.5 - tf.cast(step, tf.float32))

    fit([keras.layers.Dense(1)], table(), optimizer=keras.optimizers.SGD(Warm()), eager=eager)
    holds("update 3 (", "The learning rate is nan. It comes from Warm:")
    assert finding().origin == "optimizer" and (eager or "Born in Sqrt:" in text())


@tf2
@every_way
def test_an_update_that_spoils_finite_gradients_is_laid_to_the_optimizer(wrap):
    stepper(tf.square, wrap, adam_without_epsilon())(ONES * np.float32([1, 0]))
    holds("the optimizer's update left NaN or Inf in 'w'.", "With an epsilon of 0, it divides 0")
    assert finding()[3:5] == ("optimizer", "w")


@tf2
def test_adams_epsilon_in_float16_is_named():
    layer = keras.layers.Dense(1, dtype="float16")
    fit([layer], table() * [1, 1, 0], optimizer=keras.optimizers.Adam(epsilon=1e-8))
    holds("Adam then divides by its epsilon alone: 1e-08, which is 0 in float16.")


@tf2
def test_a_constraint_is_pointed_out():
    class Rooted(keras.constraints.Constraint):
        def __call__(self, w):
            return tf.sqrt(-tf.abs(w))

    fit([keras.layers.Dense(1, kernel_constraint=Rooted())], table())
    holds("The update ends with the constraint of '", "Rooted:", "def __call__(self, w):")


# State


@tf2
@pytest.mark.parametrize("eager", [False, True])
def test_statistics_that_overflow_are_named_though_the_loss_is_finite(eager):
    x = table()
    x[5, 1] = 1e25
    layers = [keras.layers.BatchNormalization(name="norm"), keras.layers.Dense(1)]
    fit(layers, x, eager=eager)
    holds("update 2 (", "wrote NaN or Inf to '", "moving_variance'", "x reaches N in row 1, column")
    holds("Born in layer 'norm' (BatchNormalization), in its op ")


@tf2
def test_a_normalization_that_was_adapted_to_nan_is_named():
    raw, norm = table(), keras.layers.Normalization(name="scaler")
    raw[3, 2] = NAN
    norm.adapt(raw)
    fit([norm, keras.layers.Dense(1)], table())
    holds("The layer 'scaler' (Normalization) already held NaN at [2]", "from `adapt`")
    assert finding().origin == "weights" and "were finite" not in text()


@tf2
@pytest.mark.parametrize("way", ["eager", "two functions", "eager update", "branch"])
def test_gradients_that_are_accumulated_by_hand_lead_back_to_their_op(way):
    weight, optimizer = tf.Variable([1.0, 2.0]), keras.optimizers.SGD()
    total = tf.Variable([0.0, 0.0], trainable=False, name="total")

    def update():
        optimizer.apply_gradients([(total.read_value(), weight)])

    def accumulate(y, last):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(weight / y)
        total.assign_add(tape.gradient(loss, weight))
        if way == "branch":
            tf.cond(last, update, lambda: None)

    step = accumulate if way == "eager" else tf.function(accumulate)
    for index, y in enumerate([3.0, 3.0, 0.0]):
        step(tf.constant([y, 3.0]), tf.constant(index == 2))
    if way != "branch":
        (tf.function(update) if way == "two functions" else update)()
    for _ in range(2):  # the weights are now NaN, which is no new finding
        safesummary.status(), step(tf.ones([2]), tf.constant(False))
    holds("in call 3 since the previous update", "Born in RealDiv", "it divided by 0")


@tf2
def test_a_weight_that_is_spoiled_between_updates_is_dated():
    step = stepper(tf.square)
    step(ONES)
    safesummary.status()
    step.weight.assign([1, NAN])
    step(ONES)
    holds("It was finite after update 1, so something else changed it since:")


@tf2
def test_the_second_optimizer_of_a_step_points_to_the_first():
    critic, maker = tf.Variable(1.0, name="critic"), tf.Variable(1.0, name="maker")
    first, second = keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1)

    @tf.function
    def step(real):
        with tf.GradientTape() as tape:
            loss = absolute(critic * real)
        first.apply_gradients([(tape.gradient(loss, critic), critic)])
        with tf.GradientTape() as tape:
            loss = critic * maker
        second.apply_gradients([(tape.gradient(loss, maker), maker)])

    step(tf.constant(1.0)), step(tf.constant(0.0))
    cause, effect = safesummary.status().findings
    assert effect.text.startswith("update 2 (of the SGD that trains 'maker') is the first")
    assert cause.culprit == "Sqrt" and "spoiled by update 2 of another optimizer" in effect.text


# Ops that swallow NaN


@tf2
def test_a_nan_that_max_pool_hides_is_still_traced_to_its_birth():
    def pooled(h):
        return tf.square(tf.nn.max_pool2d(tf.math.log(h)[None, :, :, None], 2, 2, "VALID"))

    stepper(pooled)(-ONES)
    assert finding().culprit == "Log"


@tf2
def test_weights_that_are_nan_are_a_divergence_whatever_the_loss(log):
    step = stepper(lambda h: tf.where(h > 0, h, 0.0), optimizer=keras.optimizers.SGD(0.1))
    with safesummary.create_file_writer(log.path).as_default():
        for x in [ONES, ONES * np.float32([1, NAN]), ONES, ONES]:
            step(x)
    (run,) = safesummary.report(log.path).runs
    assert run.diverged and "recovered" not in run.advice and "--watch" not in run.advice
    safesummary.configure(stop_after=1)
    with pytest.raises(safesummary.Diverged, match="watch/weight_norm"):
        for _ in range(2):
            step(ONES), safesummary.status()


@tf2
@two_ways
def test_a_where_that_masks_too_late_is_pointed_out(wrap):
    labels = np.float32([[1, 1], [1, NAN], [1, 1]])

    def masked(h):
        error = tf.square(h - labels)
        return tf.where(tf.math.is_nan(labels), 0.0, error)

    stepper(masked, wrap)(ONES)
    holds("were dropped by tf.where:", "too late for the gradient of Square:", "error = tf.square(")


@tf2
def test_a_nan_that_is_never_selected_is_not_blamed():
    stepper(lambda h: tf.where(h > 5, NAN, tf.math.log(h)))(0 * ONES)
    assert finding().culprit == "Log"


@tf2
def test_a_nan_is_followed_through_complex_numbers():
    stepper(lambda h: tf.abs(tf.signal.rfft(tf.math.log(h))))(-ONES)
    assert finding().culprit == "Log"


@tf2
def test_an_overflow_to_minus_inf_is_not_taken_for_a_mask():
    stepper(lambda h: tf.square(h * [-1e30, -1e10] * 1e10))(ONES)
    assert finding().culprit == "Mul"


# Reasons


@tf2
@pytest.mark.parametrize(
    ("loss_of", "reason"),
    [
        (lambda h: tf.reduce_mean(h[h > 5]), "was empty, and the mean of no values is NaN"),
        (lambda h: tf.acos(h * 1.5), "the acos of a number outside -1 to 1, such as 1.5, is NaN"),
        (tf.acos, "the gradient of acos at -1 and 1 is infinite"),
        (lambda h: (-h) ** 0.5, "a negative number to a fractional power is NaN"),
        (lambda h: (h - 1) ** 0.5, "the gradient of a power below 1, at a base of 0, is infinite"),
        (lambda h: tf.math.log1p(-h), "log1p(-1) is infinite"),
        (lambda h: tf.nn.softmax(h - np.inf), "a whole row of its input was -Inf"),
    ],
)
def test_the_reason_is_given(loss_of, reason):
    stepper(loss_of)(ONES)
    holds(reason)


@tf2
def test_a_label_out_of_range_is_named_where_the_op_gives_nan():
    def loss_of(h):
        return tf.nn.sparse_softmax_cross_entropy_with_logits([0, 2, 1], h)

    stepper(loss_of, xla)(ONES)
    holds("the label 2 at index 1 is out of range: there are 2 classes, from 0 to 1")


@tf2
def test_a_nan_is_followed_through_the_loops_of_the_dense_ctc_loss():
    def loss_of(h):
        return tf.nn.ctc_loss([[1]], tf.math.log(h)[None], [1], [3], logits_time_major=False)

    stepper(loss_of)(ONES * np.float32([1, -1]))
    holds("Born in Log:", "the log of a negative number is NaN")


@tf2
def test_the_row_whose_ctc_label_does_not_fit_is_named():
    def loss_of(h):
        logits = tf.stack([h, h])
        labels = tf.sparse.from_dense([[1, 0, 0], [1, 1, 1]])
        labels = tf.SparseTensor(labels.indices, labels.values - 1, labels.dense_shape)
        return v1.nn.ctc_loss(labels, logits, [3, 3], time_major=False)

    stepper(loss_of)(ONES)
    holds("row 1 of the batch does not fit: its 3 symbols need 5 time steps, and there are 3")


# Blow-ups


@tf2
def test_one_update_is_enough_to_show_a_rate_that_is_too_high():
    step = stepper(tf.square, optimizer=keras.optimizers.SGD(1e20))
    step(ONES), step(ONES)
    holds("their norm went from 1.41 to N in update 1, at a learning rate of N.", "is too high")


@tf2
def test_a_blow_up_that_one_batch_began_names_that_batch():
    step = stepper(tf.square, optimizer=keras.optimizers.SGD(0.01))
    for scale in (1, 1, 1, 1, 1e12, 1):
        step(np.float32(scale) * ONES)
    holds("look at the batch of update 5.")
    assert "too high" not in text()


@tf2
def test_a_spike_is_stated_and_a_rate_of_0_is_not_blamed(said):
    step = stepper(root)
    for scale in (1, 1e26, 1, -1):
        step(np.float32(scale) * ONES)
    holds("with a peak of N at update 2.", "The weights had not blown up")
    assert "learning rate" not in text() and len(said()) == 1


@tf2
def test_a_sustained_blow_up_is_said_once_before_any_nan(said):
    step = stepper(tf.square, optimizer=keras.optimizers.SGD(0.5))
    for _ in range(20):
        step(ONES)
    assert not safesummary.status().findings
    assert said() == [
        "safesummary: training has been blowing up for 5 updates, though update 12 is still finite."
    ]


@tf2
def test_a_rate_that_has_changed_is_given_with_its_updates():
    optimizer = keras.optimizers.SGD(0.01)
    step = stepper(tf.square, optimizer=optimizer)
    for rate in (0.01, 1e20, 5):
        optimizer.learning_rate.assign(rate)
        step(ONES)
    holds("The learning rate was 0.01 at update 1, N at update 2 and 5 at update 3.")
    assert "at a learning rate of" not in text()


@tf2
def test_a_state_that_grows_at_each_turn_of_a_loop_is_said_to():
    def powers(h):
        return tf.while_loop(lambda _: True, lambda x: [x * 1e10], [h], maximum_iterations=9)

    stepper(powers)(ONES)
    holds("Its largest input had grown from 1 to N over the last 4 times that this step ran it.")


# What the inputs of the op were


@tf2
@pytest.mark.parametrize("eager", [False, True])
def test_a_variable_that_is_finite_and_yet_to_blame_is_named(eager):
    norm = keras.layers.BatchNormalization(moving_variance_initializer=lambda *a, **k: -tf.ones(*a))
    norm.trainable = False
    fit([norm, keras.layers.Dense(1)], table(), eager=eager)
    holds("Its input comes from '", "moving_variance', and not from the batch.")


@tf2
def test_a_batch_of_one_row_is_pointed_out():
    stepper(lambda h: h / tf.math.reduce_variance(h, 0))(ONES[:1])
    holds("The batch has only 1 row.")


@tf2
def test_a_constant_that_float16_cannot_hold_is_explained():
    stepper(lambda h: tf.cast(h - 1, tf.float16) * -1e9)(ONES)
    holds("It is a float16, in which any number beyond 65504, such as 1e9, becomes Inf.")


@tf2
def test_a_nan_that_only_xla_gives_is_named():
    stepper(lambda h: tf.square(root(h)), xla)(0 * ONES)
    holds("Born in the backward pass of Sqrt:", "the gradient of sqrt at 0 is infinite")


# Updates by hand


@tf2
@every_way
def test_an_update_without_an_optimizer_is_explained_once_it_spoils_the_weights(wrap):
    weight = tf.Variable([1.0, 1.0])

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(root(weight * x))
        weight.assign_sub(0.1 * tape.gradient(loss, weight))

    for value in (1, 0, 1, 1):
        step(tf.constant(value * ONES))
    holds("Born in the backward pass of Sqrt:", "No optimizer applied these gradients, but")
    assert finding().update == 2


@tf2
@two_ways
def test_bad_gradients_that_the_program_throws_away_raise_no_alarm(wrap, said):
    weight = tf.Variable(0.0)

    @wrap
    def slope():
        with tf.GradientTape() as tape:
            loss = root(weight)
        return tape.gradient(loss, weight)

    slope(), slope()
    assert not said()


@tf2
def test_a_program_with_no_optimizer_is_told_what_watch_cannot_do(said, monkeypatch):
    monkeypatch.setattr(by_hand, "seen", type(by_hand.seen)())
    safesummary.configure(bad_update="skip")
    weight = tf.Variable(1.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.square(weight)
        weight.assign_sub(tape.gradient(loss, weight))

    step()
    by_hand.say_if_nothing_was_watched()
    assert said() == [
        "safesummary: this step changes its weights without an optimizer, so it cannot be skipped.",
        "safesummary: watch saw gradients, but no optimizer applied them. It cannot log, stop or "
        "skip updates that are made by hand.",
    ]


# Notebooks and the report


@tf2
@every_way
def test_after_a_reset_the_same_step_is_explained_again(wrap):
    step = stepper(root, wrap)
    step(0 * ONES)
    step.weight.assign([1, 1])
    safesummary.reset()
    step(-ONES)
    holds("the sqrt of a negative number is NaN")


@tf2
def test_a_rerun_that_was_fixed_is_no_longer_diverged(log):
    steps = []
    for value in (0, 0, 1):
        steps.append(stepper(root))
        with safesummary.create_file_writer(log.path).as_default():
            for x in (ONES, value * ONES, ONES, ONES):
                steps[-1](x)
    (run,) = safesummary.report(log.path).runs
    assert (run.verdict, run.finding) == ("abandoned", None)


def test_the_report_prefers_the_worker_that_saw_the_cause(log):
    with tf.Graph().as_default():
        writer = v1.summary.FileWriter(log.path)
        for step, words in [(5, f"so {ELSEWHERE}"), (9, "later"), (5, "the batch was bad")]:
            value = v1.Summary.Value(tag="watch/finding", tensor=v1.make_tensor_proto(words))
            writer.add_summary(v1.Summary(value=[value]), step)
        writer.close()
    assert safesummary.report(log.path).runs[0].finding == "the batch was bad\n\nlater"


@tf2
def test_a_workers_finding_outlives_the_directory_that_keras_deletes(log):
    with safesummary.create_file_writer(log.path + "/workertemp_1/train").as_default():
        stepper(root)(0 * ONES)
    assert type(log)(log.path + "/train").steps("watch/finding") == [1]


@tf2
def test_the_report_does_not_advise_watch_for_the_evaluation_of_a_watched_run(log):
    callback = keras.callbacks.TensorBoard(log.path, write_graph=False)
    held_out = NAN * table(), np.ones([16, 1])
    fit([keras.layers.Dense(1)], table(), validation_data=held_out, callbacks=[callback])
    _, evaluation = safesummary.report(log.path).runs
    assert evaluation.advice.startswith("Every update that --watch checked was finite")
    assert "finds the cause" not in evaluation.advice


@tf2
def test_the_digest_points_to_no_log_where_there_is_none(said):
    stepper(root)(0 * ONES)
    safesummary._core.ledger.say_digest()
    assert said()[-1] == "safesummary: this run was not finite at update 1, as explained above."


@tf2
def test_a_where_is_not_said_to_drop_what_gets_past_it():
    x = table()
    x[:, 1] = NAN
    dense = tf.keras.layers.Dense
    fit([dense(4, "relu"), dense(1, "sigmoid")], x, loss="binary_crossentropy")
    assert "in column 1" in text() and "dropped by" not in text()


@tf2
def test_an_eager_input_is_not_taken_for_data_without_a_word():
    step = stepper(tf.square, lambda step: step)
    step(tf.zeros([1, 2]) / 0)
    holds(
        "The batch has only 1 row.", "Watch sees only what runs under the tape, and not how x was"
    )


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

"""What `watch` says and logs, where it cannot see, and that it does no harm."""
# ruff: noqa: E501

import gc
import inspect
import pickle
import re
import weakref

import numpy as np
import pytest
import tensorflow as tf
import test_watch_causes as causes
from support import IS_V1, NAN, command, v1
from test_watch_causes import CAUSES, Cause

import safesummary
from safesummary._cli import demo
from safesummary._patches import watch_routes
from safesummary._watch import check, evidence, replay

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
tf2 = pytest.mark.tf2
MASK = np.float32([0, -np.inf])
ONES = np.ones([3, 2], np.float32)


@pytest.fixture(autouse=True)
def watching(fresh_state):
    safesummary.install(watch=True)


def text():
    """The one finding, with its line numbers and huge figures left out."""
    (finding,) = safesummary.status().findings
    return re.sub(r"(?<=\.py:)\d+|\b\d\.?\d?\d?e\+\d+", "N", finding.text)


def says(expected):
    assert text() == inspect.cleandoc(expected)


def stepper(loss_of, wrap=tf.function, optimizer=None):
    """A training step for one weight of shape [2], which starts as ones."""
    weight = tf.Variable([1.0, 1.0], name="w")
    optimizer = optimizer or tf.keras.optimizers.SGD(0.0)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(loss_of(x * weight))
        optimizer.apply_gradients(zip(tape.gradient(loss, [weight]), [weight]))

    step = wrap(step)
    step.weight = weight
    return step


def xla(step, **more):
    return tf.function(step, jit_compile=True, **more)


def root(h):
    return tf.sqrt(h)


def adam_without_epsilon():
    optimizer = tf.keras.optimizers.Adam()
    optimizer.epsilon = 0.0  # the constructor of Keras 2.10 takes 0 for the default
    return optimizer


# What it says


@tf2
def test_a_finding_reaches_the_terminal_the_status_the_log_and_the_report(log, capfd):
    with safesummary.create_file_writer(log.path).as_default():
        causes.fit(CAUSES["sqrt"])
    says("""
        update 3 (epoch 1, batch 3) is the first that is not finite.
          Born in the backward pass of Sqrt, in layer 'planted':
            test_watch_causes.py:N  return tf.sqrt(tf.square(h * gate))
          Its input was from 0 to 0.983, and the gradient of sqrt at 0 is infinite.
          The result is bad only in row 1 of 4.
          The batch, the weights and the loss were finite.
          The weights had not blown up: their norm went from 1.41 to 1.41 by update 2, at a learning rate of 0.01.
          The gradient norm went from 0.321 to 0.325.
          In a log that counts from 0, this update is step 2, and its epoch is step 0.
    """)
    _, dropped = status = safesummary.status()
    (finding,) = status.findings
    assert finding[:6] == (3, 1, 3, "backward", "Sqrt", "planted") and not dropped
    assert pickle.loads(pickle.dumps(finding)) == finding
    assert f"safesummary: {finding.text}\n" in capfd.readouterr().err
    block = "\n".join("    " + line for line in finding.text.split("\n"))
    assert log["watch/finding"] == {3: block.encode()}
    assert log.fractions("watch/gradient_norm") == {1: 0, 2: 0, 3: 1, 4: 1}
    report = command("report", log.path)
    assert report.returncode == 1 and "Born in the backward pass of Sqrt" in report.stdout


@tf2
def test_too_high_a_learning_rate_reads_as_growth():
    causes.loop(CAUSES["rate"])
    says("""
        update 4 is the first that is not finite.
          Born in Square:
            test_watch_causes.py:N  return tf.reduce_mean(tf.square(y - predicted))
          Its input was from N to N, and the result overflows float32, which ends at 3.4028e+38.
          The batch and the weights were finite.
          The weights had blown up: their norm went from 1.41 to N in updates 1 to 3, at a learning rate of N.
          That happens when the learning rate is too high for the model and its data.
          The gradient norm went from 0.321 to N.
    """)


@tf2
def test_a_bad_batch_is_named_by_its_key_and_rows():
    inputs = {name: tf.keras.Input([1], name=name) for name in ("age", "size")}
    joined = tf.keras.layers.Concatenate()(list(inputs.values()))
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(1)(joined))
    model.compile("sgd", "mse")
    size = np.array([[NAN] * 7 + [np.inf, 1]], np.float32).T
    model.fit({"age": np.ones([9, 1]), "size": size}, np.ones(9), shuffle=False, verbose=0)
    says("""
        update 1 (epoch 1, batch 1) is the first that is not finite.
          The batch was already bad: x['size'] has NaN and +Inf in rows 0, 1, 2, 3, 4 and 3 more.
          Rows count within this batch, so shuffled data has them elsewhere.
    """)


@tf2
def test_a_weight_that_was_already_bad_is_named():
    step = stepper(tf.square)
    step.weight.assign([1, NAN])
    step(ONES)
    says("""
        update 1 is the first that is not finite.
          The variable 'w' already held NaN at [1] when the step began.
          Watch saw no update before this one: it was initialized, loaded or assigned so.
    """)


@tf2
def test_a_mask_that_turns_to_nan_shows_both_places():
    def entropy(h):
        logs = tf.nn.log_softmax(h + MASK)
        return logs * [1, 0]

    stepper(entropy)(ONES)
    says("""
        update 1 is the first that is not finite.
          A constant of shape (2,) already held -Inf. It is used in scope 'add':
            test_watch.py:N  logs = tf.nn.log_softmax(h + MASK)
          That -Inf became NaN in Mul:
            test_watch.py:N  return logs * [1, 0]
          There, 0 times Inf is NaN.
    """)


@tf2
@pytest.mark.parametrize(
    ("loss_of", "culprit"),
    [
        (lambda h: tf.exp(100 * h + MASK), "Exp"),
        (lambda h: tf.nn.softmax(tf.math.log([1.0, 0]) + tf.sqrt(-h)), "Sqrt"),
        (lambda h: tf.where(h > 1, tf.math.log(h - 1), h), "Log"),
    ],
)
def test_an_infinity_that_does_no_harm_is_not_blamed(loss_of, culprit):
    stepper(loss_of)(ONES)
    assert safesummary.status().findings[0].culprit == culprit


@tf2
@pytest.mark.parametrize("wrap", [tf.function, xla])
def test_gradients_whose_squares_overflow_are_still_finite(wrap, log, said):
    with safesummary.create_file_writer(log.path).as_default():
        stepper(lambda h: 1e30 * h, wrap)(ONES)
    assert log["watch/gradient_norm"] == {1: pytest.approx(3e30 * 2**0.5)} and not said()


@tf2
@pytest.mark.parametrize("jit", [False, True])
def test_the_replay_has_the_steps_own_dropout(jit):
    dropout = tf.keras.layers.Dropout(0.5, seed=1)
    seen = tf.Variable(0.0)

    def loss_of(h):
        total = tf.reduce_sum(dropout(h, training=True))
        seen.assign(total)
        return tf.sqrt(-total)

    stepper(loss_of, xla if jit else tf.function)(np.random.rand(50, 2).astype("f"))
    assert f"was {-seen.numpy():.3g}, and" in text() and "a negative number is NaN" in text()


@tf2
@pytest.mark.parametrize("jit", [False, True])
def test_epoch_and_batch_hold_with_several_steps_a_call_and_a_short_last_batch(jit):
    model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=jit, steps_per_execution=2)
    x = np.ones([7, 2], np.float32)
    x[6, 0] = NAN
    model.fit(x, np.ones(7), batch_size=2, initial_epoch=4, epochs=5, shuffle=False, verbose=0)
    says("""
        update 4 (epoch 5, batch 4) is the first that is not finite.
          The batch was already bad: x has NaN in row 0, in column 0.
          The batch has only 1 row.
    """)


@tf2
def test_a_bad_row_on_another_replica_names_the_replica():
    with causes.two_replicas().scope():
        model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    x = np.ones([8, 2], np.float32)
    x[3, 0] = NAN
    model.fit(x, np.ones(8), batch_size=4, shuffle=False, verbose=0)
    says("""
        update 1 (epoch 1, batch 1, replica 1) is the first that is not finite.
          The batch was already bad: x has NaN in row 1, in column 0.
          Rows count within this batch, so shuffled data has them elsewhere.
    """)


# Loss scaling


@tf2
@pytest.mark.parametrize("jit", [False, True])
def test_overflow_that_loss_scaling_recovers_from_leaves_a_clean_log(jit, log, said):
    safesummary.configure(stop_after=1)
    with safesummary.create_file_writer(log.path).as_default():
        causes.fit(CAUSES["scaling"], jit, epochs=2)
    skipped = int(log["watch/skipped_updates"][8])
    assert 0 < skipped < 8 and log["watch/loss_scale"][8] == 2.0 ** (20 - skipped)
    norms = log["watch/gradient_norm"]
    assert len(norms) == 8 - skipped and max(norms.values()) < 1
    assert not any(log.fractions("watch/gradient_norm").values()) and not said()


@tf2
def test_a_scale_that_keeps_falling_is_an_alarm():
    always = Cause(lambda h, gate: tf.sqrt(tf.square(h * tf.floor(gate / 2))), scale=4.0)
    causes.fit(always, epochs=3)
    end = "0.00195" if hasattr(tf.keras, "ops") else "1"  # Keras 2 goes no lower
    assert text().split("\n")[:2] == [
        "loss scaling is not recovering: by update 12 (epoch 3, batch 4) it has skipped "
        f"12 updates, and its scale has fallen from 4 to {end}.",
        "  Born in the backward pass of Sqrt, in layer 'planted':",
    ]


@tf2
def test_under_loss_scaling_a_nan_loss_is_an_alarm_at_once():
    causes.fit(Cause(spoil="y", scale=4.0))
    says("""
        update 3 (epoch 1, batch 3) has a loss that is not finite, which no loss scale can mend.
          The batch was already bad: y has NaN in row 1, in column 1.
          Rows count within this batch, so shuffled data has them elsewhere.
    """)


# Where it cannot see


@tf2
@pytest.mark.parametrize("jit", [False, True])
def test_it_sees_through_a_recurrent_layer_to_the_batch(jit):
    layers = tf.keras.layers
    model = tf.keras.Sequential([tf.keras.Input([3, 2]), layers.SimpleRNN(2), layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=jit)
    x = np.ones([4, 3, 2], np.float32)
    x[2, 1, 0] = NAN
    model.fit(x, np.ones(4), shuffle=False, verbose=0)
    assert "x has NaN in row 2, in position 1, in feature 0." in text()


@tf2
def test_gradients_from_another_function_are_not_guessed_at():
    weight, optimizer = tf.Variable([1.0], name="w"), tf.keras.optimizers.SGD()
    tf.function(lambda g: (optimizer.apply_gradients([(g, weight)]), g)[1])(tf.constant([NAN]))
    says("""
        update 1 is the first that is not finite.
          1 of 1 gradients are not finite; the last is that of 'w'.
          They came from g, which already held NaN.
          Watch did not see where that was computed.
    """)


@tf2
def test_a_batch_of_unknown_size_that_does_not_fit_is_said_to_be_so(monkeypatch):
    monkeypatch.setattr(evidence, "MOST_ASSUMED", 4)
    stepper(root, lambda step: xla(step, input_signature=[tf.TensorSpec([None, 2])]))(0 * ONES)
    assert text().endswith(
        "The step could not be run again: its batch was too large to set aside under XLA."
    )


@tf2
@pytest.mark.swallows
def test_a_failure_of_the_diagnosis_only_warns(monkeypatch, said):
    safesummary.configure(strict=True)
    monkeypatch.setattr(replay.Replay, "run", lambda *_: 1 / 0)
    stepper(root)(0 * ONES)
    assert said()[0].endswith("ZeroDivisionError: division by zero; could not name the op.")
    assert text().endswith("1 of 1 gradients are not finite; the last is that of 'w'.")


@tf2
@pytest.mark.swallows
def test_a_step_whose_reading_cannot_be_sent_still_trains(monkeypatch, said):
    monkeypatch.setattr(safesummary._live, "send", lambda *_: 1 / 0)
    step = stepper(tf.square, optimizer=tf.keras.optimizers.SGD(0.1))
    step(ONES), gc.collect(), step(ONES)
    assert step.weight.numpy() == pytest.approx([0.16, 0.16])
    assert said()[0].endswith("division by zero; left this update out of the log.")


def test_another_keras_backend_is_left_alone_and_said_to_be(monkeypatch, said):
    backend = pytest.importorskip("keras.src.backend")
    monkeypatch.setattr(backend, "backend", lambda: "jax")
    watch_routes._on_tensorflow_backend(None, "fit", None)()
    assert said() == [
        "safesummary: watch cannot see the updates of Keras' jax backend. "
        "There, JAX_DEBUG_NANS=1 finds a NaN."
    ]


# The log, and stopping


@tf2
def test_keras_callback_gets_the_norm_in_its_training_run(log):
    callback = tf.keras.callbacks.TensorBoard(log.path, write_graph=False)
    causes.fit(Cause(), callbacks=[callback], validation_data=causes.data(Cause()), epochs=2)
    assert type(log)(log.path + "/train").steps("watch/gradient_norm") == list(range(1, 9))


@tf2
@pytest.mark.parametrize("wrap", [lambda step: step, tf.function, xla])
def test_histograms_of_the_gradients_come_every_so_many_updates(wrap, log):
    safesummary.configure(watch_histograms=2)
    step = stepper(tf.square, wrap)
    with safesummary.create_file_writer(log.path).as_default():
        for _ in range(5):
            step(ONES * np.float32([1, 2]))
    tables = log["watch/gradients/w"]
    assert list(tables) == [2, 4]
    assert (tables[4][0, 0], tables[4][-1, 1], tables[4][:, 2].sum()) == (6, 24, 2)


@tf2
def test_two_optimizers_get_their_own_tags(log):
    steps = [stepper(tf.square), stepper(tf.abs)]
    with safesummary.create_file_writer(log.path).as_default():
        for step in steps * 2:
            step(ONES)
    assert log["watch/gradient_norm"] == pytest.approx({1: 72**0.5, 2: 72**0.5})
    assert log["watch/optimizer_2/gradient_norm"] == pytest.approx({1: 18**0.5, 2: 18**0.5})


@tf2
@pytest.mark.parametrize("jit", [False, True])
def test_stop_after_ends_a_dead_fit_within_batches_and_its_callbacks_end(jit):
    safesummary.configure(stop_after=3)
    events = []
    callback = tf.keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: events.append("epoch"),
        on_train_end=lambda *_: events.append("end"),
    )
    with pytest.raises(safesummary.Diverged, match="'watch/gradient_norm' was not finite in 3"):
        causes.fit(CAUSES["input"], jit, epochs=50, callbacks=[callback])
    assert events == ["epoch", "epoch", "end"]


# No harm


def test_without_the_option_nothing_is_patched():
    safesummary.uninstall()
    safesummary.install(watch=False)
    assert not hasattr(v1.Session.run, "__stock__")
    safesummary.install(watch=True)
    assert hasattr(v1.Session.run, "__stock__")


@tf2
@pytest.mark.parametrize("jit", [False, True])
def test_a_model_with_dropout_and_sparse_gradients_trains_to_the_same_bits(jit, said):
    def train():
        tf.keras.utils.set_random_seed(0)
        layers = tf.keras.layers
        hidden = [layers.Embedding(9, 8), layers.Flatten(), layers.BatchNormalization()]
        # XLA's own generator, which Keras 2 uses, cannot be seeded.
        hidden += [layers.Dropout(0.3)] if hasattr(tf.keras, "ops") or not jit else []
        head = layers.Dense(3, kernel_regularizer="l2")
        model = tf.keras.Sequential([tf.keras.Input([4], dtype="int32"), *hidden, head])
        model.compile("adam", "mse", jit_compile=jit)
        model.fit(np.arange(64).reshape(16, 4) % 9, np.ones([16, 3]), batch_size=4, verbose=0)
        return [weight.tobytes() for weight in model.get_weights()]

    watched = train()
    safesummary.uninstall()
    assert watched == train() and not said()


@tf2
@pytest.mark.parametrize("wrap", [tf.function, xla])
def test_a_dropped_function_is_freed_though_its_optimizer_lives(wrap):
    if not hasattr(tf.keras, "ops"):
        pytest.skip("the optimizers of Keras 2 themselves keep a graph alive")
    optimizer = tf.keras.optimizers.SGD()
    step = stepper(tf.square, wrap, optimizer)
    step(ONES)
    graph = weakref.ref(step.get_concrete_function(ONES).graph)
    del step
    stepper(tf.square)(ONES)  # the function that was called last is still known
    safesummary.status()
    gc.collect(), gc.collect()
    assert graph() is None


@tf2
def test_an_eager_tape_keeps_neither_its_target_nor_its_activations():
    weight = tf.Variable(ONES)
    with tf.GradientTape() as tape:
        hidden = weight + 1
        target = hidden + 1
    tape.gradient(target, weight)
    references = weakref.ref(hidden), weakref.ref(target)
    del hidden, target
    assert [each() for each in references] == [None, None]


@tf2
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda h: tf.gather(h, tf.where(h[:, 0] < 1)),
        lambda h: (lambda x: x * tf.random.uniform(tf.shape(x), 1, 2))(h[h < 1]),
    ],
)
def test_a_compiled_step_whose_shapes_depend_on_its_data_still_compiles(loss_of):
    step = stepper(lambda h: root(loss_of(h)), xla, tf.keras.optimizers.SGD(1.0))
    step(np.float32([[0.25, 0.25], [2, 2]]))
    assert step.weight[0] < 1 and not safesummary.status().findings
    step(0 * ONES)
    assert safesummary.status().findings[0].update == 2


@tf2
def test_a_concrete_step_is_watched_when_xla_calls_it():
    concrete = stepper(root).get_concrete_function(tf.TensorSpec([3, 2]))
    xla(lambda x: (concrete(x), x)[1])(0 * ONES)
    assert "the gradient of sqrt at 0 is infinite" in text()


@tf2
def test_on_a_gpu_a_compiled_step_gains_no_branch_and_no_loop(monkeypatch):
    monkeypatch.setattr(check, "avoids_branches", lambda: True)
    safesummary.configure(bad_update="skip")
    step = stepper(root, xla)
    for value in (1, 0, -1):
        step(value * ONES)
    assert not re.search(r" (while|conditional)\(", step.experimental_get_compiler_ir(ONES)())
    assert "Its input was 0, and the gradient of sqrt at 0 is infinite" in text()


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


# Sessions


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as running:
        yield running


def minimize(session, loss_of):
    x = v1.placeholder(tf.float32, [None, 2], "x")
    weight = v1.get_variable("w", initializer=[1.0, 1.0], use_resource=False)
    hidden = 2 * x
    train = v1.train.GradientDescentOptimizer(0.0).minimize(tf.reduce_sum(loss_of(hidden * weight)))
    session.run(v1.global_variables_initializer())
    return x, hidden, train


def test_a_session_logs_to_its_file_writer_and_stops(session, log):
    safesummary.configure(stop_after=2, watch_histograms=1)
    writer = v1.summary.FileWriter(log.path)
    x, _, train = minimize(session, root)
    assert session.run({"train": train}, {x: 2 * ONES}) == {"train": None}
    session.run(train, {"x:0": -ONES})
    with pytest.raises(safesummary.Diverged):
        session.run(train, {x: ONES})
    writer.close()
    assert log["watch/gradient_norm"][1] == pytest.approx(18**0.5)
    assert log.steps("watch/finding") == [2] and log.steps("watch/gradients/w") == [1]


def test_a_session_graph_keeps_its_seeds_and_variables_and_holds_no_python():
    def build():
        with tf.Graph().as_default() as graph, v1.Session() as running:
            v1.set_random_seed(1)
            minimize(running, tf.square)
            assert not [op for op in graph.get_operations() if "PyFunc" in op.type]
            return running.run(tf.random.uniform([])), [v.name for v in v1.global_variables()]

    watched = build()
    safesummary.uninstall()
    assert watched == build()


def test_a_feed_inside_the_model_does_not_make_the_session_ask_for_more(session, said):
    _, hidden, train = minimize(session, tf.square)
    session.run(train, {hidden: ONES})
    (line,) = said()
    assert line.endswith("this run feeds a tensor inside the model; left this update unwatched.")


def test_a_fed_constant_is_replayed_as_it_was_fed(session):
    shift = tf.constant(0.0)
    x, _, train = minimize(session, lambda h: root(h + shift))
    session.run(train, {x: ONES, shift: -3})
    assert "was -1, and the sqrt of a negative number is NaN." in text()


def test_an_update_inside_a_sessions_cond_is_said_to_be_unwatched(session, said):
    weight = v1.get_variable("w", initializer=1.0, use_resource=True)
    optimizer = v1.train.GradientDescentOptimizer(1.0)
    tf.cond(tf.constant(True), lambda: optimizer.minimize(weight * 1), tf.no_op)
    assert said()[0].endswith(
        "a Session cannot fetch from a function, cond or loop; left this update unwatched."
    )


@pytest.mark.skipif(not IS_V1, reason="TensorFlow 2 builds these from functions")
def test_v1_conds_and_loops_still_train_and_are_seen_past(session):
    def loss_of(h):
        h = tf.cond(
            tf.reduce_sum(h) > 0,
            lambda: tf.cond(h[0, 0] > 9, lambda: -h, lambda: 2 * h),
            lambda: h * h,
        )
        return root(tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h * h), (0, h))[1])

    x, _, train = minimize(session, loss_of)
    for sign in (1, -1, 0):
        session.run(train, {x: sign * ONES})
    assert text().startswith("update 3 is") and "the backward pass of Sqrt" in text()


@tf2
def test_the_demo_names_a_culprit_and_survives_it():
    safesummary.configure(bad_update="skip")
    assert demo._train_on_pairs().startswith("The model lost 1 of its 16 updates")
    assert "Sqrt, in layer 'distance':\n    demo.py:N  return tf.sqrt(" in text()


@tf2
def test_with_a_writer_stop_after_names_a_tag_that_is_in_the_log(log):
    safesummary.configure(stop_after=2)
    step, writer = stepper(root), safesummary.create_file_writer(log.path)
    with writer.as_default(), pytest.raises(safesummary.Diverged) as caught:
        for _ in range(9):
            step(-ONES)
    assert (caught.value.tag, caught.value.run) == ("watch/gradient_norm", log.path)

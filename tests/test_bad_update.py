"""`bad_update` skips or stops at an update that is not finite, and `save_findings` keeps it."""

import concurrent.futures
import json
import os
import pickle
import shutil
import socket

import numpy as np
import pytest
import tensorflow as tf
from support import IS_V1, NAN, ROOT, needs_estimator, python, succeeded, v1
from test_docs import blocks
from test_watch import ONES, adam_without_epsilon, root, stepper, xla
from test_watch_causes import two_replicas

import safesummary
from safesummary._core import ledger, options
from safesummary._watch import monitor, saving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
tf2 = pytest.mark.tf2
keras = tf.keras
IS_KERAS_3 = hasattr(keras, "ops")
WRAPS = {"eager": lambda step: step, "function": tf.function, "xla": xla}
every_way = pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)

BATCHES = np.random.RandomState(0).normal(size=[6, 8, 3]).astype("f")
BATCHES[2, 5, 1] = NAN
ALL, GOOD = range(6), [0, 1, 3, 4, 5]


def adam():
    return keras.optimizers.Adam(0.01)


def network():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = [layers.Dense(4, use_bias=False, name="first"), layers.BatchNormalization(name="norm")]
    hidden += [layers.Dropout(0.2, name="drop")] if IS_KERAS_3 else []  # Keras 2's has no variable
    return keras.Sequential([keras.Input([3]), *hidden, layers.Dense(1, name="last")], name="net")


def everything(model, optimizer):
    own = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    state = (variable for layer in model.layers for variable in layer.variables)
    return [variable.numpy() for variable in (*state, *own)]


def stopping(train):
    try:
        train()
    except safesummary.Diverged as error:
        return error


def fit(batches, make_optimizer=adam, strategy=tf.distribute.get_strategy, **compiled):
    with strategy().scope():
        model = network()
        model.compile(make_optimizer(), "mse", **{"jit_compile": False, **compiled})
    x = np.concatenate(BATCHES[batches])
    error = stopping(lambda: model.fit(x, np.ones(len(x)), 8, shuffle=False, verbose=0))
    return everything(model, model.optimizer), error


def loop(batches, wrap, wrap_model=lambda call: call):
    model, optimizer = network(), adam()
    forward = wrap_model(lambda x: model(x, training=True))

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(forward(x) - 1))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    error = stopping(
        lambda: [(step(tf.constant(x)), safesummary.status()) for x in BATCHES[batches]]
    )
    return everything(model, optimizer), error


def session(batches, resource=False):
    with tf.Graph().as_default(), v1.Session() as running:
        x = v1.placeholder(tf.float32, [None, 3])
        kernel = v1.get_variable("kernel", initializer=tf.ones([3, 1]), use_resource=resource)
        mean = v1.get_variable("mean", initializer=0.0, trainable=False, use_resource=resource)
        loss = tf.reduce_mean(tf.square(x @ kernel - 1))
        with tf.control_dependencies([v1.assign_add(mean, tf.reduce_mean(x))]):
            train = v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())
        running.run(v1.global_variables_initializer())
        tf.compat.v1.get_default_graph().finalize()
        error = stopping(lambda: [running.run(train, {x: each}) for each in BATCHES[batches]])
        names = [np.array(variable.name) for variable in v1.global_variables()]
        return running.run(v1.global_variables()) + names, error


def scaled():
    return keras.mixed_precision.LossScaleOptimizer(adam(), dynamic_growth_steps=2)


def averaging():
    more = {"gradient_accumulation_steps": 2} if IS_KERAS_3 else {}
    return getattr(keras.optimizers, "experimental", keras.optimizers).Adam(use_ema=True, **more)


WAYS = {
    "fit": fit,
    "fit with XLA": lambda batches: fit(batches, jit_compile=True),
    "eager": lambda batches: loop(batches, WRAPS["eager"]),
    "two replicas": lambda batches: fit(batches, strategy=two_replicas),
    "session": session,
}
MORE_WAYS = {
    "several steps a call": lambda batches: fit(batches, steps_per_execution=3),
    "loss scaling": lambda batches: fit(batches, scaled),
    "accumulation and EMA": lambda batches: fit(batches, averaging),
    "nested function": lambda batches: loop(batches, tf.function, tf.function),
    "eager around a function": lambda batches: loop(batches, WRAPS["eager"], tf.function),
    "session with resources": lambda batches: session(batches, resource=True),
}


def each_of(ways):
    cases = [pytest.param(ways[n], id=n, marks=() if "session" in n else tf2) for n in ways]
    return pytest.mark.parametrize("train", cases)


def assert_same(found, expected, to_the_bit=True):
    assert len(found) == len(expected)
    for one, other in zip(found, expected):
        if np.asarray(one).dtype.kind == "f" and not to_the_bit:
            np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-7)
        else:
            np.testing.assert_array_equal(one, other)


@each_of({**WAYS, **MORE_WAYS})
def test_a_skipped_batch_leaves_the_run_of_stock_without_that_batch(train):
    expected, _ = train(GOOD)
    safesummary.install(bad_update="skip")
    found, error = train(ALL)
    assert_same(found, expected, to_the_bit=train is not WAYS["fit with XLA"])
    status = safesummary.status()
    (finding,) = status.findings
    assert (error, status.skipped_updates, status.nonfinite) == (None, 1, {})
    assert (finding.update, finding.origin) == (3, "batch")
    assert finding.text.endswith("training goes on. Later skips are only counted.")


@each_of(WAYS)
def test_stop_leaves_the_model_from_before_the_bad_update(train):
    expected, _ = train([0, 1])
    safesummary.install(bad_update="stop")
    found, error = train(ALL)
    assert_same(found, expected, to_the_bit=train is not WAYS["fit with XLA"])
    assert (error.step, error.finding) == (3, *safesummary.status().findings)
    assert str(error).startswith("safesummary: stopping: update 3 was not finite, and was not")
    assert "The batch was already bad" in str(error)


@tf2
@every_way
def test_a_model_that_was_stopped_can_be_trained_on(wrap):
    safesummary.install(bad_update="stop")
    step = stepper(root, wrap, keras.optimizers.SGD(0.1))
    for attempt in (1, 2):
        before = step.weight.numpy()
        with pytest.raises(safesummary.Diverged):
            step(0 * ONES), safesummary.status(), step(ONES)
        assert (step.weight.numpy() == before).all()
        step(ONES)
        assert (step.weight.numpy() < before).all()
        assert len(safesummary.status().findings) == attempt


@tf2
@every_way
def test_a_run_that_skips_everything_is_stopped_with_its_latest_cause(wrap):
    safesummary.install(bad_update="skip")
    step = stepper(root, wrap)
    step(0 * ONES), step(ONES)
    with pytest.raises(
        safesummary.Diverged, match="the last 20 updates were all skipped"
    ) as caught:
        for _ in range(monitor.MOST_SKIPS + 1):
            step(-ONES), safesummary.status()
    assert "the sqrt of a negative number" in caught.value.finding.text


@tf2
def test_weights_that_the_optimizer_itself_spoils_end_the_run():
    safesummary.install(bad_update="skip")
    step = stepper(tf.square, WRAPS["eager"], adam_without_epsilon())
    with pytest.raises(safesummary.Diverged, match="the weights themselves are not finite"):
        step(0 * ONES)


@tf2
def test_loss_scaling_keeps_its_own_skips():
    def train():
        optimizer = keras.mixed_precision.LossScaleOptimizer(adam(), initial_scale=2.0**127)
        return fit(GOOD, lambda: optimizer)[0]

    expected = train()
    safesummary.install(bad_update="stop")
    assert_same(train(), expected)
    assert safesummary.status().skipped_updates == 0


@tf2
def test_the_log_the_report_and_the_digest_count_the_skips(log, said):
    safesummary.install(bad_update="skip")
    model = network()
    model.compile(adam(), "mse")
    x, callback = np.concatenate(BATCHES), keras.callbacks.TensorBoard(log.path, write_graph=False)
    history = model.fit(x, np.ones(48), 8, 3, shuffle=False, verbose=0, callbacks=[callback])
    assert np.isnan(history.history["loss"]).all()
    assert log["watch/skipped_updates"][18] == 3 and 3 not in log["watch/gradient_norm"]
    report = safesummary.report(log.path)
    (run,) = report.runs
    assert (run.verdict, run.diverged, run.skipped_updates) == ("survived", False, 3)
    assert str(report).startswith("Run train: survived: 3 updates skipped, and training went on")
    assert run.advice.startswith("It lost 3 of 18 updates")
    ledger.say_digest()
    assert said()[-1] == "safesummary: this run skipped 3 of its updates, as `bad_update` asked."


@needs_estimator
def test_an_estimator_skips_its_bad_batch(tmp_path):
    def model_fn(features, mode):
        loss = tf.reduce_mean(tf.square(features * v1.get_variable("w", initializer=1.0)))
        train = v1.train.AdamOptimizer().minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    def train(batches, directory):
        config = tf.estimator.RunConfig(str(tmp_path / directory), save_summary_steps=None)
        estimator = tf.estimator.Estimator(model_fn, config=config)
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices(BATCHES[batches]))
        v1.summary.FileWriterCache.clear()
        return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}

    expected = train(GOOD, "stock")
    safesummary.install(bad_update="skip", estimator_nan_loss="continue")
    assert train(ALL, "skipping") == expected


def test_it_says_before_the_first_step_where_it_cannot_skip(said):
    safesummary.install(bad_update="skip")
    with tf.Graph().as_default(), v1.Session() as running:
        weight = v1.get_variable("w", initializer=1.0, use_resource=True)
        optimizer = v1.train.GradientDescentOptimizer(1.0)
        running.make_callable(optimizer.minimize(weight * 1))
        tf.cond(tf.constant(True), lambda: optimizer.minimize(weight * 1), tf.no_op)
    through_callable, in_cond = said()
    assert through_callable.endswith("cannot skip an update that is made through one.")
    assert in_cond.endswith("left this update unwatched, and cannot skip it.")


def test_both_options_imply_watch_and_a_path_keeps_its_case():
    for chosen in ({"bad_update": "stop"}, {"save_findings": "Here"}):
        with safesummary.install(**chosen):
            assert options.current().watch and hasattr(v1.Session.run, "__stock__")
    assert options.parse("save_findings", "Runs/7", "--save-findings") == "Runs/7"


@tf2
def test_an_eager_skip_mends_a_layer_that_ran_outside_the_tape():
    safesummary.install(bad_update="skip")
    teacher, step = network(), stepper(tf.square, WRAPS["eager"])
    for batch in BATCHES:
        step(teacher(batch, training=True))
    assert all(np.isfinite(each).all() for each in teacher.get_weights())
    assert safesummary.status().skipped_updates == 1


@tf2
@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 looks at all replicas")
@pytest.mark.parametrize(
    ("mode", "words"),
    [("skip", "looks only at the first replica"), ("apply", "misses an overflow")],
)
def test_an_overflow_that_loss_scaling_misses_on_a_second_replica_is_explained(mode, words):
    safesummary.install(watch=True, bad_update=mode)
    with two_replicas().scope():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, dtype="mixed_float16")])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    model.fit(np.zeros(6), np.float32([0, 0, 0, 50, 0, 0]), 2, shuffle=False, verbose=0)
    (finding,) = safesummary.status().findings
    assert finding.update == 2 and words in finding.text
    assert np.isfinite(model.get_weights()[1]).all() == (mode == "skip")


@tf2
@pytest.mark.parametrize(("mode", "headline"), [("skip", "flagged by"), ("stop", "stopped by")])
def test_a_run_that_ends_in_skips_or_is_stopped_has_not_survived(mode, headline, log):
    safesummary.install(bad_update=mode)
    model = network()
    model.compile("sgd", "mse")
    with safesummary.create_file_writer(log.path).as_default():
        error = stopping(lambda: [model.train_on_batch(BATCHES[2], np.ones(8)) for _ in range(3)])
    assert safesummary.status().skipped_updates == (1 if error else 3)
    assert headline in str(safesummary.report(log.path)).splitlines()[0]


# The evidence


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
    assert len(finding) == 9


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
    first = next(
        name
        for name in weights
        if name.endswith(("first/kernel", "kernel")[IS_V1 or train is session])
    )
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
    assert last.text.endswith("It is not saved, because this process has saved 3 findings.")
    assert sorted(os.listdir(tmp_path)) == ["update-1", "update-1-2"]


@tf2
def test_the_manuals_saved_finding_gives_the_same_fault_in_a_fresh_process(tmp_path, monkeypatch):
    training, loading = blocks(ROOT / "docs" / "bad-updates.md", "python")
    monkeypatch.chdir(tmp_path)
    exec(training, {})
    building = training[: training.index("x, y = ")]
    loaded = "assert (model.get_weights()[1] == weights[name]).all() and weights[name].any()"
    check = loading.replace("batch = np.load", f"{loaded}\nbatch = np.load")
    succeeded(python("-c", building + check, cwd=tmp_path))


@tf2
@pytest.mark.parametrize(("mode", "calls", "applied"), [("skip", 6, 5), ("stop", 3, 2)])
def test_two_workers_decide_alike(mode, calls, applied):
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0)), second.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]}

    def work(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        program = ROOT / "tests" / "programs" / "two_workers.py"
        done = succeeded(python(program, TF_CONFIG=config, SAFESUMMARY_BAD_UPDATE=mode))
        return json.loads(done.stdout.splitlines()[-1])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(work, (0, 1)))
    weight = pytest.approx([1 - 0.02 * applied] * 2)
    assert results == [[calls, weight, 1, findings] for findings in (0, 1)]

"""`keep_last_finite`: a weight counts the steps, and turns NaN at step 4 of 20."""

import os
import pathlib
import shutil
import time

import numpy as np
import pytest
import tensorflow as tf
from pages import ROOT
from support import INF, IS_V1, NAN, quick_if, v1

import safesummary
import safesummary.v1
from safesummary._core import kept, ledger
from safesummary._patches import checkpoints
from safesummary._report import report

STEPS = range(1, 21)


def weight_at(step):
    return np.float32([[step if step < 4 else NAN]])


def with_saver(directory, steps=STEPS, numbered=True):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        weight = v1.Variable(weight_at(0), name="weight")
        v1.Variable(-INF, trainable=False).initializer.run()
        saver = v1.train.Saver([weight] if steps != STEPS else None, max_to_keep=3)
        existing = v1.train.get_checkpoint_state(str(directory))
        saver.recover_last_checkpoints(existing.all_model_checkpoint_paths if existing else [])
        graph.finalize()
        for step in steps:
            weight.load(weight_at(step), session)
            saver.save(session, str(directory / "model"), step if numbered else None)
    return lambda where: tf.train.load_variable(str(where), "weight")


def with_manager(directory, steps=STEPS):
    with tf.Graph().as_default() if IS_V1 else tf.init_scope(), v1.Session().as_default():
        weight = v1.Variable(weight_at(0), use_resource=True)
        checkpoint = tf.train.Checkpoint(weight=weight)
        manager = tf.train.CheckpointManager(checkpoint, str(directory), 3)
        for step in steps:
            weight.load(weight_at(step)) if IS_V1 else weight.assign(weight_at(step))
            manager.save(step)
    return lambda where: tf.train.load_variable(str(where), "weight/.ATTRIBUTES/VARIABLE_VALUE")


def with_keras(directory, steps=STEPS, name="model.weights.h5", package="keras"):
    keras = pytest.importorskip(package)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: model.set_weights([weight_at(steps[epoch])])
        ),
        keras.callbacks.ModelCheckpoint(str(directory / name), save_weights_only="weights" in name),
    ]
    model.fit(np.ones([1, 1]), np.ones(1), epochs=len(steps), callbacks=callbacks, verbose=0)

    def restore(where):
        model.load_weights(str(max(where.glob("model*"))))
        return model.get_weights()[0]

    return restore


WAYS = [
    pytest.param(with_saver, {}, id="Saver"),
    pytest.param(with_saver, {"numbered": False}, id="Saver, one path"),
    pytest.param(with_manager, {}, id="CheckpointManager"),
    pytest.param(with_keras, {}, id="Keras weights", marks=pytest.mark.tf2),
    pytest.param(with_keras, {"name": "model.keras"}, id="Keras model", marks=pytest.mark.tf2),
    pytest.param(with_keras, {"package": "tf_keras"}, id="tf_keras", marks=pytest.mark.tf2),
]


@quick_if(lambda train, options: not options)
@pytest.mark.parametrize("train, options", WAYS)
def test_the_last_finite_checkpoint_survives_where_stock_loses_it(train, options, tmp_path, said):
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    stock.mkdir(), ours.mkdir()
    assert np.isnan(train(stock, **options)(stock))
    safesummary.install()
    restore = train(ours, **options)
    assert restore(ours / "last_finite") == 3 and np.isnan(restore(ours))
    assert set(os.listdir(ours)) == {*os.listdir(stock), "last_finite"}
    (line,) = said()
    assert line.startswith("safesummary: saving weights that are not finite; kept the last finite")
    assert f" checkpoint as {ours / 'last_finite'}" in line


@quick_if(lambda train, options: not options)
@pytest.mark.parametrize("train, options", WAYS)
def test_a_finite_checkpoint_from_before_a_restart_survives(train, options, tmp_path):
    train(tmp_path, range(1, 4), **options)
    safesummary.install()
    assert train(tmp_path, range(4, 9), **options)(tmp_path / "last_finite") == 3
    assert train(tmp_path, range(9, 12), **options)(tmp_path / "last_finite") == 3


@pytest.mark.parametrize("steps, keep", [(range(1, 4), True), (STEPS, False)])
def test_nothing_is_kept_of_a_healthy_run_or_when_switched_off(steps, keep, tmp_path, said):
    safesummary.install(keep_last_finite=keep)
    with_saver(tmp_path, steps)
    assert not (tmp_path / "last_finite").exists() and said() == []


@pytest.mark.swallows
def test_a_failure_to_keep_it_only_warns(tmp_path, said):
    pathlib.Path(tmp_path / "last_finite").touch()
    safesummary.install()
    with_saver(tmp_path)
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("model-20")
    (line,) = said()
    assert line.endswith("the save itself goes ahead.")


def overflow(tmp_path, steps, numbered=True, logs_first=True, bad=lambda step: step >= 4):
    """The weight is the step, and NaN from 8. The loss overflows while it is still finite."""
    (tmp_path / "far" / "away").mkdir(parents=True, exist_ok=True)
    with tf.Graph().as_default(), v1.Session() as session:
        weight, loss = v1.Variable(0.0, name="weight"), v1.placeholder(tf.float32, [])
        summary = safesummary.v1.scalar("loss", loss)
        saver, path = v1.train.Saver(max_to_keep=2), str(tmp_path / "far" / "away" / "model")
        with v1.summary.FileWriter(str(tmp_path / "logs")) as writer:
            for step in steps:
                weight.load(step if step < 8 else NAN, session)
                for action in ("log", "save") if logs_first else ("save", "log"):
                    if action == "save":
                        saver.save(session, path, step if numbered else None)
                    else:
                        value = INF if bad(step) else 1
                        writer.add_summary(session.run(summary, {loss: value}), step)
    return tmp_path / "far" / "away" / "last_finite"


@pytest.mark.parametrize("numbered", [True, False])
def test_the_checkpoint_from_before_the_loss_overflowed_is_kept(numbered, tmp_path, said):
    safesummary.install()
    kept = overflow(tmp_path, range(12), numbered)
    path = tf.train.latest_checkpoint(str(kept))
    assert tf.train.load_variable(path, "weight") == 3
    assert [line for line in said() if "kept" in line] == [
        f"safesummary: 'loss' is not finite at step 4; kept the last finite checkpoint as {path}"
    ]
    assert report(tmp_path / "logs").runs[0].checkpoint == os.path.realpath(path)


def test_the_report_passes_over_a_save_of_the_bad_step_itself(tmp_path):
    safesummary.install()
    overflow(tmp_path, range(12), logs_first=False)
    assert tf.train.load_variable(report(tmp_path / "logs").runs[0].checkpoint, "weight") == 3


@pytest.mark.parametrize("numbered", [True, False])
def test_a_job_that_is_resumed_dead_leaves_the_kept_checkpoint_alone(numbered, tmp_path):
    safesummary.install()
    overflow(tmp_path, range(6), numbered)
    checkpoints._series.clear(), ledger.reset()  # as in a new process
    kept = overflow(tmp_path, range(6, 12), numbered)
    assert tf.train.load_variable(str(kept), "weight") == 3


def test_values_that_come_and_go_do_not_fill_the_disk(tmp_path, said):
    safesummary.install()
    kept = overflow(tmp_path, range(8), bad=lambda step: step % 2)
    assert sorted(path.stem for path in kept.glob("*.index")) == ["model-5", "model-6"]
    assert sum("kept" in line for line in said()) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_state_is_judged_but_a_mask_and_a_large_sum_are_not(dtype, value, tmp_path, said):
    safesummary.install()
    with tf.Graph().as_default(), v1.Session() as session:
        fed = v1.placeholder(tf.float32, [2])
        state = v1.Variable(tf.zeros([2], dtype), trainable=False, name="state")
        v1.Variable([0, -INF]), v1.Variable(INF, trainable=False)
        v1.Variable([3e38, 3e38], trainable=False)
        update, saver = state.assign(tf.cast(fed, dtype)), v1.train.Saver(max_to_keep=1)
        session.run(v1.global_variables_initializer())
        for step in range(4):
            session.run(update, {fed: [1, value if step > 1 else 1]})
            saver.save(session, str(tmp_path / "m"), tf.constant(step))
    kept = tmp_path / "last_finite" / "m-1"
    assert said() == [
        "safesummary: saving 'state:0', which is not finite; "
        f"kept the last finite checkpoint as {kept}"
    ]


@pytest.mark.tf2
@pytest.mark.parametrize("spoil", ["statistics", "slot", "slot of a legacy optimizer"])
def test_a_manager_judges_all_of_a_keras_model(spoil, tmp_path):
    safesummary.install()
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.BatchNormalization()])
    optimizer = v1.train.AdamOptimizer() if "legacy" in spoil else tf.keras.optimizers.Adam()
    trained = [tf.Variable([1.0])] if "legacy" in spoil else model.trainable_weights
    optimizer.apply_gradients([(tf.ones([1]), weight) for weight in trained])
    saved = tf.train.Checkpoint(model=model, optimizer=optimizer, trained=trained[0])
    manager = tf.train.CheckpointManager(saved, str(tmp_path), 1)
    manager.save()
    slots = optimizer.variables
    slots = slots if isinstance(slots, list) else slots()
    vectors = [v for v in (model.weights if spoil == "statistics" else slots) if len(v.shape)]
    vectors[-1].assign([INF])
    manager.save()
    assert tf.train.latest_checkpoint(str(tmp_path / "last_finite")).endswith("ckpt-1")


def test_with_nothing_finite_to_keep_it_says_so(tmp_path, said):
    safesummary.install()
    with_saver(tmp_path, range(4, 8))
    assert said() == [
        "safesummary: saving weights that are not finite, with no finite checkpoint to keep."
    ]


def test_a_saver_is_checked_in_its_own_run_and_only_scalars_come_back(tmp_path):
    class Counting(v1.Session):
        def run(self, *args):
            results.append(super().run(*args))
            return results[-1]

    safesummary.install()
    results = []
    with tf.Graph().as_default(), Counting() as session:
        weights = [v1.Variable(tf.ones([size])) for size in (3, 3, 4)]
        session.run(v1.variables_initializer(weights))
        v1.train.Saver().save(session, str(tmp_path / "m"), 0)
    assert len(results) == 2 and sorted(map(list, results[1][0])) == [[4, 1, 1], [6, 2, 2]]


def test_a_savers_own_error_is_raised_as_on_stock(tmp_path, said):
    (tmp_path / "file").touch()
    with tf.Graph().as_default(), v1.Session() as session:
        v1.Variable(1.0).initializer.run()
        saver, errors = v1.train.Saver(), []
        for disable in (True, False):
            with safesummary.install(disable=disable), pytest.raises(Exception) as raised:
                saver.save(session, str(tmp_path / "file" / "m"), 0)
            errors.append(raised.type)
    assert errors[0] is errors[1] and said() == []


@pytest.mark.tf2
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_the_last_finite_backup_outlives_fit(package, tmp_path, said):
    keras = pytest.importorskip(package)
    safesummary.install()
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    callbacks = [
        keras.callbacks.LambdaCallback(lambda epoch, _: model.set_weights([weight_at(epoch)])),
        keras.callbacks.BackupAndRestore(str(tmp_path / "backup")),
    ]
    model.fit(np.ones([1, 1]), np.ones(1), epochs=6, callbacks=callbacks, verbose=0)
    (line,) = said()
    path = line.split(" as ")[-1]
    if path.endswith(".h5"):
        model.load_weights(path)
        assert '"epoch": 4' in pathlib.Path(path).with_name("training_metadata.json").read_text()
    else:
        tf.train.Checkpoint(model=model).read(path).expect_partial()
    assert model.get_weights()[0] == 3


@pytest.mark.tf2
def test_keras_own_loss_counts_though_nothing_logs_it(tmp_path, said):
    safesummary.install()
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1, use_bias=False)])
    saving = tf.keras.callbacks.ModelCheckpoint(
        str(tmp_path / "m.weights.h5"), save_weights_only=True
    )
    saving.set_model(model)
    for epoch, loss in enumerate([1, 1, INF, INF]):
        model.set_weights([weight_at(epoch)])
        saving.on_epoch_end(epoch, {"loss": loss})
    model.load_weights(str(tmp_path / "last_finite" / "m.weights.h5"))
    assert model.get_weights()[0] == 1 and "the loss is not finite; kept the last" in said()[0]


def test_an_export_is_not_taken_for_the_last_checkpoint(tmp_path):
    with safesummary.install(), tf.Graph().as_default(), v1.Session() as session:
        weight = v1.Variable(1.0)
        session.run(weight.initializer)
        saved = v1.train.Saver().save(session, str(tmp_path / "model"), 1)
        v1.saved_model.simple_save(session, str(tmp_path / "export"), {"x": weight}, {"y": weight})
        assert checkpoints.last_finite() == saved


def save_each(tmp_path, weights, name="model", first=0, numbered=True, new_savers=False):
    """Saves each weight in turn, and logs its square before the update that replaces it."""
    with tf.Graph().as_default(), v1.Session() as session:
        weight, large = v1.Variable(1.0, name="weight"), v1.Variable(1e20, trainable=False)
        summary, saver = safesummary.v1.scalar("loss", weight**2), v1.train.Saver(max_to_keep=2)
        session.run(large.initializer)
        with v1.summary.FileWriter(str(tmp_path)) as writer:
            for step, value in enumerate(weights, first):
                weight.load(value, session)
                path = tmp_path / name.format(step=step, loss=value**2)
                path.parent.mkdir(exist_ok=True)
                saver = v1.train.Saver() if new_savers else saver
                saver.save(session, str(path), step if numbered else None)
                writer.add_summary(session.run(summary), step)


def copy_much_later(source, target):
    shutil.copytree(source, target)
    for file in target.rglob("*"):
        os.utime(file, (time.time() + 1e6,) * 2)
    return target


def weight_in(path):
    return tf.train.load_variable(str(path), "weight")


@pytest.mark.parametrize(
    "name, new_savers",
    [
        ("model_epoch{step}.ckpt", False),
        ("model_epoch{step}.ckpt", True),
        ("{step}-loss={loss:.2f}", False),
        ("epoch{step}/model", False),
    ],
)
def test_a_saver_may_put_the_epoch_into_the_path(name, new_savers, tmp_path, said):
    safesummary.install()
    save_each(tmp_path, [1, 2, 3, *[NAN] * 4], name, numbered=False, new_savers=new_savers)
    (line,) = (line for line in said() if "checkpoint" in line)
    assert weight_in(line.split("kept the last finite checkpoint as ")[1]) == 3
    assert weight_in(report(tmp_path).runs[0].checkpoint) == 3


def test_a_saver_with_the_epoch_in_its_path_may_be_restarted(tmp_path):
    save_each(tmp_path, [1, 2, 3], "epoch{step}.ckpt", numbered=False)
    safesummary.install()
    save_each(tmp_path, [NAN] * 3, "epoch{step}.ckpt", 3, numbered=False)
    assert weight_in(tmp_path / "last_finite") == 3


def test_models_that_are_numbered_alike_keep_their_own_checkpoints(tmp_path):
    safesummary.install()
    for fold in (1, 2):
        save_each(tmp_path, [fold, NAN], f"fold{fold}", numbered=False)
    assert [weight_in(tmp_path / "last_finite" / f"fold{fold}") for fold in (1, 2)] == [1, 2]


BLOW_UP = [1, 2, 3e3, 1e9, 1e15, NAN, NAN, NAN]


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize("copied", [False, True])
def test_the_checkpoint_from_before_a_blow_up_is_kept_and_advised(numbered, copied, tmp_path, said):
    safesummary.install()
    run = tmp_path / "run"
    save_each(run, BLOW_UP, numbered=numbered)
    path = tf.train.latest_checkpoint(str(run / "last_finite"))
    assert weight_in(path) == 2
    assert [line for line in said() if "kept" in line] == [
        "safesummary: saving weights that are not finite; "
        f"kept the last checkpoint from before the blow-up as {path}"
    ]
    if copied:
        run = copy_much_later(run, tmp_path / "copy")
    assert weight_in(report(run).runs[0].checkpoint) == 2


def test_weights_that_leap_and_then_settle_have_not_blown_up(tmp_path, said):
    safesummary.install()
    save_each(tmp_path, [0, 1e4, 1.3e4, 1.35e4, NAN, NAN, NAN])
    (line,) = (line for line in said() if "kept" in line)
    assert weight_in(line.split("kept the last finite checkpoint as ")[1]) == 1.35e4
    assert weight_in(report(tmp_path).runs[0].checkpoint) == 1.35e4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_the_check_can_be_placed_beside_a_variable_that_is_pinned_to_a_gpu(dtype, tmp_path, said):
    safesummary.install()
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto()) as session:
        fed = v1.placeholder(tf.float32, [])
        value = tf.cast(tf.fill([2], fed), dtype)
        with tf.device("/gpu:0"):
            pair = [v1.Variable(value) for _ in range(2)]
        saver = v1.train.Saver()
        for step, number in enumerate([1, NAN, NAN]):
            session.run(v1.variables_initializer(pair), {fed: number})
            saver.save(session, str(tmp_path / "m"), step)
    (line,) = said()
    assert line.endswith(f"kept the last finite checkpoint as {tmp_path / 'last_finite' / 'm-0'}")


def test_a_restart_does_not_replace_it_with_one_that_has_blown_up(tmp_path):
    safesummary.install()
    save_each(tmp_path, BLOW_UP[:5])
    checkpoints._series.clear(), ledger.reset()  # as in a new process
    save_each(tmp_path, BLOW_UP[5:], first=5)
    assert weight_in(tmp_path / "last_finite") == 2


def test_if_all_have_blown_up_it_says_so_and_none_is_advised(tmp_path, said):
    safesummary.install()
    save_each(tmp_path, [1e13, 1e15, NAN, NAN, NAN])
    assert [line for line in said() if "kept" in line] == [
        "safesummary: saving weights that are not finite; kept the last finite checkpoint, whose "
        f"weights have already blown up, as {tmp_path / 'last_finite' / 'model-1'}"
    ]
    assert report(tmp_path).runs[0].checkpoint is None


def test_a_verdict_does_not_outlive_its_checkpoint(tmp_path):
    with safesummary.install():
        save_each(tmp_path, [1e13, 1e15])
    for log in tmp_path.glob("*tfevents*"):
        log.unlink()
    save_each(tmp_path, [1, 2, NAN])
    assert weight_in(report(tmp_path).runs[0].checkpoint) == 2


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_what_earlier_releases_kept_is_still_found_and_left_alone(release, tmp_path):
    """Each saved the weights 1, 2, 3 and then NaN. Only 0.2.0 left a note."""
    copy_much_later(ROOT / "tests" / "fixtures" / "kept" / release, tmp_path / "run")
    logs = next((tmp_path / "run").rglob("*tfevents*")).parent
    advised = report(logs).runs[0].checkpoint
    assert "last_finite" in advised and weight_in(advised) == 3
    safesummary.install()
    save_each(pathlib.Path(advised).parent.parent, [NAN] * 3, first=8)
    assert weight_in(os.path.dirname(advised)) == 3


def test_a_checkpoint_with_a_nan_statistic_is_never_called_finite(tmp_path, said):
    safesummary.install()
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.get_variable("w", initializer=1.0)
        v1.get_variable("mean", initializer=NAN, trainable=False)
        saver = v1.train.Saver()
        session.run(v1.global_variables_initializer())
        saver.save(session, str(tmp_path / "m"), 1)
        session.run(weight.assign(NAN))
        saver.save(session, str(tmp_path / "m"), 2)
    assert "kept the last checkpoint with finite weights, in which 'mean:0' is not," in said()[-1]
    verdicts = kept.parse_verdicts((tmp_path / "last_finite" / "verdicts.jsonl").read_text())
    assert verdicts["m-1"].variables == kept.NOT_FINITE and checkpoints.last_finite() is None

"""The report of a watched run comes from its records, and agrees with the program's own tally."""

import contextlib
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
from pages import ROOT
from support import NAN, python, quick_if, script, succeeded, v1
from watching import ONES, WRAPS, keras, stepper, table, tf2

import safesummary
from safesummary._core import records
from safesummary._patches import watch_routes
from safesummary._tf import records as files

pytestmark = [tf2, pytest.mark.filterwarnings("ignore::UserWarning")]

BATCHES = 4
SEEDS = range(6 * int(os.environ.get("PROGRAMS", 1)))


def only(path):
    (run,) = safesummary.report(path).runs
    return run


def first_line(path):
    return str(safesummary.report(path)).splitlines()[0]


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "0.4.0"])
def test_the_logs_of_old_releases_get_their_verdicts(release):
    runs = safesummary.report(ROOT / "tests" / "fixtures" / "verdicts" / release).runs
    assert len(runs) == (5 if release == "0.2.0" else 10)
    for run in runs:
        verdict, _, ending = run.name.replace("_", " ").partition(", ")
        if ending.endswith("stop-after") and release < "0.4":  # which did not note that stop
            ending = ""
        if ending == "blown up" and release < "0.4":  # which did not log the weights' norm
            verdict, ending = run.verdict, run.ending
        assert (run.verdict, run.ending or "", run.unfinished) == (verdict, ending or "", None)
        assert verdict != "survived" or run.skipped_updates >= 1


@pytest.mark.slow
def test_no_verdict_of_a_new_log_depends_on_a_sentence(tmp_path):
    succeeded(python(ROOT / "tests" / "programs" / "each_verdict.py", tmp_path))
    before = safesummary.report(tmp_path).runs
    for path in tmp_path.rglob("*tfevents*"):
        events = list(map(v1.Event.FromString, files.read(str(path))))
        with tf.io.TFRecordWriter(str(path)) as writer:
            for event in events:
                writer.write(reworded(event).SerializeToString())
    after = safesummary.report(tmp_path).runs
    assert len(after) == 10
    for old, new in zip(before, after):
        assert new.verdict == new.name.partition(",")[0]
        assert (new.ending, new.updates, new.advice) == (old.ending, old.updates, old.advice)
        assert new.finding is None or set(new.finding.split()) == {"Whatever."}


def reworded(event):
    for value in event.summary.value:
        if value.tag == "watch/finding":
            value.tensor.string_val[0] = b"stopping: NaN or Inf is still in it, and training stops."
        if value.tag == records.TAG:
            attempt, _, content = records.decode(value.tensor.string_val[0], 0)
            if isinstance(content, records.Told):
                finding = safesummary.Finding(**{**vars(content.finding), "text": "Whatever."})
                content = content._replace(finding=finding)
            if isinstance(content, records.End) and content.text:
                content = content._replace(text="Whatever.")
            value.tensor.string_val[0] = records.encode(attempt, content).encode()
    return event


class Tally(keras.callbacks.Callback):
    """Counts the batches that `fit` begins, and ends it at one of them."""

    def __init__(self, bad, dies_at):
        super().__init__()
        self.bad = bad
        self.dies_at = dies_at
        self.updates = 0
        self.skipped = 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch + 1

    def on_train_batch_begin(self, batch, logs=None):
        if self.updates == self.dies_at:
            raise KeyError
        self.updates += 1
        self.skipped += batch in self.bad


def build():
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@quick_if(lambda seed: seed < 3)
@pytest.mark.parametrize("seed", SEEDS)
def test_programs_that_fit_skip_stop_die_and_resume_get_their_own_tally(seed, tmp_path):
    random = np.random.RandomState(seed)
    mode = "stop" if seed % 3 == 2 else "skip"
    safesummary.install(bad_update=mode)
    logs = tmp_path / "logs"
    model = build()
    updates = 0
    skipped = 0
    epoch = 0
    had_trouble = False
    for _ in range(4):
        how = random.choice(["go on", "recompile", "resume", "rerun"]) if epoch else "rerun"
        if how == "recompile":
            model.compile("adam", "mse")
        elif how != "go on":  # as another process would
            safesummary.reset()
            weights = model.get_weights()
            model = build()
            if how == "resume":
                model.set_weights(weights)
            else:
                updates = 0
                skipped = 0
                epoch = 0
        bad = [random.randint(BATCHES)] if random.rand() < 0.5 else []
        fate = "finishes" if mode == "stop" else random.choice(["finishes", "fails", "is killed"])
        tally = Tally(bad, None if fate == "finishes" else random.randint(1, 2 * BATCHES))
        is_stopped = fit(model, logs, epoch, tally, is_killed=fate == "is killed")
        run = only(logs)
        had_trouble |= tally.skipped > 0
        assert is_stopped == (mode == "stop" and bool(bad))
        if mode == "skip":
            updates += tally.updates
            skipped += tally.skipped
            assert (run.skipped_updates, run.updates) == (skipped, updates)
        last = epoch + (tally.updates - 1) // BATCHES + 1
        words = {"fails": "ended by KeyError", "is killed": "killed or still running"}
        unfinished = None if fate == "finishes" else f"{words[fate]} in epoch {last} of {epoch + 2}"
        assert run.unfinished == unfinished
        assert first_line(logs).startswith(f"Run train: unfinished: {unfinished}") == bool(
            unfinished
        )
        verdict = "abandoned" if had_trouble else "clean"
        if (
            is_stopped
            or (skipped and updates == skipped)
            or (skipped and tally.updates == tally.skipped)
        ):
            verdict = "flagged"
        elif skipped:
            verdict = "unfinished" if unfinished else "survived"
        assert run.verdict == verdict, str(safesummary.report(logs))
        assert (run.finding or "").count("already bad") <= 1
        epoch = tally.epoch


def fit(model, logs, epoch, tally, is_killed):
    """Gives whether it was stopped."""
    x = table(4 * BATCHES)
    x[[4 * batch for batch in tally.bad]] = NAN
    board = keras.callbacks.TensorBoard(str(logs), write_graph=False)

    def keep_what_a_kill_leaves(*_, **__):
        if is_killed and tally.updates == tally.dies_at:
            board._train_writer.flush()
            shutil.copytree(logs, f"{logs} then")

    callbacks = [
        board,
        keras.callbacks.LambdaCallback(on_batch_begin=keep_what_a_kill_leaves),
        tally,
    ]
    try:
        with contextlib.suppress(KeyError):
            model.fit(x, x[:, :1], 4, epoch + 2, 0, callbacks, shuffle=False, initial_epoch=epoch)
    except safesummary.Diverged:
        return True
    if tally.dies_at is not None:
        board.on_train_end()
    if is_killed:
        shutil.rmtree(logs)
        os.rename(f"{logs} then", logs)
    return False


def test_a_second_fit_tells_its_own_log_of_a_known_cause(tmp_path):
    safesummary.install(bad_update="skip")
    model = build()
    for name in ("first", "second"):
        fit(model, tmp_path / name, 0, Tally([1], None), is_killed=False)
    run = only(tmp_path / "second")
    assert (run.verdict, run.skipped_updates, run.updates) == ("survived", 2, 2 * BATCHES)


@pytest.mark.slow
def test_a_loop_of_ones_own_that_dies_of_an_error_says_so(tmp_path):
    source = """
    import safesummary, tensorflow as tf
    safesummary.install(watch=True)
    writer = tf.summary.create_file_writer("logs")
    tf.keras.optimizers.SGD().apply_gradients([(tf.constant(1.0), tf.Variable(1.0))])
    {}["missing"]
    """
    assert "KeyError" in python(script(tmp_path, source), cwd=tmp_path).stderr
    assert only(tmp_path / "logs").unfinished == "ended by KeyError at update 1"


def test_a_run_without_watch_gains_no_record(log):
    safesummary.install()
    with tf.summary.create_file_writer(log.path).as_default():
        stepper(tf.square)(ONES)
        tf.summary.scalar("loss", NAN, 0)
    assert not log.steps(records.TAG) and log.steps("nonfinite/loss/fraction")


def train(path, step, values, shown=lambda value: value):
    writer = tf.summary.create_file_writer(str(path))
    with writer.as_default():
        for number, value in enumerate(values):
            step(value * ONES)
            tf.summary.scalar("loss", shown(value), number)
    writer.close()


def test_a_nan_in_the_loss_alone_is_no_divergence(tmp_path):
    safesummary.install(watch=True)
    step = stepper(lambda h: h + tf.stop_gradient(tf.sqrt(h)), WRAPS["eager"])
    train(tmp_path, step, [1, 1, -1, -1, -1], lambda value: 1 if value > 0 else NAN)
    run = only(tmp_path)
    assert (run.verdict, run.diverged, run.checkpoint) == ("lasting", False, None)
    assert "loss is not finite from step 2, but the model stayed finite" in first_line(tmp_path)
    assert run.advice.startswith("The model has not diverged.")


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_blow_up_is_flagged_unless_the_weights_come_back(comes_back, tmp_path):
    safesummary.install(watch=True)
    step = stepper(tf.tanh, WRAPS["eager"])

    def grow(x):
        step.weight.assign(x[0])
        step(ONES)

    train(tmp_path, grow, [1] * 6 + [1e21] * 6 + [1] * comes_back)
    run = only(tmp_path)
    assert (run.verdict, run.ending) == (("clean", None) if comes_back else ("flagged", "blown up"))
    assert "with 1 warning" in first_line(tmp_path) and run.warnings[0].startswith("training has")
    assert [each.kind for each in safesummary.status().warnings] == ["blow-up"]


def test_a_new_optimizer_does_not_make_a_blown_up_model_clean(tmp_path):
    safesummary.install(watch=True)
    model = build()
    x = table(64)
    for epoch, optimizer in enumerate([keras.optimizers.SGD(2.0), "adam"]):
        model.compile(optimizer, "mse")
        board = keras.callbacks.TensorBoard(str(tmp_path), write_graph=False)
        model.fit(x, x[:, :1], 4, epoch + 1, 0, [board], shuffle=False, initial_epoch=epoch)
        assert only(tmp_path).ending == "blown up"


def test_a_sweep_has_a_line_for_each_trial_with_its_last_loss(tmp_path):
    for trial, (loss, validation) in enumerate([(0.25, 1), (NAN, NAN), (0.5, NAN), (2, None)]):
        for phase, value in (("train", loss), ("validation", validation)):
            if value is not None:
                train(tmp_path / f"t{trial}" / phase, lambda _: None, [1, value, value, value])
    found = safesummary.report(tmp_path)
    assert len(found.runs) == 7 and str(found).splitlines()[:5] == [
        "4 trials: 2 diverged, 2 clean",
        "  t1             diverged: not finite from step 1 to the end",
        "  t2  loss 0.5   validation: diverged: not finite from step 1 to the end",
        "  t0  loss 0.25  finite up to step 3",
        "  t3  loss 2     finite up to step 3",
    ]


def test_the_table_and_the_first_chart_show_the_onset(log):
    with safesummary.create_file_writer(log.path).as_default():
        for step, bad in ((0, 0), (10, 0), (20, 1), (30, 4), (40, 4)):
            safesummary.histogram("dense/kernel", [NAN] * bad + [1] * (4 - bad), step)
    assert "step 20  dense/kernel  NaN   25%" in str(safesummary.report(log.path))
    assert log["!nonfinite/first: dense/kernel"] == {10: 0, 20: 1}
    assert log["!nonfinite/tags"] == {10: 0, 20: 1, 30: 1, 40: 1}


def test_without_a_hook_that_it_needs_skip_says_so_and_claims_nothing(said, monkeypatch, tmp_path):
    routes = [
        route._replace(attribute="moved") if route.attribute == "check_func_mutation" else route
        for route in watch_routes.ROUTES
    ]
    monkeypatch.setattr(watch_routes, "ROUTES", routes)
    safesummary.install(bad_update="skip")
    assert "skip cannot undo what a traced step writes besides its update: cannot" in said()[0]
    train(tmp_path, stepper(tf.square), [1, NAN, 1], lambda _: 1)
    (finding,) = safesummary.status().findings
    assert finding.outcome == "partly undone" and "training goes on" not in finding.text
    assert (only(tmp_path).verdict, only(tmp_path).ending) == ("flagged", "spoiled")

"""What `report` makes of logs of each shape. The events are built by hand, to set their times."""

import itertools
import json
import os
import time

import pytest
import tensorflow as tf
from support import INF, NAN, v1

from safesummary import _cli, _report
from safesummary._report import report

START = time.time() - 100
_serial = itertools.count()


def event(step, at=None, **values):
    """`at` is in seconds, by default a tenth of the step. A list is a histogram's edges."""
    summary = v1.Summary()
    for tag, x in values.items():
        if isinstance(x, list):
            summary.value.add(tag=tag, histo=v1.HistogramProto(min=x[0], max=x[1], num=2))
        elif isinstance(x, str):
            summary.value.add(tag=tag, tensor=v1.make_tensor_proto(x))
        else:
            summary.value.add(tag=tag, simple_value=x)
    return v1.Event(wall_time=START + (step / 10 if at is None else at), step=step, summary=summary)


def masked(step, at=None, tag="loss"):
    return event(step, at, **{f"nonfinite/{tag}/fraction": 1, f"nonfinite/{tag}/nan": 1})


def losses(steps, bad_from=INF, delay=0):
    return [event(s, s / 10 + delay, loss=NAN if s >= bad_from else 1) for s in steps]


def write(directory, events, name=None):
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"events.out.tfevents.{next(_serial) if name is None else name}"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for each in events:
            writer.write(each if isinstance(each, bytes) else each.SerializeToString())
    os.utime(path, (START + 100, START + 100))  # or a slow test run makes it look like a copy
    return path


def only(directory, events=None):
    if events:
        write(directory, events)
    (run,) = report(directory).runs
    return run


def exit_code(path, *flags):
    return _cli.main(["report", str(path), *flags])


def test_it_leads_with_the_first_bad_record_and_what_was_still_finite(tmp_path):
    blocks = [f"block{i}" for i in range(40)]
    steps = (
        event(s, **{tag: [0, NAN if (s, i) >= (2, 7) else 1] for i, tag in enumerate(blocks)})
        for s in range(6)
    )
    run = only(tmp_path, steps)
    assert run.first_tags == blocks[7:] and run.onset.finite_tags == blocks[:7]
    assert "First logged: block7, after the finite block6; 32 more" in str(report(tmp_path))


def test_the_updates_that_watch_counts_are_not_the_programs_steps(tmp_path):
    norms = (
        event(s + 1, s / 10, **{"watch/gradient_norm": NAN if s >= 3 else 1}) for s in range(7)
    )
    run = only(tmp_path, [each for pair in zip(losses(range(7), 3), norms) for each in pair])
    assert (run.onset.tag, run.onset.finite_tags, run.onset.follows) == ("loss", [], None)


def test_a_finite_loss_with_bad_gradients_is_the_backward_pass(tmp_path):
    steps = (event(s, loss=NAN if s > 5 else 1, grads=[0, NAN if s > 4 else 1]) for s in range(9))
    run = only(tmp_path, steps)
    assert run.diverged and "backward pass" in run.advice and "learning rate" in run.advice


def test_an_undefined_metric_is_no_divergence(tmp_path):
    run = only(tmp_path, (event(s, loss=1, kernel=[0, 1], f1=NAN) for s in range(5)))
    assert (run.verdict, run.diverged, run.tags[0].isolated) == ("lasting", False, True)
    assert "the loss is finite, but not f1" in str(report(tmp_path)) and exit_code(tmp_path) == 1


def test_an_undefined_metric_does_not_bury_a_later_divergence(tmp_path):
    run = only(tmp_path, (event(s, f1=NAN, loss=NAN if s > 19 else 1) for s in range(30)))
    assert (run.onset_step, run.first_tags, run.diverged) == (0, ["f1"], True)
    assert (run.onset.tag, run.onset.step, run.onset.last_clean_step) == ("loss", 20, 19)


@pytest.mark.parametrize("resumed_at", [201, 301])
@pytest.mark.parametrize("one_file", [False, True])
def test_dying_at_one_step_again_and_again_is_a_crash_loop(resumed_at, one_file, tmp_path):
    start = v1.Event(session_log=v1.SessionLog(status=v1.SessionLog.START))
    attempts = [losses([1, 101, 201, 301], 301)]
    attempts += [[start, *losses(range(resumed_at, 302, 100), 301, 40 * n)] for n in range(1, 5)]
    for events in [itertools.chain(*attempts)] if one_file else attempts:
        write(tmp_path, events)
    run = only(tmp_path)
    assert (run.verdict, run.restarted, run.tags[0].nonfinite_records) == ("lasting", True, 5)
    assert "crash loop: not finite at step 301 in each of 5 attempts" in str(report(tmp_path))


def test_files_are_read_in_the_order_of_time_and_not_of_name(tmp_path):
    for step in range(12):
        write(tmp_path, losses([step], 8), name=99 - step)
    run = only(tmp_path)
    assert (run.verdict, run.onset_step, run.restarted) == ("lasting", 8, False)


@pytest.mark.parametrize("delay", [-0.05, 0.05])
def test_a_healthy_writer_in_the_same_directory_is_no_restart(delay, tmp_path):
    write(tmp_path, losses(range(20), 10))
    write(tmp_path, losses(range(20), delay=delay))
    run = only(tmp_path)
    assert (run.verdict, run.onset_step, run.restarted) == ("lasting", 10, False)


@pytest.mark.parametrize(
    "later, verdict",
    [
        ([event(5, 3.1, loss=1)], "lasting"),  # fills a gap at once
        ([event(5, 60, loss=1)], "abandoned"),
        ([event(6, 3.1, loss=1)], "abandoned"),  # repeats a step
    ],
)
def test_a_step_that_goes_back_is_a_restart_unless_it_is_only_late(later, verdict, tmp_path):
    assert only(tmp_path, losses(range(0, 30, 2), 20) + later).verdict == verdict


def test_an_onset_long_before_the_end_keeps_its_lead_up(tmp_path):
    steps = (event(s, s, w=[0, NAN if s >= 20 else 3.0**s], lr=1) for s in range(2000))
    run = only(tmp_path, steps)
    assert (run.last_clean_step, run.onset.finite_tags) == (19, ["lr"])
    assert run.growth[0].steps == list(range(8, 20)) and run.tags[0].nonfinite_records == 1980


@pytest.mark.parametrize("new_file", [False, True])
def test_the_one_nan_point_of_a_masked_scalar_is_no_further_record(new_file, tmp_path):
    events = [*losses(range(3)), masked(3), masked(4), event(9, other=1)]
    point = [event(4, 50, loss=NAN)]
    for part in [events, point] if new_file else [events + point]:
        write(tmp_path, part)
    run = only(tmp_path)
    assert (run.verdict, run.restarted, run.onset.attempts) == ("undecided", False, 1)
    assert (run.tags[0].nonfinite_records, run.tags[0].records) == (2, 5)


def test_a_writer_that_closes_after_a_restart_does_not_undo_it(tmp_path):
    write(tmp_path, [*losses(range(3)), masked(3), masked(4), event(4, 50, loss=NAN)])
    assert only(tmp_path, losses(range(9), delay=10)).verdict == "abandoned"


def test_our_roll_up_is_not_a_tag(tmp_path):
    roll_up = event(7, **{"!nonfinite/tags": NAN, "!nonfinite/onset": "text"})
    run = only(tmp_path, [*losses(range(3)), roll_up])
    assert (run.verdict, run.last_step) == ("clean", 2)


@pytest.mark.parametrize("others, verdict", [([], "flagged"), (losses(range(9), 4), "lasting")])
def test_a_finding_of_watch_leads_its_run(others, verdict, tmp_path):
    run = only(tmp_path, [*others, event(4, **{"watch/finding": "    Sqrt\x1b\n      at a.py:3"})])
    assert (run.verdict, run.finding) == (verdict, "Sqrt\x1b\n  at a.py:3")
    assert str(report(tmp_path)).splitlines()[1:3] == [r"  Sqrt\x1b", "    at a.py:3"]
    assert exit_code(tmp_path) == 1


@pytest.mark.parametrize("steps", [range(0, 600, 100), range(300, 600, 100)])
def test_a_sparse_log_does_not_rule_out_the_learning_rate(steps, tmp_path):
    advice = only(tmp_path, losses(steps, 300)).advice
    assert "in order: too high a learning rate" in advice and "--watch" in advice


def test_growth_from_near_zero_is_no_finding(tmp_path):
    steps = (event(s, b=[0, 1e-6 * 4**s], loss=NAN if s > 9 else 1) for s in range(11))
    run = only(tmp_path, steps)
    assert not run.growth and "blew up" not in run.advice


def test_a_stock_log_that_just_ends_proves_nothing(tmp_path):
    run = only(tmp_path, (event(s, loss=10.0**s) for s in range(20)))
    assert (run.verdict, run.guarded, run.final_growth[0].tag) == ("clean", False, "loss")
    text = " ".join(str(report(tmp_path)).split())
    assert "Steep growth at the end" in text and "a log that just ends proves nothing" in text


def test_a_sweep_fits_a_screen(tmp_path, capsys):
    write(tmp_path, [event(0, **{"_hparams_/experiment": 0})])
    for trial in range(30):
        write(tmp_path / f"trial{trial}", losses(range(9), 4 if trial % 4 == 2 else INF))
    lines = str(report(tmp_path)).splitlines()
    assert lines[0] == "30 runs: 7 diverged, 23 clean" and len(lines) < 66
    assert [line.split()[0] for line in lines[1:10]] == [
        f"trial{n}" for n in (2, 6, 10, 14, 18, 22, 26, 0, 1)
    ]
    assert exit_code(tmp_path, "--all") == 1 and capsys.readouterr().out.count("\nRun ") == 7


def test_odd_names_and_link_loops_are_walked(tmp_path, capsys):
    path = write(tmp_path / "a", losses(range(9), 4))
    os.rename(path, os.fsencode(path) + b"\xff")
    os.rename(path.parent, os.fsencode(path.parent) + b"\xfe")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "up").symlink_to(tmp_path.parent)
    (tmp_path / "self").symlink_to("self")
    assert exit_code(tmp_path) == 1 and r"Run a\udcfe: diverged" in capsys.readouterr().out


def test_corruption_is_not_clean_but_a_torn_end_is(tmp_path):
    path = write(tmp_path, losses(range(20), 15))
    data = path.read_bytes()
    middle = len(data) // 2 + 1
    path.write_bytes(data[:middle])
    assert (only(tmp_path).verdict, exit_code(tmp_path)) == ("clean", 0)
    path.write_bytes(data[:middle] + b"rot" + data[middle + 3 :])
    assert (only(tmp_path).verdict, exit_code(tmp_path)) == ("incomplete", 2)


def test_a_record_that_is_no_event_hides_only_itself(tmp_path):
    run = only(tmp_path, [*losses(range(3)), b"\xff\xff", *losses(range(3, 9), 4)])
    assert run.verdict == "lasting" and "1 records that are not valid" in run.problems[0].problem


def test_the_result_prints_as_the_command_does_and_escapes_its_html(tmp_path, capsys):
    write(tmp_path / "<b>", [event(0, **{"<script>": NAN, "watch/finding": "    <i>"})])
    found = report(tmp_path)
    exit_code(tmp_path)
    assert capsys.readouterr().out == f"{found}\n" == f"{found!r}\n"
    assert isinstance(found.runs[0], _report.RunReport) and not found.clean
    assert json.loads(found.to_json())["runs"][0]["first_tags"] == ["<script>"]
    page = found._repr_html_()
    assert "<table>" in page and "&lt;script&gt;" in page
    assert not any(markup in page for markup in ("<script>", "<b>", "<i>"))


def save(path, at):
    """Stands in for a checkpoint, of which the report reads only the names and times."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for suffix in [""] if path.suffix == ".keras" else [".index", ".data-00000-of-00001"]:
        file = path.with_name(path.name + suffix)
        file.touch()
        os.utime(file, (START + at, START + at))
    return str(path)


@pytest.mark.parametrize(
    "where", ["logs/train", "logs/train/last_finite", "logs", "logs/ckpt", ".", "ckpt/last_finite"]
)
def test_it_advises_the_newest_checkpoint_from_before_the_onset(where, tmp_path):
    write(tmp_path / "logs" / "train", losses(range(0, 100, 10), 50))
    saved = [save(tmp_path / where / f"ckpt-{n}", 2 * n + 0.1) for n in range(1, 5)]
    run = only(tmp_path / "logs")
    assert run.checkpoint == saved[1] and f"Resume from {saved[1]}." in run.advice


@pytest.mark.parametrize(
    "name, at",
    [
        ("logs/ckpt-1", 7),  # after the onset
        ("logs/last_finite/ckpt-1", 7),
        ("logs/ckpt-1", -60),  # before the run
        ("logs/ckpt-50", 4.1),  # named for the bad step
        ("logs/model.keras", 4.99),  # saved just before the bad step was logged
        ("other/ckpt-1", 2),  # another run's
    ],
)
def test_it_says_so_when_no_checkpoint_will_do(name, at, tmp_path):
    for run in ("logs", "other"):
        write(tmp_path / run, losses(range(0, 100, 10), 50))
    save(tmp_path / name, at)
    run = only(tmp_path / "logs")
    assert run.checkpoint is None and "Found no checkpoint near the logs" in run.advice


def test_a_leap_of_the_learning_rate_just_before_the_onset_is_said(tmp_path):
    rates = [0.001] * 17 + [0.5] * 13
    steps = [event(s, loss=NAN if s >= 20 else 1, lr=rates[s]) for s in range(30)]
    advice = only(tmp_path, steps).advice
    assert advice.startswith("The learning rate leapt from 0.001 to 0.5 at step 17, just before")


@pytest.mark.parametrize("earlier, is_shown", [(1e6, False), (1, True)])
def test_growth_is_not_reported_in_a_tag_that_had_been_far_larger(earlier, is_shown, tmp_path):
    values = [earlier, 3, *[1, 4] * 8, 900]
    run = only(tmp_path, [event(step, noisy=value) for step, value in enumerate(values)])
    assert bool(run.final_growth) == is_shown


def test_a_restart_keeps_the_values_that_passed_before_its_first_step(tmp_path):
    def attempt(steps, delay):
        return [event(s, s / 10 + delay, loss=NAN if s in (4, 33) else 1) for s in steps]

    write(tmp_path, attempt(range(36), 0))
    (tag,) = only(tmp_path, attempt(range(30, 60), 10)).tags
    assert (tag.course, tag.first_step, tag.nonfinite_records) == ("passing", 4, 3)

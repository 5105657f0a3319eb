"""What the monitor decides about a series of readings."""

import numpy as np
import pytest
from readings import NAN, description, reading

from safesummary._watch.decide.monitor import LONG_ROW, MOST_SKIPS, Decision, Monitor
from safesummary._watch.decide.skips import FREE_SECONDS, Causes

APPLY = description()
SKIP = description("skip")


@pytest.fixture
def monitor():
    fresh = Monitor()
    fresh.begin(APPLY, np.array([1.0]))
    return fresh


def skip(monitor, number, alarm=False):
    return monitor.observe(SKIP, reading(number, NAN, alarm=alarm, skipped=True))


def test_a_healthy_update_is_only_logged(monitor):
    decision = monitor.observe(APPLY, reading(1, gradient=3, weight=4))
    assert decision == Decision({"gradient_norm": 3, "weight_norm": 4})


def test_only_the_update_with_the_alarm_gets_a_finding(monitor):
    monitor.observe(APPLY, reading(1))
    first = monitor.observe(APPLY, reading(2, NAN, NAN, alarm=True))
    assert first.needs_replay and (first.case.reading.number, first.case.previous.number) == (2, 1)
    assert monitor.observe(APPLY, reading(3, NAN, NAN)).case is None
    assert monitor.spoiled == {7: 2} and not monitor.wants_rearming()


def test_a_bad_reading_whose_alarm_was_lost_asks_for_evidence_again(monitor):
    assert monitor.observe(APPLY, reading(2, NAN)).case is None and monitor.wants_rearming()
    assert monitor.rearm() == "" and not monitor.wants_rearming()
    assert monitor.observe(APPLY, reading(3, NAN, alarm=True)).needs_replay


def test_weights_that_a_finite_update_spoils_get_a_finding_with_no_replay(monitor):
    decision = monitor.observe(APPLY, reading(1, weight=NAN))
    assert decision.case.reading.number == 1 and not decision.needs_replay


@pytest.mark.parametrize("is_explained", [True, False])
def test_with_replicas_that_finding_waits_for_the_others(monitor, is_explained):
    first = description(replicas=2, local_replicas=2)
    assert monitor.observe(first, reading(1, weight=NAN)).case is None
    other = reading(1, NAN, NAN, alarm=True) if is_explained else reading(1, weight=NAN)
    decision = monitor.observe(first._replace(replica=1), other)
    assert decision.scalars == {} and decision.needs_replay == is_explained
    later = monitor.observe(first, reading(2, NAN, NAN, alarm=True))
    assert (decision.case or later.case).reading.number == 1 and not later.needs_replay


def test_a_skipped_update_is_counted_and_its_gradients_are_not_logged(monitor):
    assert skip(monitor, 1, alarm=True).scalars == {"weight_norm": 1, "skipped_updates": 1}
    assert monitor.wants_rearming() and monitor.rearm() == ""


def test_stop_hands_over_its_reason_once(monitor):
    monitor.observe(description("stop"), reading(4, NAN, alarm=True, skipped=True))
    assert monitor.rearm() == "update 4 was not finite, and was not applied."
    assert not monitor.wants_rearming()


@pytest.mark.parametrize(
    "weights, limit", [([], LONG_ROW), ([1, 1, 1e6], LONG_ROW), ([1, 1, 1], MOST_SKIPS)]
)
def test_a_row_of_skips_stops_the_run_when_waiting_cannot_help(monitor, weights, limit):
    for number, weight in enumerate(weights, 1):
        monitor.observe(SKIP, reading(number, weight=weight))
    warnings = []
    for number in range(4, 4 + limit):
        assert monitor.rearm() == ""
        warnings.append(skip(monitor, number, alarm=True).warning)
    assert monitor.rearm().startswith(f"the last {limit} updates were all skipped.")
    foretold = "the last 20 updates were all skipped. The run stops if that reaches 1,000."
    assert warnings.count(foretold) == (limit == MOST_SKIPS)


def test_a_row_of_skips_stops_the_run_only_once_it_has_evidence_of_its_own(monitor):
    for number in range(1, 1 + LONG_ROW):
        skip(monitor, number)
    assert monitor.wants_rearming() and monitor.rearm() == ""
    assert skip(monitor, 1 + LONG_ROW, alarm=True).needs_replay
    assert monitor.rearm().startswith(f"the last {LONG_ROW + 1} updates were all skipped.")


def test_a_sustained_blow_up_gives_one_warning(monitor):
    sizes = [1.0] * 6 + [1e6] * 9
    decisions = [monitor.observe(APPLY, reading(n, weight=x)) for n, x in enumerate(sizes, 1)]
    (warning,) = filter(None, (decision.blow_up for decision in decisions))
    assert warning.text.startswith(
        "training has been blowing up for 5 updates, though update 11 is"
    )


def test_skips_are_counted_aloud_each_time_that_they_have_doubled(monitor):
    warnings = [skip(monitor, 2 * number).warning for number in range(1, 97)]
    counts = [int(warning.split()[0]) for warning in warnings if warning]
    assert counts == [2, 4, 8, 16, 32, 64]


def test_the_updates_of_one_step_count_as_one_in_a_row(monitor):
    skip(monitor, 1, alarm=True)
    for number in range(2, 2 * LONG_ROW):
        monitor.observe(SKIP._replace(repeats=True), reading(number, NAN, skipped=True))
    assert monitor.rearm() == ""


def test_a_weight_that_was_infinite_from_the_start_is_meant():
    monitor = Monitor()
    monitor.begin(SKIP, np.array([np.inf]))
    assert monitor.observe(SKIP, reading(1, weight=np.inf)).case is None
    assert not monitor.stop_reason
    assert monitor.observe(SKIP, reading(2, weight=NAN)).case and monitor.stop_reason


@pytest.mark.parametrize("mode", [APPLY, SKIP])
def test_a_nan_that_was_there_from_the_start_counts_only_once_it_may_be_in_use(mode):
    monitor = Monitor()
    monitor.begin(mode, np.array([NAN]))
    first, second = (monitor.observe(mode, reading(number, weight=NAN)) for number in (1, 2))
    assert first.warning.startswith("NaN was in 'w' before") and not (first.case or second.warning)
    monitor.observe(mode, reading(3, NAN, NAN, alarm=True, skipped=mode is SKIP))
    assert not monitor.stop_reason and bool(monitor.spoiled) == (mode is APPLY)


def test_replays_of_a_known_cause_stop_when_they_have_used_their_time():
    causes = Causes()
    alike = reading(1, NAN)
    replays = 0
    while causes.is_worth_a_replay(SKIP, alike, now=0.0):
        causes.is_new("x", seconds=FREE_SECONDS / 4)
        replays += 1
    assert replays == 5
    assert causes.is_worth_a_replay(SKIP, reading(2, np.inf), now=0.0)
    assert causes.is_worth_a_replay(SKIP, alike, now=1000.0)


def test_gradients_whose_evidence_was_not_kept_are_news_only_at_first():
    assert Causes().is_new(None, seconds=0)
    causes = Causes()
    assert causes.is_new("x", seconds=0) and not causes.is_new(None, seconds=0)

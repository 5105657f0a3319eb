"""What the ledger keeps."""

import numpy as np
import pytest

import safesummary
from safesummary._core import findings, ledger


def test_only_the_first_finding_and_the_latest_few_keep_their_batch(monkeypatch):
    monkeypatch.setattr(findings, "KEPT_BYTES", 250)
    batch = {"x": np.zeros(100, np.uint8)}, None
    added = [safesummary.Finding(number, inputs=batch) for number in range(9)]
    for finding in added:
        ledger.add_finding(finding)
    kept = safesummary.status().findings
    assert list(kept) == added
    assert [finding.update for finding in kept if finding.inputs] == [0, 6, 7, 8]
    assert all(finding.inputs for finding in added)  # the program may be holding one of these


def test_a_verdict_on_an_unlogged_value_is_returned_and_waits_on_no_run():
    safesummary.configure(stop_after=2)
    bad = ledger.Tally(1, nan=1)
    verdicts = [ledger.observe_unlogged("loss", step, bad) for step in (5, 6, 7)]
    assert [verdict and verdict.step for verdict in verdicts] == [None, 5, None]
    assert not ledger.must_stop("")


def test_a_verdict_on_a_logged_one_waits_for_its_run():
    safesummary.configure(stop_after=1)
    ledger.observe("dead", "loss", 3, ledger.Tally(1, nan=1))
    ledger.stop("healthy")
    with pytest.raises(safesummary.Diverged, match="It began with 'loss' at step 3 in dead"):
        ledger.stop("dead")


def test_the_status_prints_all_that_it_holds_but_a_batch():
    ledger.add_finding(safesummary.Finding(7, where="predict", inputs=np.array([b"personal"])))
    ledger.add_finding(safesummary.Finding(9, kind="spike"))
    ledger.count_skipped_update()
    shown = repr(safesummary.status())
    assert "findings=(Finding(update=7" in shown and "where='predict'" in shown
    assert "warnings=(Finding(update=9" in shown and "skipped_updates=1" in shown
    assert "personal" not in shown

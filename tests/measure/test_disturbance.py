"""Choices between plans on a simulated device, under made-up and recorded noise."""

from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from farm.measure import comparison
from tests.support.noise import NoisyDevice

RECORDINGS = sorted((Path(__file__).parents[1] / "nightly" / "noise").iterdir())
PLANS = {"old": 0.01, "new": 0.009}


def seconds_when_quiet(monkeypatch):
    device = NoisyDevice(monkeypatch)
    device.compare(PLANS)
    return device.now


def test_a_quiet_device_is_timed_only_as_planned(monkeypatch):
    device = NoisyDevice(monkeypatch, np.random.default_rng(0).uniform(1, 1.02, 99))
    results, disturbed = device.compare(PLANS)
    assert (comparison.choose_winner(results), disturbed) == ("new", False)
    assert len(results["new"].samples_ms) == comparison.ROUNDS[1]


@pytest.mark.parametrize("is_stock", [False, True], ids=["by waiting", "by the peak kernel"])
def test_a_busy_spell_is_waited_out(monkeypatch, is_stock):
    device = NoisyDevice(monkeypatch, is_busy=lambda now: now < 4, is_stock=is_stock)
    results, disturbed = device.compare(PLANS)
    assert (results["old"].latency_ms, disturbed) == (pytest.approx(10), False)


def test_a_slow_spell_that_only_the_spread_shows_is_waited_out_or_marked(monkeypatch):
    slowdowns = [1.0] * 8 + [1.5] * 60 + [1.0] * 999
    results, disturbed = NoisyDevice(monkeypatch, slowdowns).compare(PLANS)
    assert (results["old"].latency_ms, disturbed) == (pytest.approx(10), False)
    assert NoisyDevice(monkeypatch, slowdowns).compare(PLANS, deadline=0.1)[1]


@pytest.mark.parametrize(
    ("run_seconds", "deadline", "most_extra"),
    [(0, None, 1.3), (60, None, 7.3), (1e6, None, 25), (600, 5.0, 3), (600, 0.1, 0)],
)
def test_what_stays_disturbed_is_marked_and_the_wait_is_bounded(
    monkeypatch, run_seconds, deadline, most_extra
):
    planned = 2.7 * seconds_when_quiet(monkeypatch)
    device = NoisyDevice(monkeypatch, is_busy=lambda now: True)
    results, disturbed = device.compare(PLANS, run_seconds, deadline)
    assert disturbed and comparison.choose_winner(results) == "new"
    assert device.now <= planned + most_extra


def test_noise_alone_seldom_passes_for_a_gain(monkeypatch):
    slowdowns = 1 + np.random.default_rng(0).exponential(0.1, 20_000)
    device, same = NoisyDevice(monkeypatch, slowdowns), {"old": 0.01, "new": 0.01}
    assert sum(comparison.choose_winner(device.compare(same)[0]) == "new" for _ in range(50)) <= 5


def test_a_lucky_sample_makes_no_speedup():
    old, new = (comparison.LibraryResult(0, s) for s in [(15, 15, 15, 15), (10, 15, 15, 15)])
    assert old.latency_beside(new) == new.latency_ms and new.over(old).is_tie


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.stem)
@pytest.mark.parametrize(("pass_seconds", "run_seconds"), [(0.002, 60), (0.1, 300)])
def test_on_recorded_noise_under_one_choice_in_fifty_is_over_5_percent_slower(
    monkeypatch, recording, pass_seconds, run_seconds
):
    latencies = np.loadtxt(recording)[:, 0]
    mistakes = []
    for start in range(0, len(latencies), len(latencies) // 25):
        for factor in (0.8, 0.9, 0.945, 1.055, 1.1):
            device = NoisyDevice(monkeypatch, np.roll(latencies / latencies.min(), -start).tolist())
            plans = {"old": pass_seconds, "new": factor * pass_seconds}
            winner = comparison.choose_winner(device.compare(plans, run_seconds)[0])
            mistakes.append(plans[winner] > 1.05 * min(plans.values()))
    assert fmean(mistakes) < 1 / 50


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.stem)
def test_on_recorded_noise_under_one_final_in_fifty_picks_a_config_over_5_percent_slower(
    monkeypatch, recording
):
    latencies = np.loadtxt(recording)[:, 0]
    mistakes = []
    for start in range(0, len(latencies), len(latencies) // 40):
        for factors in ([1, 1.055], [1.055, 1], [1.1, 1], [1.02, 1, 1.04, 1.06, 1.15]):
            device = NoisyDevice(monkeypatch, np.roll(latencies / latencies.min(), -start).tolist())
            seconds = device.hold_final([0.002 * factor for factor in factors])
            mistakes.append(factors[np.argmin(seconds)] > 1.05)
    assert fmean(mistakes) < 1 / 50

import numpy as np
import pytest

from farm.measure import timing
from farm.measure.disturbance import Patience
from tests.support.noise import NoisyDevice


def test_the_statistics():
    latency = timing.summarise([0.001] * 9 + [0.011, 0.002])
    assert (latency.mean_ms, latency.median_ms, latency.p90_ms) == pytest.approx((2, 1, 2))
    assert (latency.std_ms, latency.runs) == (pytest.approx(3), 11)


@pytest.mark.parametrize(("seconds", "runs"), [(1e-6, 200), (0.25, 20), (60, 5)])
def test_contenders_take_turns_for_about_ten_seconds(seconds, runs):
    turns = []

    def timer(name):
        return lambda passes: turns.append(name) or [seconds] * passes

    latencies = timing.time_in_turn({"a": timer("a"), "b": timer("b")}, None, None, None).latencies
    assert [latency.runs for latency in latencies.values()] == [runs, runs]
    assert turns == ["a", "b"] * (1 + {200: 10, 20: 4, 5: 5}[runs])


def test_a_bench_repeats_disturbed_turns_and_gives_no_ratio_for_a_tie(monkeypatch):
    slowdowns = np.random.default_rng(0).uniform(1, 1.05, 999)
    device = NoisyDevice(monkeypatch, slowdowns, lambda now: 1 < now < 2)

    def timer(seconds):
        return lambda passes: [device.sample(seconds) for _ in range(passes)]

    timers = {"float32": timer(0.01), "float16": timer(0.01), "int8": timer(0.005)}
    timed = timing.time_in_turn(timers, 50, device, Patience(-60))
    assert not timed.disturbed
    assert all(each.runs == 50 and each.p90_ms < 10.6 for each in timed.latencies.values())
    assert timed.speedup("float16", "float32") is None
    assert timed.speedup("int8", "float32") == pytest.approx(2, rel=0.03)

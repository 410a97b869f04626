import pytest

from farm.shipping import timing


def test_the_statistics():
    latency = timing.summarise([0.001] * 9 + [0.011, 0.002])
    assert (latency.mean_ms, latency.median_ms, latency.p90_ms) == pytest.approx((2, 1, 2))
    assert (latency.std_ms, latency.runs) == (pytest.approx(3), 11)


@pytest.mark.parametrize(("seconds", "runs"), [(1e-6, 200), (0.25, 20), (60, 5)])
def test_contenders_take_turns_for_about_ten_seconds(seconds, runs):
    turns = []

    def timer(name):
        return lambda passes: turns.append(name) or [seconds] * passes

    latencies = timing.latencies({"a": timer("a"), "b": timer("b")}, None)
    assert [latency.runs for latency in latencies.values()] == [runs, runs]
    assert turns == ["a", "b"] * (1 + runs // 5)

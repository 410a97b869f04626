import os

import pytest

from farm.models.loading import load_model
from farm.shipping import timing
from tests.support.networks import small_cnn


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
    assert turns == ["a", "b"] * (1 + min(10, runs // 5))


def test_onnx_runtime_waits_until_its_cores_are_free(monkeypatch, tmp_path):
    loads = [[0, 100], [100, 0], [0, 0], [100, 100]]
    monkeypatch.setattr(timing.psutil, "cpu_percent", lambda *_, **__: loads.pop(0) * 256)
    model = load_model(str(small_cnn(tmp_path / "small.onnx")))
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None)
    assert len(timing.onnxruntime_timer(model, 2, (0, 1))(3)) == 3
    assert len(loads) == 1

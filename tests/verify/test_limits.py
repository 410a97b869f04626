"""The rules of `farm check`, and how its verdicts are written."""

import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from farm.errors import InputError
from farm.measure import sustaining
from farm.report import verdicts
from farm.verify import limits
from farm.verify.limits import Figures, Limits, Turns

ROUNDS = 30


def gate(seed, factor, held_to=None):
    """On a device with drift, bursts of other work, and a bias for each library's memory."""
    random, sessions, held_to = np.random.default_rng(seed), [], held_to or Limits()
    while not sessions or limits.needs_another_session(sessions, held_to):
        drift = np.exp(np.cumsum(random.normal(0, 0.01, ROUNDS)))
        bursts = np.where(random.random((2, ROUNDS)) < 0.2, random.uniform(1, 3, (2, ROUNDS)), 1)
        noise = random.lognormal(0, 0.03, (2, ROUNDS)) * random.lognormal(0, 0.02, (2, 1))
        ours, theirs = 10 * drift * bursts * noise
        sessions.append(Turns((factor * ours).tolist(), theirs.tolist()))
    return limits.judge_slowdown(sessions, held_to).status, len(sessions)


def test_an_unchanged_model_passes_and_one_a_fifth_slower_misses_every_time():
    assert [gate(seed, 1.0)[0] for seed in range(50)] == ["passed"] * 50
    slower = [gate(seed, 1.2) for seed in range(50)]
    assert {status for status, _ in slower} == {"missed"}
    assert min(sessions for _, sessions in slower) == 2
    assert gate(0, 1.2, Limits(max_growth=0.5)) == ("passed", 1)


def test_one_slow_session_is_no_miss():
    held_to, sessions = Limits(max_latency_ms=11), [Turns([14.0] * ROUNDS)]
    assert limits.needs_another_session(sessions, held_to)
    sessions.append(Turns([10.0] * ROUNDS))
    assert not limits.needs_another_session(sessions, held_to)
    found = limits.judge(held_to, Figures(1, 1), None, sessions, sustained_ms=12)
    assert [(v.subject, v.status) for v in found] == [
        ("latency", "passed"),
        ("sustained latency", "missed"),
    ]


def missed(held_to, ours, baseline=None):
    return [v.subject for v in limits.judge(held_to, ours, baseline, ()) if v.status == "missed"]


def test_each_figure_is_held_to_its_limit_and_to_the_baseline():
    old = Figures(20_000_000, 30_000_000, 0.04, tolerance=0.05, samples=100, accuracy=0.8)
    exact = Limits(max_size_mb=20, max_memory_mb=30, min_accuracy=0.8)
    assert missed(exact, old, old) == []
    assert missed(Limits(), Figures(22_000_000, 33_000_000, accuracy=0.79), old) == []
    assert missed(Limits(), Figures(900_000, 1), Figures(100_000, 1)) == []
    new = Figures(23_000_000, 34_000_000, 0.058, tolerance=0.05, samples=100, accuracy=0.78)
    assert missed(exact, new, old) == [
        *("size", "memory", "quantisation error", "accuracy"),
        *("size beside baseline", "estimated memory beside baseline", "accuracy beside baseline"),
    ]
    assert missed(Limits(tolerance=0.06), new) == []
    assert missed(Limits(tolerance=1), Figures(1, 1, math.nan)) == ["quantisation error"]


@pytest.mark.parametrize(
    "given", [{"min_accuracy": 75}, {"max_size_mb": -1}, {"max_latency_ms": math.nan}]
)
def test_a_limit_that_could_never_decide_is_refused(given):
    with pytest.raises(InputError, match=next(iter(given)).replace("_", "-")):
        Limits(**given)


def test_names_stay_text_and_a_narrow_miss_shows_its_digits():
    name = "a|b <img> [x](y) `z` &\x00\n# c"
    found = [limits.at_most("size", 25.004, 25, "MB", name), limits.judge_slowdown((), Limits())]
    page = verdicts.markdown(name, found, [name])
    assert "| size | MISSED | 25.004 MB | at most 25 MB | a\\|b \\<img\\> \\[x\\]" in page
    assert len(page.splitlines()) == 8
    Path("junit.xml").write_text(verdicts.junit(name, found, [name]))
    (suite,) = ElementTree.parse("junit.xml").getroot()
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["2", "1", "1"]
    assert suite.find("testcase/failure").get("message").startswith("size is 25.004 MB")


@pytest.mark.parametrize("pass_seconds", [0.01, 100])
def test_a_long_run_shows_a_device_that_throttles(monkeypatch, pass_seconds):
    class Phone:
        now = 0.0

        def monotonic(self):
            return self.now

        def time(self, passes):
            seconds = pass_seconds * (1.5 if self.now > 30 else 1)
            self.now += passes * seconds
            return [seconds] * passes

    monkeypatch.setattr(sustaining, "time", phone := Phone())
    found = sustaining.sustain(phone.time, 60, lambda: 30 + phone.now / 2)
    assert (found.first_ms, found.last_ms) == pytest.approx(
        (1e3 * pass_seconds, 1.5e3 * pass_seconds)
    )
    assert found.seconds >= 60 and found.first_celsius < found.last_celsius
    assert "°C (+50.0%)" in found.describe()

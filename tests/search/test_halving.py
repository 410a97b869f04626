"""Successive halving and the recommendation, on simulated devices whose speeds are known."""

import random
from dataclasses import replace

import pytest

from farm.measure.timing import summarise
from farm.records.ways import FARM, ONNXRUNTIME, Way, WayTiming
from farm.search import halving
from farm.search.halving import Standing
from tests.support.records import way_timing


class SimulatedPhone:
    """A contest in which tuning takes a way from its default speed towards its best.

    Each round of a timing drifts, each pass has noise, and a tenth of them meet other work.
    """

    shortest_tuning = 20.0

    def __init__(self, seed, seconds):
        self.random, self.seconds_left = random.Random(seed), seconds
        self.best_ms, self.gain, self.spent, self.timed = {}, {}, {}, []
        between = self.random.uniform
        serial, int8, ort = between(0.05, 0.6), between(0.35, 1.1), between(0.8, 1.6)
        for threads in halving.thread_counts(4, 8):
            # The last four cores are little ones.
            one = 30 * (serial + (1 - serial) / min(threads, between(3.5, 5))) + 0.2 * threads
            for precision, share in (("float32", 1), ("float16", between(0.5, 1)), ("int8", int8)):
                self.add(Way(FARM, "cpu", precision, threads), one * share, between(1, 1.35))
                if precision != "float16":
                    self.add(Way(ONNXRUNTIME, "cpu", precision, threads), one * share * ort, 1)
        gpu = between(4, 40)
        for precision, share in (("float32", 1), ("float16", between(0.55, 0.9))):
            self.add(Way(FARM, "opencl", precision, 1), gpu * share, between(1.1, 2.5))
        if self.random.random() < 0.3:
            self.add(Way(ONNXRUNTIME, "qnn", "int8", 1), between(2, 20), 1)

    def add(self, way, best_ms, gain):
        self.best_ms[way], self.gain[way], self.spent[way] = best_ms, gain, []

    def true_ms(self, way):
        """Ten seconds of each tuning are overhead, and each 20 s after that find half the rest."""
        searched = sum(seconds - 10 for seconds in self.spent[way])
        return self.best_ms[way] * self.gain[way] ** (0.5 ** (searched / 20))

    def tune(self, way, seconds):
        self.spent[way].append(seconds)
        self.seconds_left -= seconds

    def time(self):
        self.seconds_left -= 12
        drifts = [self.random.uniform(1, 1.15) for _ in range(10)]
        self.timed = []
        for way in self.best_ms:
            passes = [self.true_ms(way) * drift * self.noise() for drift in drifts * 5]
            median = summarise([each / 1e3 for each in passes]).median_ms
            self.timed.append(WayTiming(way, way.allowed_precision, median, finalist=True))
        return [Standing(each, len(self.spent[each.way])) for each in self.timed]

    def noise(self):
        return self.random.lognormvariate(0, 0.03) * (1.5 if self.random.random() < 0.1 else 1)

    def loss(self):
        """How much slower the recommended way is, as it would be shipped, than any could be."""
        return self.true_ms(halving.ranked(self.timed)[0].way) / min(self.best_ms.values()) - 1


@pytest.fixture(scope="module")
def phones():
    phones = [SimulatedPhone(seed, halving.USUAL_SECONDS) for seed in range(200)]
    for phone in phones:
        halving.halve(phone)
    return phones


def test_it_picks_within_5_percent_of_the_best_in_19_of_20_runs(phones):
    assert sum(phone.loss() <= 0.05 for phone in phones) >= 0.95 * len(phones)
    assert {halving.ranked(p.timed)[0].way.backend for p in phones} == {"cpu", "opencl", "qnn"}


def test_the_time_is_kept_and_a_hopeless_way_gets_none(phones):
    for phone in phones:
        assert phone.seconds_left >= -1e-6
        least = min(map(phone.true_ms, phone.best_ms))
        hopeless = [way for way in phone.best_ms if phone.true_ms(way) > 8 * least]
        assert not any(phone.spent[way] for way in hopeless)
        assert not any(spent for way, spent in phone.spent.items() if way.runtime != FARM)


def test_each_round_tunes_the_most_promising_ways_that_the_time_allows():
    standings = [Standing(way_timing(ms, threads)) for threads, ms in enumerate((13, 10, 12, 16))]

    def plan(seconds, most=None):
        shares = halving.next_round(standings, most, seconds, timing_seconds=10, shortest=20)
        return {way.threads: share for way, share in shares.items()}

    assert plan(300) == {1: 30, 2: 30, 0: 30}
    assert plan(300, most=2) == {1: 70, 2: 70}
    assert plan(60) == {1: 50}
    assert plan(29) == plan(300, most=0) == {}


def test_a_way_that_could_not_be_built_again_is_tuned_even_after_the_time():
    leader = Standing(way_timing(5, precision="int8"), needs_tuning=True)
    second = Standing(way_timing(6, 2, "int8"), needs_tuning=True)
    npu = Standing(way_timing(1, runtime=ONNXRUNTIME, backend="qnn"))
    assert halving.next_round([npu, second, leader], 0, -5, 10, 20) == {leader.timing.way: 20}
    assert halving.next_round([second, replace(leader, needs_tuning=False)], 0, -5, 10, 20) == {}


def test_of_ways_that_tie_fewer_cores_come_first_and_then_the_smaller_error():
    fastest, frugal = way_timing(10.0, 4), way_timing(10.25, 2)
    lowered, slow = way_timing(10.1, 2, "int8", noise=0.04), way_timing(10.4, 1)
    earlier, crashed = way_timing(9.0, 8, finalist=False), way_timing(None, problem="It crashed.")
    order = [frugal, lowered, fastest, slow, earlier, crashed]
    assert halving.ranked(order[::-1]) == halving.ranked(order) == order


@pytest.mark.parametrize(
    ("usual", "most", "counts"),
    [(1, 1, [1]), (2, 2, [1, 2]), (4, 8, [1, 2, 4, 8]), (6, 8, [1, 2, 4, 6, 8]), (4, 3, [1, 2, 3])],
)
def test_thread_counts(usual, most, counts):
    assert halving.thread_counts(usual, most) == counts

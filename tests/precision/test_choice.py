import itertools
import random

import pytest

from farm.precision import choice
from farm.precision.choice import Link, Times
from farm.precision.recipe import Form

FLOAT, INT8, INT7 = Form.FLOAT32, Form.INT8, Form.INT7


def test_a_form_that_is_slower_is_not_taken():
    times = Times({"a": {FLOAT: 2, INT8: 1}, "b": {FLOAT: 2, INT8: 3}})
    assert choice.fastest(times) == {"a": INT8}


def test_conversions_can_outweigh_a_gain():
    seconds = {"a": {FLOAT: 2}, "b": {FLOAT: 2, INT8: 1}, "c": {FLOAT: 2}}
    assert choice.fastest(Times(seconds, (Link("a", "b", 0.4), Link("b", "c", 0.4)))) == {"b": INT8}
    assert choice.fastest(Times(seconds, (Link("a", "b", 0.6), Link("b", "c", 0.6)))) == {}


def test_the_layer_with_the_most_harm_for_its_gain_gives_way_first():
    times = Times({name: {FLOAT: 4, INT8: 2, INT7: 1} for name in "abc"})
    harms = {"a": {INT8: 50, INT7: 100}, "b": {INT8: 1, INT7: 9}, "c": {INT8: 1, INT7: 2}}
    assert choice.fastest_within(times, harms, 4) == {"b": INT8, "c": INT7}


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_near_the_best_of_all(seed):
    chance = random.Random(seed)
    works = {name: chance.uniform(1, 3) for name in "abcdefg"}
    times = Times({n: {FLOAT: w, INT8: 0.7 * w, INT7: 0.55 * w} for n, w in works.items()})
    harms = {name: {INT8: (harm := chance.expovariate(1)), INT7: 2.5 * harm} for name in works}
    budget = sum(each[INT8] for each in harms.values())
    mixes = itertools.product((FLOAT, INT8, INT7), repeat=len(works))
    allowed = (dict(zip(works, forms, strict=True)) for forms in mixes)
    best = min(times.of(forms) for forms in allowed if choice.total_harm(forms, harms) <= budget)
    found = choice.fastest_within(times, harms, budget)
    assert choice.total_harm(found, harms) <= budget
    assert times.of(found) <= 1.05 * best


@pytest.mark.parametrize("error", [0.1, 1, 10])
def test_real_noise_corrects_harms_that_are_far_off(error):
    times = Times({str(n): {FLOAT: 2, INT8: 1} for n in range(100)})
    harms = {name: {INT8: error * 1e-4} for name in times.seconds}
    forms = choice.choose(times, lambda: harms, lambda forms: 0.01 * len(forms) ** 0.5, 0.05)
    assert 18 <= len(forms) <= 25


def test_harms_are_not_measured_if_everything_fits():
    times = Times({"a": {FLOAT: 2, INT8: 1}})
    assert choice.choose(times, lambda: 1 / 0, lambda forms: 0.001, 0.05) == {"a": INT8}

"""One calibration serves other kinds of CPU."""

import json
from dataclasses import replace

import pytest

from farm.errors import InputError
from farm.ir.machine import Machine
from farm.precision import mixing
from farm.precision.borrowing import BorrowedStudy
from farm.precision.choice import Times
from farm.precision.recipe import Form, Recipe
from farm.precision.summarising import notices_of
from farm.precision.survey import Survey

A76 = Machine(16, 32, by_lane=True, features=("dotprod", "fullfp16"))
TOLERANCE = 0.02


def x86_mix(study, seven_bits=0.5):
    seconds = {Form.FLOAT32: 1, Form.INT7: seven_bits}
    times = Times({each.output: seconds for each in study.layers if each.is_product})
    return mixing.choose_mix(study, times, TOLERANCE)[0]


def arm_mix(model, lender):
    allowed = replace(model, identity=replace(model.identity, allowed_precision="int8"))
    borrowed = BorrowedStudy(allowed, lender)
    speeds = {Form.FLOAT32: 1, Form.FLOAT16: 0.8, Form.INT8: 0.3, Form.INT7: 0.3}
    offered = Survey(borrowed, A76).times({}).seconds
    times = Times({n: {f: speeds.get(f, 1) for f in forms} for n, forms in offered.items()})
    mix, _ = mixing.choose_blind(borrowed, times, TOLERANCE, A76)
    return mix, Recipe.from_text(mix.recipe)


@pytest.mark.parametrize("seven_bits", [0.5, 2], ids=["int8 won", "float32 won"])
def test_another_kind_of_cpu_chooses_again_within_the_tolerance(model, study, seven_bits):
    lender = x86_mix(study, seven_bits)
    mix, recipe = arm_mix(model, lender)
    assert set(recipe.forms.values()) >= {Form.INT8, Form.FLOAT16}
    assert Form.INT7 not in recipe.forms.values()
    measured, _ = mixing.judged_mix(study, recipe, TOLERANCE)
    assert measured.noise <= TOLERANCE
    assert mix.noise == pytest.approx(measured.noise, rel=0.5)
    assert (mix.judged, mix.calibration) == (0, lender.calibration)
    assert "estimate" in notices_of(mix)[0]


def test_a_mix_that_was_stored_without_harms_lends_only_forms_that_lose_no_more(model, study):
    lender = replace(x86_mix(study), calibration="", noise=TOLERANCE)
    mix, recipe = arm_mix(model, lender)
    assert set(recipe.forms.values()) == {Form.INT8}
    assert recipe.forms.keys() <= Recipe.from_text(lender.recipe).forms.keys()
    assert mix.noise == lender.noise


@pytest.mark.parametrize(
    "damage",
    [{"harm": -1}, {"harms": {"stem": {"int3": 0}}}, {"grids": ""}, {"preprocessing": {"std": 1}}],
)
def test_a_damaged_calibration_is_refused(model, study, damage):
    mix = x86_mix(study)
    text = json.dumps(json.loads(mix.calibration) | damage)
    with pytest.raises(InputError, match="stored calibration is damaged"):
        BorrowedStudy(model, replace(mix, calibration=text))

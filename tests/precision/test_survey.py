import math

import pytest

from farm.ir.machine import AVX2, Machine
from farm.precision import choice
from farm.precision.recipe import Form
from farm.precision.study import Study
from farm.precision.survey import Survey
from tests.support.precision import samples_for

ZEN3 = Machine(AVX2.vector_bytes, AVX2.registers, features=("avx2",))
A76 = Machine(16, 32, by_lane=True, features=("dotprod", "fullfp16"))


@pytest.fixture(scope="module")
def survey(study):
    return Survey(study, ZEN3)


def measured(survey, seconds_of):
    return {task_id: seconds_of(kernel) for task_id, kernel in survey.kernels.items()}


def is_integer(kernel):
    return kernel.task.inputs[0].dtype == "uint8"


def test_a_form_is_offered_only_where_the_machine_gains_by_it(study, survey):
    assert Form.INT7 in survey.times({}).seconds["hidden"]
    assert set(survey.times({}).seconds["depthwise"]) == {Form.FLOAT32, Form.INT8}
    assert set(Survey(study, A76).times({}).seconds["stem"]) == {
        Form.FLOAT32,
        Form.FLOAT16,
        Form.INT8,
    }


def test_timings_overrule_the_estimates(survey):
    assert any(form.is_integer for form in choice.fastest(survey.times({})).values())
    slow = survey.times(measured(survey, lambda k: 3e-3 if is_integer(k) else 1e-3))
    assert not any(form.is_integer for form in choice.fastest(slow).values())


def test_timings_serve_where_only_float16_is_asked_for(model):
    halves = Survey(Study(model, "float16", samples_for(model, 32)), A76)
    times = halves.times(measured(halves, lambda k: 1.0 if k.task.precision == "float16" else 3.0))
    assert times.seconds["wide"][Form.FLOAT32] == 3.0
    assert choice.fastest(times)["wide"] is Form.FLOAT16


def test_a_layer_pays_for_converting_the_models_input(survey):
    times = survey.times(measured(survey, lambda kernel: 1.0))
    assert times.seconds["stem"][Form.INT8] > times.seconds["stem"][Form.FLOAT32]
    assert times.seconds["depthwise"][Form.INT8] == times.seconds["depthwise"][Form.FLOAT32]
    assert {("wide", "depthwise"), ("depthwise", "sum")} <= {
        (k.first, k.second) for k in times.links
    }


def test_a_kernel_that_failed_rules_its_form_out(survey):
    times = survey.times(measured(survey, lambda k: math.inf if is_integer(k) else 1e-3))
    assert set(times.seconds["wide"]) == {Form.FLOAT32}

import re
from dataclasses import replace

import numpy as np
import pytest

from farm.frontend.loading import load_model
from farm.precision import mixing, simulation
from farm.precision.choice import Times
from farm.precision.recipe import Form, Recipe
from farm.precision.samples import made_up
from farm.verify.accuracy import check_model
from farm.verify.quantisation_error import quantisation_error
from tests.support import networks
from tests.support.precision import feeds


def times_of(study, int8=0.5):
    return Times({each.output: {Form.FLOAT32: 1, Form.INT8: int8} for each in study.layers})


def simulating(model, spoil=lambda array: array):
    def run(inputs):
        (outputs,) = simulation.answers_of(model, [{"data": inputs[0]}])
        return [spoil(array) for array in outputs]

    return run


def test_the_tolerance_holds_on_other_samples(study):
    mix, model = mixing.choose_mix(study, times_of(study), 0.018)
    assert 0 < len(model.recipe.forms) < len(study.layers)
    assert mix.noise <= 0.018
    others = feeds(model, 32, seed=1)
    expected = simulation.answers(study.model, Recipe(), others)
    assert quantisation_error(simulation.answers_of(model, others), expected) < 0.018 * 1.2


def test_a_tolerance_that_nothing_meets_says_what_others_would_buy(study):
    mix, model = mixing.choose_mix(study, times_of(study), 1e-6)
    assert (model, mix.noise) == (study.model, 0)
    tolerance, saving = re.findall(r"--tolerance (\S+) would save about (\d+)%", mix.remark)[-1]
    _, model = mixing.choose_mix(study, times_of(study), float(tolerance))
    assert saving == "50"
    assert all(layer.output in model.recipe.forms for layer in study.layers)


def test_a_slower_precision_is_not_used(study):
    mix, model = mixing.choose_mix(study, times_of(study, int8=1.1), 0.05)
    assert model is study.model
    assert "No layer is faster in int8" in mix.remark


@pytest.mark.parametrize("with_samples", [True, False])
def test_a_library_is_right_within_the_tolerance(study, with_samples):
    mix, model = mixing.choose_mix(study, times_of(study), 0.05)
    model = model if with_samples else replace(model, evidence=None)
    verdict = check_model(model, simulating(model))
    assert (verdict.problem, verdict.noise) == (None, mix.noise if with_samples else None)
    for spoil in (lambda a: 1.2 * a, lambda a: a * np.nan):
        assert "quantisation error" in check_model(model, simulating(model, spoil)).problem
    assert "shapes" in check_model(model, simulating(model, np.ravel)).problem


def test_a_slow_device_runs_fewer_samples(study, monkeypatch):
    mix, model = mixing.choose_mix(study, times_of(study), 0.05)
    monkeypatch.setattr("farm.verify.tolerance._SECONDS", 0)
    runs = []
    verdict = check_model(model, simulating(model, lambda a: runs.append(a) or a))
    assert (len(runs), verdict.noise) == (2, pytest.approx(mix.noise))


def test_given_integers_are_not_the_only_made_up_input():
    text = "m (int64[4] ids) => (float[4,8] y) { e = Gather (table, ids)  y = MatMul (e, w) }"
    path = networks.save("m.onnx", text, {"table": (16, 8), "w": (8, 8)})
    judging = made_up(load_model(str(path), inputs={"ids": np.arange(4)})).judging
    assert len({feed["ids"].tobytes() for feed in judging.values()}) == 2

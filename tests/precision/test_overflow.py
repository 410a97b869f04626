"""float16 on inputs that are larger than the made-up sample, or far smaller."""

from dataclasses import replace

import numpy as np
import pytest

from farm.errors import FarmError
from farm.frontend.loading import load_model
from farm.precision import mixed, mixing, simulation
from farm.precision.recipe import Form, Recipe
from farm.precision.samples import Samples, made_up
from farm.precision.study import Study
from farm.verify.accuracy import check_model
from tests.support import networks
from tests.support.precision import feeds

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "bands": np.float32(RANDOM.uniform(size=(32, 32))),
    "w": (32, 32),
    "gain": np.array(1e6, np.float32),
}


def load(body, **options):
    text = f"m (float[4,32] x) => (float[4,32] y) {{ {body} }}"
    return load_model(str(networks.save("m.onnx", text, WEIGHTS)), **options)


@pytest.mark.parametrize(
    ("body", "halved"),
    [
        ("p = Mul (x, x)  m = MatMul (p, bands)  r = Sqrt (m)  y = MatMul (r, w)", {"y"}),
        ("p = Abs (x)  m = MatMul (p, bands)  l = Log (m)  y = MatMul (l, w)", {"y"}),
        ("m = MatMul (x, w)  r = Relu (m)  y = MatMul (r, w)", {"m", "y"}),
        ("m = MatMul (x, w)  s = Softmax (m)  y = Log (s)", {"m"}),
    ],
)
def test_without_samples_what_overflows_on_loud_input_stays_in_float32(body, halved):
    model = load(body)
    study = Study(model, "float16", made_up(model))
    assert {layer.output for layer in study.layers if layer.forms} == halved
    mix, _ = mixing.judged_mix(study, Recipe(), 0.01)
    assert ("1 of the layers stay in float32" in mix.remark) == ("m" not in halved)


AMPLIFIER = "loud = Mul (x, gain)  y = MatMul (loud, w)"


def calibrated_on_faint_samples(model):
    named = [(str(n), {"x": feed["x"] / 1e6}) for n, feed in enumerate(feeds(model, 8))]
    study = Study(model, "float16", Samples(dict(named[::2]), dict(named[1::2]), "digest"))
    return mixing.judged_mix(study, study.recipe({"y": Form.FLOAT16}), 0.01)[1]


def library(model, overflows):
    def run(inputs):
        if overflows(inputs[0]):
            raise FarmError("The model overflowed float16.")
        return simulation.answers_of(model, [{"x": inputs[0]}])[0]

    return run


def is_too_loud(x):
    return np.abs(x).max() * 1e6 > 65504


def test_made_up_input_is_made_small_enough_for_a_mix_of_faint_samples():
    model = replace(calibrated_on_faint_samples(load(AMPLIFIER)), evidence=None)
    assert is_too_loud(model.original.sample_inputs[0])
    assert not is_too_loud(model.sample_inputs[0])
    assert check_model(model, library(model, is_too_loud)).problem is None


def test_an_overflow_counts_on_the_users_data_and_not_on_made_up_data():
    model = calibrated_on_faint_samples(load(AMPLIFIER))
    stored = replace(model, evidence=None)

    def problem(checked, feed):
        run = library(checked, lambda x: np.array_equal(x, feed["x"]))
        return check_model(checked, run).problem

    assert problem(stored, stored.made_up.feeds[1]) is None
    assert problem(model, model.evidence.feeds[1]) == "overflowed float16 on one of the samples"
    assert "every made-up" in check_model(stored, library(stored, lambda x: True)).problem
    given = mixed.mixed_model(load(AMPLIFIER, inputs=feeds(model, 1)[0]), model.mix)
    assert problem(given, given.sample.feed) == "overflowed float16 on the given input"

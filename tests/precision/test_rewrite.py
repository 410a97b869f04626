import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from farm.errors import InputError
from farm.frontend.loading import load_model
from farm.networks import opsets
from farm.networks.network import Network
from farm.precision import mixed, mixing, simulation, summarising
from farm.precision.layers import find_layers
from farm.precision.recipe import Form, Recipe
from farm.precision.rewrite import rewritten
from farm.precision.samples import made_up
from farm.precision.study import Study
from farm.verify.quantisation_error import quantisation_error
from tests.support import networks
from tests.support.precision import samples_for


def uniform(study, form):
    return {layer.output: form for layer in study.layers if form in layer.forms}


def load(text, weights):
    return load_model(str(networks.save("model.onnx", text, weights)))


@pytest.mark.parametrize(
    ("form", "least", "most"),
    [
        (Form.FLOAT16, 1e-4, 2e-3),
        (Form.INT8, 5e-3, 0.04),
        (Form.INT7, 5e-3, 0.05),
        (Form.WEIGHTS8, 1e-3, 0.02),
        (Form.WEIGHTS4, 0.02, 0.2),
    ],
)
def test_each_form_is_standard_onnx_with_the_error_of_its_bits(study, form, least, most):
    forms = uniform(study, form)
    lowered = rewritten(study.model, Recipe.from_text(study.recipe(forms).to_text()))
    whole = Network(lowered.graph, lowered.weights).whole()
    opsets.name_nodes(whole.graph.node)
    onnx.checker.check_model(whole, full_check=True)
    answers = simulation.answers_of(lowered, list(study.samples.judging.values()))
    assert least < quantisation_error(answers, study.expected) == study.error(forms) < most


def test_seven_bit_weights_cannot_saturate(study):
    lowered = rewritten(study.model, study.recipe(uniform(study, Form.INT7)))
    makers = {node.output[0]: node for node in lowered.graph.graph.node}

    def stored(name):
        product = makers[makers[name].input[0]] if makers[name].op_type == "Add" else makers[name]
        return lowered.weights[makers[product.input[1]].input[0]].astype(int)

    for name in ("stem", "depthwise"):
        assert np.abs(stored(name)).max() <= 64
    for name, axis in (("wide", 1), ("hidden", 0), ("scores", 1)):
        codes = np.moveaxis(stored(name), axis, 0)
        assert np.abs(codes[0::2] + codes[1::2]).max() <= 128
        assert np.abs(codes).max() > 100


def test_a_pool_takes_codes_only_where_that_changes_nothing(study):
    recipe = study.recipe({"wide": Form.INT8})
    assert recipe.forms == {"wide": Form.INT8, "pool": Form.INT8}
    without = Recipe({"wide": Form.INT8}, recipe.grids)
    assert quantisation_error(study.answers(recipe), study.answers(without)) == 0
    assert "pool" not in study.recipe({"stem": Form.INT8}).forms


def test_harms_add_up_to_about_the_square_of_the_noise(study):
    forms = uniform(study, Form.INT7)
    harm = sum(study.harms[layer][form] for layer, form in forms.items())
    assert harm**0.5 == pytest.approx(study.error(forms), rel=0.3)


def test_channels_of_very_different_sizes_keep_their_share_of_the_answer():
    sizes = np.geomspace(1, 100, 32, dtype=np.float32)
    weights = np.random.default_rng(0).standard_normal((32, 32), np.float32) / sizes[:, None]
    text = """m (float[64,32] x) => (float[64,32] y) {
        s = Mul (x, sizes)  t = Relu (s)  y = MatMul (t, w) }"""
    model = load(text, {"sizes": sizes, "w": weights})
    # One scale for the whole tensor would leave the smallest channels two or three codes.
    assert Study(model, "int8", samples_for(model)).error({"y": Form.INT8}) < 0.06


def test_values_that_would_overflow_rule_out_float16():
    text = """m (float[4,8] x) => (float[4,8] z) {
        y = MatMul (x, w)  large = Mul (y, factor)  z = MatMul (large, w) }"""
    model = load(text, {"w": (8, 8), "factor": np.array(1e5, np.float32)})
    study = Study(model, "float16", made_up(model))
    assert uniform(study, Form.FLOAT16) == {"y": Form.FLOAT16}


def test_what_the_file_has_quantised_is_left_alone(samples):
    model = load_model(str(samples / "models" / "mobile_int8_qdq.onnx"))
    assert not [layer for layer in find_layers(model) if layer.is_product]
    assert summarising.lowest_precision(model) == "int8"


def test_a_sample_that_the_float_model_cannot_answer_is_named():
    model = load(
        "m (float[4,8] x) => (float[4,8] z) { y = Log (x)  z = MatMul (y, w) }", {"w": (8, 8)}
    )
    with pytest.raises(InputError, match=r"NaN for 1\.npy"):
        Study(model, "int8", samples_for(model))


def test_the_summary_names_the_layers_left_in_float(study):
    forms = {"wide": Form.INT8, "depthwise": Form.INT7, "hidden": Form.FLOAT16}
    mix, model = mixing.judged_mix(study, study.recipe(forms), 0.05)
    summary = summarising.summarise(model, mix, "cpu", None)
    assert (summary.precision, summary.float_layers) == ("int8", ("stem", "hidden", "head"))
    assert summary.work_shares["int8"] == pytest.approx(32768 / 293504)
    assert sum(summary.work_shares.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: stored["forms"].update(missing="int8"),
        lambda stored: stored["forms"].update(stem="4-bit weights"),
        lambda stored: stored["forms"].update(stem="int3"),
        lambda stored: stored["grids"].clear(),
        lambda stored: stored["grids"].update(data=stored["grids"]["pool"]),
        lambda stored: stored["grids"]["data"].__setitem__(1, 300),
        lambda stored: stored.pop("grids"),
    ],
)
def test_a_damaged_recipe_is_refused(study, damage):
    mix, _ = mixing.judged_mix(study, study.recipe(uniform(study, Form.INT8)), 0.05)
    damage(stored := json.loads(mix.recipe))
    with pytest.raises(InputError, match=r"stored calibration of pooled.* can't be used"):
        mixed.mixed_model(study.model, replace(mix, recipe=json.dumps(stored)))


def test_a_folded_batch_norm_can_be_quantised():
    text = """m (float[1,8,6,6] x) => (float[1,8,6,6] y) {
        c = Conv (x, w) y = BatchNormalization (c, s, b, m, v) }"""
    weights = {"w": (8, 8, 1, 1), "s": (8,), "b": (8,), "m": (8,), "v": np.ones(8, np.float32)}
    model = load(text, weights)
    study = Study(model, "int8", samples_for(model))
    assert 0 < study.error(uniform(study, Form.INT8)) < 0.1

"""--keep-float, --max-size-mb, 8-bit storage, and what is said of each layer."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import farm
from farm.errors import InputError
from farm.frontend.loading import load_model
from farm.link.quantised_weights import as_quantised
from farm.precision import choice, mixing, simulation
from farm.precision.borrowing import BorrowedStudy
from farm.precision.choice import Sizes, Times
from farm.precision.layers import find_layers
from farm.precision.limits import Limits
from farm.precision.names import framework_names
from farm.precision.recipe import Form
from farm.precision.samples import Samples
from farm.precision.study import Study
from farm.precision.survey import Survey
from farm.records.layer_choices import layers_of
from tests.support import networks
from tests.support.precision import save_samples

ENCODER = """g (int64[1,16] ids) => (float[1,16,64] y) {
    ["/words/Gather"] a = Gather (table, ids)
    ["/layer/layer.1/up/MatMul"] b = MatMul (a, w1)
    c = Relu (b)
    ["/layer/layer.10/down/MatMul"] y = MatMul (c, w2)
}"""
SHAPES = {"table": (4000, 64), "w1": (64, 1024), "w2": (1024, 64)}
FEEDS = [{"ids": ids} for ids in np.random.default_rng(0).integers(4000, size=(16, 1, 16))]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return networks.save(tmp_path_factory.mktemp("limits") / "encoder.onnx", ENCODER, SHAPES)


@pytest.fixture(scope="module")
def text_study(encoder):
    model, named = load_model(str(encoder)), [(str(n), feed) for n, feed in enumerate(FEEDS)]
    model = replace(model, identity=replace(model.identity, allowed_precision="int8"))
    return Study(model, "int8", Samples(dict(named[::2]), dict(named[1::2]), "digest"))


def chosen(study, up=0.5, down=2.0, tolerance=0.05, **limits):
    times = Times({n: {Form.FLOAT32: 1, Form.INT8: s} for n, s in (("b", up), ("y", down))})
    mix, _ = mixing.choose_mix(study, times, tolerance, limits=Limits(**limits))
    return mix, {layer.name: (layer.form, layer.reason) for layer in layers_of(mix)}


def test_spare_error_goes_to_storage_and_each_layer_is_explained(text_study):
    mix, layers = chosen(text_study)
    assert layers == {
        "words": (Form.STORED8, ""),
        "layer.1.up": (Form.INT8, ""),
        "layer.10.down": (Form.STORED8, "no faster"),
    }
    _, up, down = layers_of(mix)
    assert (up.saved_ms, down.saved_ms, down.lowered) == (500, -1000, Form.INT8)
    assert up.noise == pytest.approx(text_study.error({"b": Form.INT8}), rel=0.05)
    assert layers_of(replace(mix, layers='[["a", 1]]')) == ()


def test_a_layer_that_costs_too_much_error_says_so(text_study):
    one = text_study.error({"b": Form.INT8})
    _, layers = chosen(text_study, up=0.1, down=0.9, tolerance=1.02 * one / choice.AIM)
    assert layers["layer.10.down"] == (Form.FLOAT32, "too much error for its gain")


@pytest.mark.parametrize("pattern", ["layer.1", "LAYER.1.*", "*up", "/layer/layer.1/up/MatMul"])
def test_a_pinned_layer_stays_in_float32(text_study, pattern):
    _, layers = chosen(text_study, down=0.5, keep_float=(pattern,))
    assert layers["layer.1.up"] == (Form.FLOAT32, "--keep-float")
    assert layers["layer.10.down"] == (Form.INT8, "")


def test_a_pattern_that_matches_nothing_is_refused(text_study):
    with pytest.raises(InputError, match=r"layer\.2 matches no layer\. The nearest: layer\.1\.up"):
        Limits(("layer.2",)).check(text_study.model)


def test_a_size_is_met_where_nothing_is_faster_even_without_samples(text_study):
    mix, _ = chosen(text_study, up=2.0)
    assert mix.noise == 0
    for study in (text_study, BorrowedStudy(text_study.model, mix)):
        _, layers = chosen(study, up=2.0, max_size_mb=1.1)
        assert {form for form, _ in layers.values()} == {Form.STORED8}


def test_a_library_that_was_built_counts_with_its_own_size(text_study):
    limits, model = Limits(max_size_mb=0.1), text_study.model
    assert limits.allow(model, {}, 100_000) and not limits.allow(model, {})
    assert limits.size_problem(model, None, 100_000) is None
    assert limits.size_problem(model, None, 100_001).startswith("The library is 0.101 MB, which")


def test_size_takes_the_error_that_speed_would_have_had():
    times = Times({n: {Form.FLOAT32: 2, Form.INT8: s} for n, s in (("fast", 1), ("large", 2.5))})
    by_form = {n: {Form.FLOAT32: 4 * s, Form.INT8: s} for n, s in (("fast", 1), ("large", 10))}
    harms = {name: {Form.INT8: 1.0} for name in by_form}
    for most, layer in ((41, "fast"), (20, "large"), (1, "large")):
        assert choice.best_within(times, Sizes(by_form, 0, most), harms, 1) == {layer: Form.INT8}


def test_layers_go_by_pytorchs_names():
    text = """g (float[1,4,8,8] x) => (float[1,4,8,8] y) {
        [node_Conv_319] a = Conv (x, w)
        [node_Conv_7] b = Conv (a, "head.0.weight")
        ["/blocks/blocks.5/attn/MatMul_1"] c = MatMul (a, b)
        [mine] y = Conv (c, w)
    }"""
    weights = dict.fromkeys(("w", "head.0.weight"), (4, 4, 1, 1))
    proto = onnx.load(networks.save("m.onnx", text, weights))
    scopes = "['', 'layer3', 'layer3.1', 'layer3.1.conv2', 'conv2d_12']"
    proto.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    model = load_model(proto)
    names = framework_names(model, find_layers(model)).values()
    assert list(names) == ["layer3.1.conv2", "head.0", "blocks.5.attn.MatMul_1", "mine"]


@pytest.mark.parametrize("axis", [0, 1])
def test_only_weights_that_are_exactly_quantised_are_stored_as_such(axis):
    random = np.random.default_rng(0)
    codes = random.integers(-127, 128, (300, 300))
    np.fill_diagonal(codes, -127)
    scales = np.expand_dims(random.uniform(1e-5, 1, 300).astype("f"), 1 - axis)
    weights = (codes.astype("f") * scales).ravel()
    found = as_quantised(weights, (300, 300))
    decoded = found.values * found.scales[np.arange(weights.size) // found.run % 300]
    np.testing.assert_array_equal(decoded, weights)
    weights[-2] *= 1 + 1e-6
    assert as_quantised(weights, (300, 300)) is None


def test_a_library_is_within_the_size_and_gives_the_simulated_answers(
    encoder, text_study, tmp_path
):
    for number, feed in enumerate(FEEDS):
        np.savez(tmp_path / f"{number}.npz", **feed)
    # With no dot product of bytes, int8 is no faster.
    options = {"precision": "int8", "calibrate": tmp_path, "target": "linux-x86_64", "threads": 1}
    with pytest.raises(farm.FarmError, match="The smallest library in int8 within") as refusal:
        farm.build(encoder, "out", max_size_mb=0.1, **options)
    assert not Path("out").exists()
    smallest = float(re.search(r"is ([\d.]+) MB", str(refusal.value))[1])
    built = farm.build(encoder, "out", max_size_mb=smallest, **options)
    assert not any("--max-size-mb" in notice for notice in built.notices)
    estimate = Limits().sizes(text_study.model).of(dict.fromkeys("aby", Form.STORED8))
    assert built.library_bytes <= estimate <= 1.1 * built.library_bytes
    assert built.library_bytes <= 1e6 * smallest < sum(4 * a * b for a, b in SHAPES.values()) / 2
    assert {layer.form for layer in built.layer_choices} == {Form.STORED8}
    recipe = text_study.recipe(dict.fromkeys("aby", Form.STORED8))
    ((right,),) = simulation.answers(text_study.model, recipe, FEEDS[:1])
    assert np.std(farm.load("out")(**FEEDS[0]) - right) < 0.002 * right.std()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["linux-x86_64", "linux-aarch64"])
def test_each_kind_of_convolution_packs_weights_from_8_bits(target, monkeypatch, tmp_path):
    text = """g (float[1,64,12,12] x) => (float[1,768,6,6] y) {
        a = Conv <pads = [1,1,1,1]> (x, w1)
        b = Conv <pads = [1,1,1,1], strides = [2,2], group = 2> (a, w2)
        c = Conv (b, w3)
        y = Conv <pads = [2,2,2,2], group = 768> (c, w4)
    }"""
    shapes = [(64, 64, 3, 3), (70, 32, 3, 3), (768, 70, 1, 1), (768, 1, 5, 5)]
    networks.save("m.onnx", text, {f"w{n}": shape for n, shape in enumerate(shapes, start=1)})
    save_samples(tmp_path / "samples", (1, 64, 12, 12), 4)
    floats = Times({name: {Form.FLOAT32: 1} for name in "abcy"})
    monkeypatch.setattr(Survey, "times", lambda *_: floats)
    options = {"precision": "int8", "calibrate": "samples", "max_size_mb": 0.22}
    built = farm.build("m.onnx", "out", target=target, threads=1, **options)  # It runs the library.
    assert built.work_shares == {Form.STORED8: pytest.approx(1)}
    assert built.library_bytes < 2 * sum(map(np.prod, shapes))

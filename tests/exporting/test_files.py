"""The files are standard ONNX, within their tolerance, in the form that each target takes."""

import importlib.util

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks import hexagon
from farm.errors import FarmError, InputError
from farm.exporting import balancing
from farm.exporting.targets import TARGETS
from farm.frontend.loading import load_model
from farm.networks import reference
from farm.precision import simulation
from farm.precision.recipe import ActivationGrid, Form
from farm.precision.weights import round_weights
from farm.verify.quantisation_error import quantisation_error
from tests.support import networks, tools
from tests.support.exporting import MODELS, File, exporter_of, feeds, on_cpu, unseen_error


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("tolerance", [0.02, 0.2])
def test_a_file_is_standard_and_keeps_its_tolerance(models, exporters, name, target, tolerance):
    model, exported = models(name), exporters(name, target).within(tolerance)
    proto = onnx.load_from_string(exported.data)
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    assert [value.name for value in proto.graph.input] == [spec.name for spec in model.inputs]
    assert exported.summary.noise <= tolerance
    assert sum(exported.summary.work_shares.values()) == pytest.approx(1)
    assert tolerance < 0.1 or exported.summary.work_shares["int8"] > 0.5
    # An app turns ONNX Runtime's optimisations on. They must neither saturate nor round more.
    is_optimised = target == "onnxruntime"
    error = unseen_error(model, exported.data, lambda *given: on_cpu(*given, is_optimised))
    assert error <= 1.2 * tolerance


def test_qualcomm_gets_wider_layers_as_the_tolerance_falls(exporters):
    exporter = exporters("detector", "qnn")
    shares = [exporter.within(tolerance).summary.work_shares for tolerance in (10, 0.3, 0.002)]
    assert shares[0] == {"int8": 1}
    assert shares[1].keys() == {"int8", "int16"}  # In 8 bits the boxes would hide the scores.
    assert shares[2]["float16"] > 0.9
    with pytest.raises(FarmError, match=r"even in float16.*Raise --tolerance"):
        exporter.within(1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_qualcomm_gets_one_scale_for_each_activation(exporters, name):
    candidates = exporters(name, "qnn").candidates(0.2)
    assert [set(each.summary.work_shares) for each in candidates[1:]] == [{"int16"}, {"float16"}]
    for exported in candidates[:2]:
        file = File(exported.data)
        grids = [file.grid(node) for node in file.of_type("QuantizeLinear")]
        assert {(scale.ndim, zero_point.dtype.kind) for scale, zero_point in grids} == {(0, "u")}


def test_a_layer_of_16_bits_rescales_by_a_factor_that_a_hexagon_holds_exactly(exporters):
    file = File(exporters("transformer", "qnn").candidates(0.2)[1].data)
    assert len(file.of_type("Gemm")) == 3
    for node in file.of_type("Gemm"):
        source, weights = (file.grid(file.makers[name])[0] for name in node.input[:2])
        fractions, _ = np.frexp(source * weights / file.grid(file.reader(node.output[0]))[0])
        assert 256 * fractions == pytest.approx(np.rint(256 * fractions), abs=1e-3)


@pytest.mark.parametrize(("name", "kernel"), [("uneven", "QLinearConv"), ("transformer", "QGemm")])
def test_onnx_runtime_takes_its_integer_kernels(exporters, tmp_path, name, kernel):
    options = reference.fastest_options(1)
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(exporters(name, "onnxruntime").within(10).data, options)
    operators = [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node]
    assert operators.count(kernel) == 3
    assert not {"Conv", "FusedConv", "Gemm"} & {*operators}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_emulated_hexagon_takes_every_node_and_agrees(models, exporters, name):
    if not importlib.util.find_spec("onnxruntime_qnn"):
        tools.unavailable("onnxruntime-qnn is missing; the extra `qnn` has it")
    exporter = exporters(name, "qnn")
    for exported in (*exporter.candidates(0.2), exporter.within(0.02)):
        simulated = unseen_error(models(name), exported.data, count=4)
        emulated = unseen_error(models(name), exported.data, hexagon.answers, count=4)
        assert emulated <= 1.3 * simulated + 0.005


@pytest.mark.parametrize("target", TARGETS)
def test_balancing_lowers_the_error_of_uneven_channels(tmp_path, monkeypatch, target):
    text = """
    pair (float[256,16] data) => (float[256,16] out) {
        hidden = MatMul (data, w1)
        active = Relu (hidden)
        out = MatMul (active, w2)
    }"""
    first, second = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)
    sizes = np.geomspace(1, 32, 16, dtype=np.float32)
    weights = {"w1": first * sizes, "w2": second / sizes[:, None]}
    model = load_model(str(networks.save(tmp_path / "m.onnx", text, weights)))
    with_balancing = exporter_of(model, target).within(10).summary.noise
    monkeypatch.setattr(balancing, "balanced", lambda model, observed, *_: (model, observed))
    assert with_balancing < exporter_of(model, target).within(10).summary.noise / 2


@pytest.mark.parametrize("name", MODELS)
def test_a_file_in_float_answers_as_the_model_even_far_from_the_samples(models, exporters, name):
    model, exported = models(name), exporters(name, "vitis").within(1e-5)
    louder = [
        {key: 5 * array if array.dtype.kind == "f" else array for key, array in feed.items()}
        for feed in feeds(model, 4, seed=3)
    ]
    expected = simulation.answers_of(model, louder)
    assert quantisation_error(on_cpu(exported.data, louder), expected) < 1e-5


def test_the_bias_corrects_the_mean_error_of_rounded_weights(tmp_path):
    """The inputs are all near 10, and each small weight rounds down by 0.4 of a step."""
    text = """
    offset (float[1,64] data) => (float[1,4] sums) {
        shifted = Add (data, ten)
        sums = MatMul (shifted, w)
    }"""
    weights = np.full((64, 4), 0.4 / 127, np.float32)
    weights[range(4), range(4)] = 1
    path = networks.save(tmp_path / "m.onnx", text, {"w": weights, "ten": np.float32([10])})
    model = load_model(str(path))
    exported = exporter_of(model, "qnn").within(10)
    assert exported.summary.work_shares == {"int8": 1}
    assert unseen_error(model, exported.data) < 0.08  # It is 2 without the correction.


@pytest.mark.parametrize("inputs", [96, 99])
def test_correlated_channels_make_up_for_rounded_weights(inputs):
    random = np.random.default_rng(0)
    weights = random.standard_normal((1, 512, inputs, 1), np.float32)
    rows = random.standard_normal((2000, 8), "f") @ random.standard_normal((8, inputs), "f")
    grid = ActivationGrid(np.ones(inputs, "f"), 0, np.zeros(inputs, "f"))

    def error(rounded):
        return np.std(rows[1000:] @ (rounded.quantised * rounded.scales - weights.squeeze()).T)

    in_turn = round_weights(weights, Form.INT7, grid, rows=rows[:1000])
    assert error(in_turn) < error(round_weights(weights, Form.INT7, grid)) / 2
    # Beyond this, AVX2's instruction saturates.
    integers = in_turn.quantised.astype(int)
    pairs = 2 * integers if inputs % 4 else integers[:, 0::2] + integers[:, 1::2]
    assert np.abs(pairs).max() <= 128


def test_a_mask_works_even_if_no_sample_is_padded(models):
    model = models("transformer")
    exported = exporter_of(model, "qnn", shortest=8).candidates(0.2)[1]
    assert unseen_error(model, exported.data) < 0.05


def test_onnx_runtime_leaves_a_float_layer_between_quantised_ones_alone(tmp_path):
    text = """
    chain (float[1,8,4,4] data) => (float[1,8,4,4] last) {
        first = Conv (data, w)
        [fine] middle = Conv (first, fine)
        last = Conv (middle, w)
    }"""
    # The middle layer's large weights read a channel that is always 0, and hide the others.
    plain = np.eye(8, dtype=np.float32)[:, :, None, None]
    plain[0] = 0
    fine = np.float32(np.random.default_rng(0).standard_normal((8, 8, 1, 1)))
    fine[:, 0] = 1e5
    model = load_model(str(networks.save(tmp_path / "m.onnx", text, {"w": plain, "fine": fine})))
    exported = exporter_of(model, "onnxruntime").within(0.1)
    assert exported.summary.float_layers == ("fine",)
    assert unseen_error(model, exported.data, lambda *given: on_cpu(*given, True)) < 0.1


def test_values_beyond_float16_stay_in_16_bit_integers(tmp_path):
    text = "loud (float[1,8] data) => (float[1,8] out) { out = MatMul (data, w) }"
    weights = {"w": 1e5 * np.eye(8, dtype=np.float32)}
    model = load_model(str(networks.save(tmp_path / "m.onnx", text, weights)))
    assert exporter_of(model, "qnn").within(0.001).summary.work_shares == {"int16": 1}


@pytest.mark.parametrize("target", TARGETS)
def test_nodes_that_no_target_quantises_are_kept(tmp_path, target):
    text = """
    odd (float[1,3,6,6] data) => (float[1,4,6,6] waves, float[1,4,6,6] active, int64[4,N] where) {
        stem = Conv (data, w)
        active = Relu (stem)
        waves = Sin (stem)
        large = Greater (data, one)
        where = NonZero (large)
    }"""
    weights = {"w": (4, 3, 1, 1), "one": np.float32([1])}
    model = load_model(str(networks.save(tmp_path / "m.onnx", text, weights)))
    exported, inputs = exporter_of(model, target).within(0.1), feeds(model, 4, seed=2)
    assert exported.summary.work_shares == {"int8": 1}
    expected = simulation.answers_of(model, inputs)
    assert quantisation_error(on_cpu(exported.data, inputs), expected) < 0.1


def test_models_that_cannot_be_quantised_are_refused(exporters, tmp_path):
    (tmp_path / "done.onnx").write_bytes(exporters("uneven", "onnxruntime").within(0.2).data)
    with pytest.raises(InputError, match="already quantised"):
        exporter_of(load_model(str(tmp_path / "done.onnx")), "qnn")
    path = networks.save(tmp_path / "m.onnx", "m (float[4] x) => (float[4] y) { y = Relu (x) }")
    with pytest.raises(InputError, match="nothing to quantise"):
        exporter_of(load_model(str(path)), "qnn")

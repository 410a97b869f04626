"""Whole models, compiled and loaded in stock TVM, against ONNX Runtime."""

import numpy as np
import pytest

from farm.frontend.import_check import check_import
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.verify.accuracy import MODEL_LIMIT, relative_error
from tests.support.kernels import load_library
from tests.support.networks import save, small_cnn


def library_error(path, tmp_path, threads=1):
    model = load_model(str(path))
    program = lower(model)
    check_import(model, program)
    outputs = load_library(program, tmp_path / "model.so", threads)(*model.sample_inputs)
    assert len(outputs) == len(model.reference_outputs)
    return max(map(relative_error, outputs, model.reference_outputs))


@pytest.mark.parametrize("threads", [1, 2])
def test_small_network(tmp_path, threads):
    assert library_error(small_cnn("small.onnx"), tmp_path, threads) < 1e-5


def test_several_inputs_and_outputs_of_any_type(tmp_path):
    text = """network (int64[2,5] tokens, float[5,8] extra, float scale)
        => (int64[2,5,1] best, float[2,5,8] sum, float[8,5] turned, float[2,5,8] again) {
        embedded = Gather (table, tokens)
        scaled = Mul (extra, scale)
        sum = Add (embedded, scaled)
        best = ArgMax <axis = 2> (sum)
        turned = Transpose (extra)
        again = Identity (sum) }"""
    assert library_error(save("mixed.onnx", text, {"table": (30, 8)}), tmp_path, 2) < 1e-6


def test_a_model_that_computes_nothing(tmp_path):
    text = "network (float[2,3,4] data) => (float[2,12] flat) { flat = Flatten (data) }"
    assert library_error(save("flat.onnx", text), tmp_path) == 0


def test_bad_inputs_are_errors_not_crashes(tmp_path):
    text = "network (int64[3] tokens) => (float[3,8] rows) { rows = Gather (table, tokens) }"
    model = load_model(str(save("embedding.onnx", text, {"table": (30, 8)})))
    run = load_library(lower(model), tmp_path / "model.so")
    tokens = np.array([29, -30, 2])
    np.testing.assert_array_equal(run(tokens)[0], model.weights["table"][tokens])
    for bad in (30, -31, 2**32):
        with pytest.raises(IndexError, match="outside its 30 entries"):
            run(np.array([0, bad, 0]))
    with pytest.raises(ValueError, match=r"built for tokens=2\. It takes tokens=3\."):
        run(np.array([0, 1]))


def test_the_same_program_gives_the_same_bytes(tmp_path):
    program = lower(load_model(str(small_cnn("small.onnx"))))
    paths = [tmp_path / folder / "model.so" for folder in "ab"]
    for path in paths:
        path.parent.mkdir()
        load_library(program, path)
    assert paths[0].read_bytes() == paths[1].read_bytes()


@pytest.mark.parametrize(
    "name",
    [
        *("mobile_opset17", "mobile_external_data", "mobile_dynamic_batch"),
        *("segmentation_opset17", "segmentation_opset9", "upsample_opset7"),
        *("resize_linear_1.5", "resize_antialias", "convtranspose_output_shape"),
    ],
)
def test_samples(samples, tmp_path, name):
    assert library_error(samples / "models" / f"{name}.onnx", tmp_path) < MODEL_LIMIT

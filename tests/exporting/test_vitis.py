"""The form that amd-quark 0.13 writes for XINT8, and the limits that it keeps on shifts."""

import math

import numpy as np
import pytest

from farm.frontend.loading import load_model
from tests.support import networks
from tests.support.exporting import MODELS, File, exporter_of


def power(file, node):
    return math.log2(file.grid(node)[0])


def powers(file, node):
    """Of the node's inputs, and of its result after a ReLU or an average's factor."""
    last = file.reader(node.output[0])
    last = last if last.op_type == "QuantizeLinear" else file.reader(last.output[0])
    return [power(file, file.makers[name]) for name in node.input], power(file, last)


def assert_xint8(file):
    for node in file.of_type("QuantizeLinear", "DequantizeLinear"):
        scale, zero_point = file.grid(node)
        assert scale.ndim == 0
        assert power(file, node).is_integer()
        wanted = ("int8", 0) if node.input[0] in file.weights else ("uint8", 128)
        assert (zero_point.dtype.name, zero_point) == wanted
    for node in file.of_type("Conv", "Gemm"):
        (source, weights, bias), result = powers(file, node)
        cut = result - source - weights
        assert 0 <= cut <= 16
        assert min(0, cut - 16) <= bias - source - weights <= 15
    for node in file.of_type("Concat", "MaxPool", "GlobalAveragePool"):
        inputs, result = powers(file, node)
        assert set(inputs) == {result}
    for node in file.of_type("Add"):
        inputs, result = powers(file, node)
        assert max(inputs) - min(inputs) <= 7
        assert -7 <= result - max(inputs) <= 25


@pytest.mark.parametrize("name", MODELS)
def test_the_form_is_xint8(exporters, name):
    assert_xint8(File(exporters(name, "vitis").within(10).data))


def test_a_relu_follows_its_layer_and_an_average_has_its_factor(exporters):
    file = File(exporters("uneven", "vitis").within(10).data)
    before = [file.makers[node.input[0]].op_type for node in file.of_type("Relu", "Clip")]
    assert sorted(before) == ["Add", "Conv", "Conv"]
    (average,) = file.of_type("GlobalAveragePool")
    assert file.weights[file.reader(average.output[0]).input[1]] == 49 * 21 / 1024


def test_shifts_stay_within_their_limits_for_values_of_very_different_sizes(tmp_path):
    text = """
    far (float[1,4,4,4] data) => (float[1,4,4,4] sum) {
        faint = Conv (data, tiny)
        level = Conv (data, tiny, large)
        sum = Add (faint, level)
    }"""
    weights = {"tiny": np.full((4, 4, 1, 1), 1e-5, np.float32), "large": np.full(4, 1e3, "f")}
    model = load_model(str(networks.save(tmp_path / "m.onnx", text, weights)))
    assert_xint8(File(exporter_of(model, "vitis").within(1e9).data))

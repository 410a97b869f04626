"""What quantised graphs become: which tensors stay bytes, and that the edge cases are exact."""

import numpy as np
import pytest

from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from tests.support import quantised
from tests.support.kernels import compiled
from tests.support.networks import save


def tasks_of(path):
    return [call.task for call in lower(load_model(path)).calls]


@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
def test_a_quantised_network_never_goes_back_to_float_tensors(activations):
    kind = quantised.QuantType[activations]
    tasks = tasks_of(quantised.static(quantised.CNN, quantised.CNN_WEIGHTS, activation_type=kind))
    assert [task.output_dtypes for task in tasks] == [["uint8"]] * (len(tasks) - 1) + [["float32"]]
    products = [task for task in tasks if task.op in ("conv", "depthwise", "matmul")]
    assert [task.dtype for task in products] == ["int32"] * 4
    assert [task.op for task in tasks].count("elementwise") == 1


def test_a_dynamic_scale_joins_its_products_epilogue():
    text = "g (float[12,40] x) => (y) { p = MatMul (x, w) y = Add (p, b) }"
    product = tasks_of(quantised.dynamic(text, {"w": (40, 24), "b": (24,)}))[-1]
    assert (product.op, product.dtype, product.output_dtypes) == ("matmul", "int32", ["float32"])


def integer_product(weights, **constants):
    zeros = "".join(f", {name}" for name in constants)
    text = f"g (uint8[3,{len(weights)}] x) => (int32[3,2] y) {{ y = MatMulInteger (x, w{zeros}) }}"
    return save("m.onnx", text, {"w": weights, **constants})


@pytest.mark.parametrize(
    ("column", "may_saturate"),
    [([127, 1, -127, -1], False), ([127, -128, 64, 64], False), ([1, 1, 65, 64], True),
     ([1, 127, 127], True)],
)  # fmt: skip
def test_only_weights_that_cannot_saturate_are_marked_so(column, may_saturate):
    (task,) = tasks_of(integer_product(np.array([column, column], np.int8).T))
    assert task.operator.small_pairs == (not may_saturate)


def test_integer_sums_are_exact_past_what_float32_holds():
    weights = np.tile(np.array([255, 0], np.uint8), (2001, 1))
    zeros = {"zx": np.array(2, np.uint8), "zw": np.array([0, 255], np.uint8)}
    run = compiled(load_model(integer_product(weights, **zeros)))
    (sums,) = run(np.full((3, 2001), 255, np.uint8))
    assert sums.tolist() == [[253 * 255 * 2001, -253 * 255 * 2001]] * 3


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantising_an_input_rounds_ties_to_even_and_saturates(dtype):
    text = f"g (float[64] x) => ({dtype}[64] y) {{ y = QuantizeLinear (x, scale, zero) }}"
    scale, limits = np.float32(41), np.iinfo(dtype)
    run = compiled(load_model(save("m.onnx", text, {"scale": scale, "zero": np.array(3, dtype)})))
    steps = np.array([*np.arange(-30, 30) + 0.5, -1e30, 1e30, -np.inf, np.inf], np.float32)
    expected = np.clip(np.rint(steps) + 3, limits.min, limits.max)
    np.testing.assert_array_equal(run(steps * scale)[0], expected)


def test_a_products_codes_saturate_however_large_it_is():
    text = "g (float[4,1] x) => (uint8[4,32] y) { p = MatMul (x, w) y = QuantizeLinear (p, scale) }"
    constants = {"w": np.ones((1, 32), np.float32), "scale": np.float32(1)}
    run = compiled(load_model(save("m.onnx", text, constants)))
    (codes,) = run(np.array([[3e9], [-3e9], [np.inf], [254.6]], np.float32))
    assert codes.tolist() == [[code] * 32 for code in (255, 0, 255, 255)]


def test_zeros_are_quantised_dynamically_with_a_scale_of_one():
    text = "g (float[8] x) => (y, scale, zero) { y, scale, zero = DynamicQuantizeLinear (x) }"
    codes, scale, zero = compiled(load_model(save("m.onnx", text)))(np.zeros(8, np.float32))
    assert (codes.tolist(), scale, zero) == ([0] * 8, 1, 0)


@pytest.mark.parametrize(
    ("rows", "largest", "label"), [(1, 7, "4-bit"), (8, 100, "8-bit"), (9, 7, "matmul")]
)
def test_weights_stay_narrow_where_there_are_few_rows(rows, largest, label):
    text = f"""g (float[{rows},64] x) => (y) {{
        w = DequantizeLinear <axis = 0, block_size = 32> (codes, scales) y = MatMul (x, w) }}"""
    random = np.random.default_rng(0)
    codes = random.integers(-largest, largest, (64, 20), np.int8)
    constants = {"codes": codes, "scales": random.uniform(0.5, 1, (2, 20)).astype(np.float32)}
    path = save("m.onnx", text, constants, 21)
    assert [task.label().split()[0] for task in tasks_of(path)] == [label]
    assert compiled(load_model(path)).agreement().problem is None

"""Epilogues that TVM's analysis of integers would fail on, or take exponential time over."""

import numpy as np
import pytest

from farm.frontend.loading import load_model
from tests.support.kernels import compiled
from tests.support.networks import save

LINKS = {
    "sigmoid": "a{n} = Add (t{n}, w) t{next} = Sigmoid (a{n})",
    "tanh": "t{next} = Tanh (t{n})",
    "read twice": "a{n} = Mul (t{n}, t{n}) b{n} = Min (a{n}, w) t{next} = Max (b{n}, t{n})",
    "choice": "a{n} = Less (t{n}, w) b{n} = Erf (t{n}) t{next} = Where (a{n}, t{n}, b{n})",
}


@pytest.mark.parametrize("link", LINKS)
def test_a_long_chain_compiles(link):
    body = " ".join(LINKS[link].format(n=n, next=n + 1) for n in range(40))
    model = load_model(save("m.onnx", f"g (float[2,17] t0) => (t40) {{ {body} }}", {"w": (17,)}))
    assert compiled(model).agreement().problem is None


def test_relu6_before_padding_compiles_in_int8():
    text = """g (float[1,4,6,6] x) => (y) {
        q = QuantizeLinear (x, scale, zero) a = DequantizeLinear (q, scale, zero)
        w = DequantizeLinear (codes, scale) b = Conv (a, w) c = Clip (b, low, high)
        r = QuantizeLinear (c, scale, zero) d = DequantizeLinear (r, scale, zero)
        y = Pad (d, pads) }"""
    weights = {
        **{"scale": np.float32(0.05), "low": np.float32(0), "high": np.float32(6)},
        **{"zero": np.uint8(128), "pads": np.array([0, 0, 1, 1] * 2)},
        "codes": np.arange(-40, 40, 5, np.int8).reshape(4, 4, 1, 1),
    }
    model = load_model(save("m.onnx", text, weights))
    assert compiled(model).agreement().problem is None

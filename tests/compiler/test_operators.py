"""Each operator's lowering against ONNX Runtime, on inputs in both memory orders."""

import itertools

import numpy as np
import pytest

from farm.frontend.import_check import check_import
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from tests.support.networks import save


def floats(*values):
    return np.array(values, np.float32)


def integers(*values):
    return np.array(values, np.int64)


WEIGHTS = {
    "mixer": (6, 6, 1, 1),
    "w": (4, 6, 3, 2),
    "grouped": (12, 1, 3, 3),
    "depthwise": (6, 1, 3, 3),
    "transposed": (6, 2, 3, 4),
    "line": (5, 6, 3),
    "matrix": (10, 7),
    "stack": (6, 10, 3),
    "vector": (10,),
    "seven": (7,),
    "channel": (6,),
    "slopes": (6, 1, 1),
    "whole": (2, 6, 9, 10),
    "variance": floats(1, 2, 3, 4, 5, 6),
    "half": np.array(0.5, np.float32),
    "three": np.array(3, np.float32),
    "endless": np.array(np.inf, np.float32),
    "last": np.array(-1, np.int64),
    "picks": integers(4, -1, 0, 0),
    "rows": integers(-1, 10),
    "lines": integers(2, 6, 90),
    "cells": integers(1, 12, 9, 10),
    "pads": integers(0, 1, 2, 0, 0, 0, 1, 3),
    "starts": integers(1, -2),
    "ends": integers(99, -99),
    "axes": integers(1, -1),
    "steps": integers(2, -3),
    "parts": integers(1, 5),
    "sizes": integers(2, 6, 4, 23),
    "scales": floats(1, 1, 1.5, 0.75),
    "all_scales": floats(1, 2, 2, 3),
    "bigger": integers(3, 2, 6, 9, 10),
}
NATIVE = [
    "y = Conv <pads = [2,0,1,1], strides = [2,3], dilations = [2,1]> (x, w)",
    'y = Conv <auto_pad = "SAME_UPPER", strides = [2,1]> (x, w)',
    'y = Conv <auto_pad = "SAME_LOWER", strides = [1,3]> (x, w)',
    'y = Conv <auto_pad = "VALID", group = 6> (x, grouped)',
    "y = Conv <pads = [1,1,1,1], group = 6> (x, depthwise, channel)",
    "a = Reshape (x, lines) y = Conv <pads = [2,1], strides = [2]> (a, line)",
    "y = ConvTranspose <strides = [2,3], pads = [1,0,2,1], group = 3> (x, transposed, channel)",
    "y = ConvTranspose <strides = [2,2], dilations = [2,1], output_padding = [1,0]> "
    "(x, transposed)",
    "y = ConvTranspose <strides = [2,2], output_shape = [18,19]> (x, transposed)",
    'y = ConvTranspose <strides = [2,3], auto_pad = "SAME_UPPER"> (x, transposed)',
    "y = MaxPool <kernel_shape = [2,3], strides = [2,2], ceil_mode = 1> (x)",
    "y = MaxPool <kernel_shape = [3,3], dilations = [2,1], pads = [1,1,1,1]> (x)",
    'y = AveragePool <kernel_shape = [2,3], auto_pad = "SAME_LOWER"> (x)',
    "y = AveragePool <kernel_shape = [3,3], strides = [3,2], pads = [1,1,1,1], ceil_mode = 1, "
    "count_include_pad = 1> (x)",
    'y = LpPool <kernel_shape = [2,3], strides = [2,2], p = 1, auto_pad = "SAME_LOWER"> (x)',
    "y = GlobalAveragePool (x)",
    "y = GlobalMaxPool (x)",
    "y = ReduceMean <axes = [1, -1], keepdims = 0> (x)",
    "y = ReduceMax <axes = [1]> (x)",
    "y = ReduceSum (x)",
    "y = MatMul (x, matrix)",
    "y = MatMul (x, stack)",
    "y = MatMul (x, vector)",
    "a = Transpose <perm = [0,1,3,2]> (x) y = MatMul (x, a)",
    "a = Transpose <perm = [0,1,3,2]> (x) y = MatMul (vector, a)",
    "a = Reshape (x, rows) y = Gemm <alpha = 0.5, beta = 2.0> (a, matrix, seven)",
    "a = Reshape (x, rows) y = Gemm <transA = 1> (a, a)",
    "y = Softmax <axis = 1> (x)",
    "y = Softmax (x)",
    "y = LayerNormalization (x, vector, vector)",
    "y = InstanceNormalization (x, channel, variance)",
    "a = Relu (x) y = BatchNormalization (a, channel, variance, channel, variance)",
    "a = Sub (half, x) b = Div (a, three) c = Pow (b, three) y = Sum (a, b, c, whole)",
    "a = Abs (x) b = Add (a, half) c = Pow (b, half) d = Reciprocal (c) y = Div (three, d)",
    "a = Neg (x) b = Min (a, x, half) c = Max (b, slopes) y = Clip (c, , endless)",
    "a = PRelu (x, slopes) b = LeakyRelu (a) c = HardSwish (b) d = Erf (c) y = Tanh (d)",
    "a = Transpose <perm = [0,1,3,2]> (x) b = MatMul (a, x) c = Transpose <perm = [0,1,3,2]> (b) "
    "y = Add (b, c)",
    "a = GlobalAveragePool (x) b = Sigmoid (a) y = Mul (b, x)",
    "a = ReduceMax <axes = [2]> (x) b = ReduceMax <axes = [3]> (x) y = Mul (a, b)",
    "a = Slice (x, starts, ends, axes, steps) y = Relu (a)",
    "a, b = Split <axis = 1> (x, parts) y = Mul (a, b)",
    "a = Relu (x) y = Concat <axis = 1> (x, whole, a)",
    "y = Concat <axis = -2> (x, x)",
    "y = Gather <axis = 1> (x, last)",
    "y = Gather <axis = 2> (x, picks)",
    "y = Pad (x, pads, half)",
    "y = Expand (x, bigger)",
    "a = Greater (x, half) y = Where (a, x, whole)",
    "a = ArgMax <axis = 1> (x) y = Cast <to = 1> (a)",
    'y = Pad <mode = "edge"> (x, pads)',
    "y = Transpose (x)",
    "a = Reshape (x, cells) y = DepthToSpace <blocksize = 2> (a)",
    'a = Reshape (x, cells) y = DepthToSpace <blocksize = 2, mode = "CRD"> (a)',
    'y = Resize <mode = "nearest"> (x, , all_scales)',
    'y = Resize <mode = "cubic", exclude_outside = 1, cubic_coeff_a = -0.5> (x, , scales)',
    *(
        f'y = Resize <{mode}, coordinate_transformation_mode = "{transform}"> (x, , {target})'
        for mode, (transform, target) in itertools.product(
            ['mode = "linear"', 'mode = "cubic"', 'nearest_mode = "floor"', 'mode = "nearest"'],
            [("half_pixel", "scales"), ("asymmetric", ", sizes"), ("align_corners", ", sizes")],
        )
    ),
    "a = Exp (x) y = Softplus (a)",
    "y = LRN <size = 3, alpha = 0.5, beta = 0.6, bias = 2.0> (x)",
    "y = LogSoftmax <axis = 1> (x)",
    "y = GlobalLpPool (x)",
    "y = ReduceL1 <axes = [1, 3], keepdims = 0> (x)",
    "y = ReduceLogSumExp <axes = [2]> (x)",
    "y = ReduceProd <axes = [1]> (x)",
    'y = Einsum <equation = "ncyx->xn"> (x)',
    'y = Einsum <equation = "...x,xk"> (x, matrix)',
    'y = Einsum <equation = "ncyx, cxk -> kycn"> (x, stack)',
    'y = Einsum <equation = "ncyx,xk->xkn"> (x, matrix)',
    'y = Einsum <equation = "n...x,n...x->...n"> (x, x)',
]
IMPORTED = [
    "a = Abs (x) y = Pow (a, a)",
    'y = Einsum <equation = "ncyx,xk,xk->nk"> (x, matrix, matrix)',
]


def model_of(body, channels_last, opset=17):
    start = "x = Conv (data, mixer)" if channels_last else "x = Identity (data)"
    text = f"case (float[2,6,9,10] data) => (y) {{ {start} {body} }}"
    used = {name: weight for name, weight in WEIGHTS.items() if name in text}
    return load_model(str(save("case.onnx", text, used, opset)))


@pytest.mark.parametrize("body", NATIVE + IMPORTED)
def test_agrees_with_onnx_runtime(body):
    for channels_last in (False, True):
        model = model_of(body, channels_last)
        program = lower(model)
        assert check_import(model, program) < 2e-6
        assert any(call.task.op == "onnx" for call in program.calls) == (body in IMPORTED)


@pytest.mark.parametrize(
    "body",
    [
        "y = Gelu (x)",
        "y = AveragePool <kernel_shape = [3,2], dilations = [2,2], pads = [1,1,1,1]> (x)",
        "y = LpPool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1> (x)",
        "y = LpPool <kernel_shape = [2,3], strides = [3,2], dilations = [2,1], p = 3, "
        "ceil_mode = 1> (x)",
        'y = Gelu <approximate = "tanh"> (x)',
        'y = Resize <mode = "linear", antialias = 1> (x, , scales)',
        'y = Resize <mode = "cubic", antialias = 1> (x, , , sizes)',
    ],
)
def test_newer_opsets(body):
    model = model_of(body, channels_last=True, opset=21)
    assert check_import(model, lower(model)) < 2e-6

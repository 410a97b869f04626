"""Compiled models on the inputs where shortcuts show: flat, extreme, NaN, ties."""

import numpy as np
import pytest
from scipy import special

from farm.frontend.import_check import check_import
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.verify.accuracy import relative_error
from tests.support.kernels import compiled
from tests.support.networks import save

NAN, INF = np.nan, np.inf
ODD = np.array(
    [NAN, INF, -INF, 0, -0.0, 1, -1, 1e-8, -1e-8, 0.05, 5, -5, -20, -50, -85, 95, -200, -1e30], "f"
)


def run(body, *inputs, weights=None, opset=21):
    """The first output of a graph from x, and z if there is one, to y."""
    names = {"float32": "float", "float64": "double"}
    described = ", ".join(
        f"{names.get(a.dtype.name, a.dtype.name)}[{','.join(map(str, a.shape))}] {name}"
        for name, a in zip("xz", inputs, strict=False)
    )
    text = f"case ({described}) => (y) {{ {body} }}"
    return compiled(load_model(save("case.onnx", text, weights, opset)))(*inputs)[0]


def page(*shape):
    """White, with a few dark lines."""
    pixels = np.full(shape, 0.9, np.float32)
    pixels[..., 5::97, 20:-20] = 0.1
    return pixels


def normalised(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def ones(*shape):
    return np.ones(shape, np.float32)


ONE = {"w": ones(1), "b": 0 * ones(1)}
SUMS = {
    "mean of pixels": ("y = GlobalAveragePool (x)", {}, np.mean),
    "mean of each channel": (
        "a = Conv (x, w) y = GlobalAveragePool (a)",
        {"w": ones(3, 1, 1, 1)},
        np.mean,
    ),
    "pool": ("y = AveragePool <kernel_shape = [512,512]> (x)", {}, np.mean),
    "instance norm": ("y = InstanceNormalization (x, w, b)", ONE, lambda x: normalised(x, (2, 3))),
    "layer norm": (
        "y = LayerNormalization <axis = 2> (x, w)",
        {"w": ones(512, 512)},
        lambda x: normalised(x, (2, 3)),
    ),
    "softmax": ("a = Flatten (x) y = Softmax (a)", {}, special.softmax),
    "Gram matrix": ("a = Flatten (x) y = Gemm <transB = 1> (a, a)", {}, lambda x: (x * x).sum()),
    "convolution": ("y = Conv (x, w)", {"w": ones(2, 1, 512, 512)}, np.sum),
    "norm": ("y = ReduceL2 (x)", {}, lambda x: np.sqrt((x * x).sum())),
    "log softmax": ("a = Flatten (x) y = LogSoftmax (a)", {}, special.log_softmax),
    "variance": (
        "y = MeanVarianceNormalization (x)",
        {},
        lambda x: normalised(x, (2, 3), 0),
    ),
    "imported pool": ("y = GlobalLpPool <p = 3> (x)", {}, lambda x: np.cbrt((x**3).sum())),
    "imported product": (
        'y = Einsum <equation = "ncyx,ncyx,ncyx->nc"> (x, x, x)',
        {},
        lambda x: (x**3).sum(),
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_long_sums_do_not_drift(name):
    body, weights, exact = SUMS[name]
    x = page(1, 1, 512, 512)
    y = run(body, x, weights=weights).ravel()
    expected = np.broadcast_to(exact(x.astype(float)).ravel(), y.shape)
    assert relative_error(y, expected) < 5e-6


def test_a_flat_row_normalises_to_zero():
    body = "y = LayerNormalization <epsilon = 1e-12> (x, w)"
    x = np.linspace(0.1, 300, 50, dtype="f")[:, None] * ones(384)
    assert not run(body, x, weights={"w": ones(384)}).any()


@pytest.mark.parametrize(
    ("body", "exact"),
    [
        ("y = Relu (x)", lambda x: np.maximum(x, 0)),
        ("y = Max (x, zero)", lambda x: np.maximum(x, 0)),
        ("y = Min (zero, x)", lambda x: np.minimum(x, 0)),
        ("y = Max (x, z)", lambda x: np.maximum(x, x[::-1])),
        ("y = Min (x, z)", lambda x: np.minimum(x, x[::-1])),
        ("y = Mul (x, zero)", lambda x: x * 0),
        ("y = Div (x, zero)", lambda x: x / 0),
        ("a = Sub (x, x) y = Div (z, a)", lambda x: x[::-1] / (x - x)),
        ("a = Abs (x) y = Reciprocal (a)", lambda x: 1 / np.abs(x)),
        ("y = Pow (x, half)", lambda x: np.where(x == -INF, INF, np.sqrt(x))),
        ("y = Sigmoid (x)", special.expit),
        ("a = Sigmoid (x) y = Mul (x, a)", lambda x: x * special.expit(x)),
        ("y = Tanh (x)", np.tanh),
        ("y = Elu (x)", lambda x: np.where(x < 0, np.expm1(x), x)),
        ("y = Sign (x)", np.sign),
        ("y = Softplus (x)", lambda x: np.logaddexp(x, 0)),
        ("y = Atanh (x)", np.arctanh),
        ("y = ThresholdedRelu (x)", lambda x: np.where(x > 1, x, 0)),
        ("y = IsInf <detect_negative = 0> (x)", np.isposinf),
        ("y = IsInf <detect_positive = 0> (x)", np.isneginf),
    ],
)
def test_odd_values(body, exact):
    weights = {"zero": np.array(0, "f"), "half": np.array(0.5, "f")}
    with np.errstate(all="ignore"):
        expected = exact(ODD.astype(float))
    y = run(body, ODD, ODD[::-1].copy(), weights=weights)
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-44)


@pytest.mark.parametrize("op", ["Tanh", "Erf"])
def test_curves_reach_one_and_never_pass_it(op):
    y = run(f"y = {op} (x)", np.linspace(-12, 12, 100_001, dtype="f"))
    assert (y.min(), y[0], y[-1], y.max()) == (-1, -1, 1, 1)


def test_a_softmax_keeps_its_smallest_values():
    x = np.array([[0, -39, -41, -60, -86, -95, -1e4, -INF]], "f")
    y = run("a = Softmax (x) y = Log (a)", x)
    np.testing.assert_allclose(y[0], [*x[0, :6], -INF, -INF], atol=1e-3)


@pytest.mark.parametrize(
    "node", ["MaxPool <kernel_shape = [3,3]>", "GlobalMaxPool", "ReduceMax", "ReduceMin"]
)
def test_a_nan_anywhere_is_the_extreme(node):
    x = np.where(np.eye(9), NAN, 1).astype("f").reshape(9, 1, 3, 3)
    axes = ", axes" if node.startswith("Reduce") else ""
    assert np.isnan(run(f"y = {node} (x{axes})", x, weights={"axes": np.array([2, 3])})).all()


@pytest.mark.parametrize(
    "node",
    [
        "ConvTranspose <strides = [2,2]> (x, w)",
        "ConvTranspose <strides = [4,2], pads = [1,0,0,1]> (x, w)",
        "ConvTranspose <strides = [1,2], dilations = [2,3]> (x, w)",
        'Resize <mode = "linear", coordinate_transformation_mode = "asymmetric"> (x, , twice)',
        'Resize <mode = "linear", antialias = 1> (x, , less)',
    ],
)
@pytest.mark.parametrize("odd", [NAN, INF])
def test_an_odd_value_reaches_only_what_depends_on_it(node, odd):
    x = np.zeros((2, 1, 9, 9), "f")
    x[:, 0, 4, 4] = 1, odd
    scales = {"twice": np.array([1, 1, 2, 2], "f"), "less": np.array([1, 1, 0.7, 0.7], "f")}
    reached, y = run(f"y = {node}", x, weights={"w": ones(1, 2, 3, 3), **scales})
    np.testing.assert_array_equal(y, np.where(reached, odd, 0))


def test_gemm_ignores_an_addend_of_no_weight():
    y = run("y = Gemm <beta = 0.0> (x, x, z)", ones(2, 2), NAN * ones(2, 2))
    assert (y == 2).all()


@pytest.mark.parametrize(
    "node", ["Div (sum, count)", "GlobalAveragePool (x)", "AveragePool <kernel_shape = [41]> (x)"]
)
def test_a_whole_quotient_stays_whole(node):
    x = np.arange(256, dtype="f")[None, :, None] * ones(41)
    body = f"sum = ReduceSum (x, last) a = {node} y = Floor (a)"
    y = run(body, x, weights={"count": np.array(41, "f"), "last": np.array([-1])})
    assert y.ravel().tolist() == list(range(256))


@pytest.mark.parametrize("opset", [18, 21])
def test_a_group_norm_bears_an_offset(opset):
    x = (300 + np.random.default_rng(0).standard_normal((2, 4, 8, 8))).astype("f")
    scale = np.arange(1, 5 if opset == 21 else 3, dtype="f")
    body = "y = GroupNormalization <num_groups = 2> (x, w, w)"
    y = run(body, x, weights={"w": scale}, opset=opset)
    by_channel = np.repeat(scale, 4 // len(scale))[:, None, None]
    expected = normalised(x.astype(float).reshape(2, 2, -1), 2).reshape(x.shape)
    assert relative_error(y, (expected + 1) * by_channel) < 2e-5


def test_operators_that_tvm_imports_wrongly():
    x, z = np.array([-3, 3, 5], "f"), np.array([INF, INF, -3], "f")
    assert run("y = Mod (x, z)", x, z, opset=28).tolist() == [INF, 3, -1]
    x, z = np.array([255, 255, 255], "u4"), np.array([4, 32, 33], "u4")
    assert run('y = BitShift <direction = "RIGHT"> (x, z)', x, z).tolist() == [15, 0, 0]
    body = "a, b, c = DynamicQuantizeLinear (x) y = DequantizeLinear (a, b, c)"
    assert run(body, 0 * ones(4)).tolist() == [0] * 4
    assert run("a, y = Dropout (x)", ones(3)).tolist() == [True] * 3


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = ReduceSum (none, last)", [[0], [0]]),
        ("a = Relu (none) y = Concat <axis = 1> (x, a)", [[1, 1, 1], [1, 1, 1]]),
        ("a = Transpose (none) y = MatMul (none, a)", [[0, 0], [0, 0]]),
        ("y = Exp (none)", [[], []]),
    ],
)
def test_empty_tensors(body, expected):
    weights = {"last": np.array([1])}
    y = run(f"none = Slice (x, last, last, last) {body}", ones(2, 3), weights=weights)
    assert y.tolist() == expected


def test_every_sample_that_was_once_wrong_compiles_and_agrees(samples):
    paths = sorted((samples / "wrong").glob("*.onnx"))
    assert len(paths) >= 13
    for path in paths:
        model = load_model(path)
        check_import(model, lower(model))
        assert compiled(model).agreement().problem is None, path.name


@pytest.mark.parametrize("size", [512, 1024])
def test_the_sample_norms_are_close_to_float64(samples, size):
    model = load_model(samples / "wrong" / f"instance_norm_{size}.onnx")
    x, weights = page(1, 3, size, size), model.sample.network.weights
    mixed = np.einsum("fc,ncyx->nfyx", weights["w"][..., 0, 0].astype(float), x)
    expected = normalised(mixed, (2, 3)) * weights["s"][:, None, None] + weights["b"][:, None, None]
    assert relative_error(compiled(model)(x)[-1], expected) < 5e-6

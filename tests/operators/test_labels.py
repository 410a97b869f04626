import pytest

from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from tests.support import networks


@pytest.mark.parametrize(
    ("after", "named"),
    [
        ("y = Relu (p)", "+ReLU"),
        ("b = Add (p, bias) s = Add (b, x) y = Relu (s)", "+bias +add +ReLU"),
        ("y = Clip (p, zero, six)", "+ReLU6"),
        ("y = Max (p, six)", "+max"),
        ("s = Sigmoid (p) y = Mul (p, s)", "+SiLU"),
        ("s = Sigmoid (p) y = Mul (x, s)", "+Sigmoid +mul"),
        ("y = HardSwish (p)", "+HardSwish"),
        (
            "d = Div (p, root) e = Erf (d) a = Add (e, one) m = Mul (p, a) y = Mul (m, half)",
            "+GELU",
        ),
    ],
)
def test_a_label_names_activations_as_their_authors_do(after, named):
    text = f"""net (float[8,16] x) => (float[8,16] y)
        <float zero = {{0}}, float six = {{6}}, float one = {{1}}, float half = {{0.5}},
        float root = {{1.41421356}}> {{ p = MatMul (x, w) {after} }}"""
    path = networks.save("net.onnx", text, {"w": (16, 16), "bias": (16,)})
    (kernel,) = lower(load_model(path)).kernels.values()
    assert kernel.task.label() == f"matmul 8x16>16 {named}"

"""What each runtime takes of a quantised file."""

from dataclasses import dataclass

from farm.errors import InputError
from farm.precision.recipe import Form

# Their results hold only values of their first input, and so keep its scale.
MOVING = frozenset(
    (
        *("DepthToSpace", "Expand", "Flatten", "Gather", "MaxPool", "Pad", "Reshape", "Resize"),
        *("Slice", "SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze"),
    )
)
AVERAGES = ("AveragePool", "GlobalAveragePool")
_COMMON = MOVING | {"Add", "Clip", "Concat", "Conv", "Gemm", "Mul", "Relu", *AVERAGES}


@dataclass(frozen=True)
class Target:
    """It computes `operators` on integers of its `widths`, narrowest first, or else in `floats`.

    A CPU gains only from integer products, so there other nodes are quantised only where their
    inputs already are. With `has_shifts`, every scale is a power of two and weights have just one.
    """

    operators: frozenset[str]
    widths: tuple[Form, ...] = (Form.INT8,)
    floats: Form = Form.FLOAT32
    opset: int = 17
    is_cpu: bool = False
    has_shifts: bool = False


TARGETS = {
    "qnn": Target(
        _COMMON
        | {"ConvTranspose", "Div", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"}
        | {"LayerNormalization", "MatMul", "ReduceMean", "Sigmoid", "Softmax", "Sub", "Tanh"},
        widths=(Form.INT8, Form.INT16),
        floats=Form.FLOAT16,
        opset=21,  # the first with 16-bit QuantizeLinear
    ),
    "vitis": Target(_COMMON | {"ConvTranspose", "MatMul"}, has_shifts=True),
    "onnxruntime": Target(_COMMON | {"LeakyRelu", "Sigmoid"}, is_cpu=True),
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"--for is one of {', '.join(TARGETS)}, not {name!r}.")
    return TARGETS[name]

"""Finds the attributes and inputs of a node that the code which lowers it didn't read.

A node that has one is refused, so a form that farm doesn't know is never computed as another.
"""

from collections import UserDict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import helper
from onnxruntime.capi import _pybind_state

from farm.operators.onnx_node import Part

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
# All that these say is in the shapes and types of the node's inputs and results.
_IN_SHAPES: dict[str, tuple[Part, ...]] = {
    **dict.fromkeys(("ArgMax", "ArgMin", *(f"Reduce{r}" for r in _REDUCTIONS)), ("keepdims",)),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), ("ceil_mode",)),
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "DeformConv"), ("kernel_shape",)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), ("hidden_size",)),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), ("output_dtype",)),
    **dict.fromkeys(("AffineGrid", "CastLike", "Expand", "OneHot", "Squeeze"), (1,)),
    **dict.fromkeys(("TopK", "Unsqueeze"), (1,)),
    "Cast": ("to",),
    "DFT": ("onesided", 1),
    "EyeLike": ("dtype", 0),
    "Flatten": ("axis",),
    "MaxUnpool": ("kernel_shape", "pads", "strides", 2),
    "Reshape": ("allowzero", 1),
    "Resize": (3,),
    "STFT": ("onesided",),
    "Slice": (2,),
    "Split": ("num_outputs", 1),
}
# farm's answer is right for any value of these attributes, in any standard operator.
_HARMLESS = (
    *("momentum", "seed"),  # for training
    *("round_mode", "saturate"),  # for floats of 8 bits
    "stash_type",  # What farm keeps between an operator's steps is float32 or wider.
)


class NotingReads(UserDict[str, Any]):
    """Attributes, for code that takes them as a dictionary. The names it asks for go in `read`."""

    def __init__(self, attributes: Mapping[str, Any], read: set[Part]) -> None:
        self.read = read
        super().__init__(attributes)

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)


def unread(
    operator: str,
    opset: int,
    attributes: Mapping[str, Any],
    inputs: Sequence[object],
    read: Collection[Part],
) -> str:
    """Why the node must be refused, or else nothing. An input that is left out is None.

    An attribute at its schema's default is as good as left out.
    """
    known = {*read, *_IN_SHAPES.get(operator, ()), *(() if "." in operator else _HARMLESS)}
    names = [name for name in attributes if name not in known]
    positions = [at for at, given in enumerate(inputs) if given is not None and at not in known]
    if not (names or positions):
        return ""
    defaults, input_names = _schema(operator, opset)
    found = [
        f"{name} = {plain(attributes[name])}"
        for name in sorted(names)
        if plain(attributes[name]) != defaults.get(name)
    ]
    found += [f"the input {dict(enumerate(input_names)).get(at, at)}" for at in positions]
    return f"farm doesn't compute it with {' or '.join(found)}" if found else ""


def plain(value: Any) -> Any:
    """An attribute's value, with text for bytes and lists for tuples."""
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.decode() if isinstance(value, bytes) else value


@cache
def _schema(operator: str, opset: int) -> tuple[dict[str, Any], list[str]]:
    """Its attributes' defaults and its inputs' names: the standard's, or else ONNX Runtime's."""
    domain, _, name = operator.rpartition(".")
    schema: Any
    if not domain and onnx.defs.has(name, opset, ""):
        schema = onnx.defs.get_schema(name, opset)
    else:
        schemas = _pybind_state.get_all_operator_schema()
        schema = next((s for s in schemas if (s.domain, s.name) == (domain, name)), None)
    if schema is None:
        return {}, []
    stored = {name: each._default_value for name, each in schema.attributes.items()}
    protos = {name: onnx.AttributeProto.FromString(data) for name, data in stored.items()}
    defaults = {name: plain(helper.get_attribute_value(p)) for name, p in protos.items() if p.type}
    return defaults, [each.name for each in schema.inputs]

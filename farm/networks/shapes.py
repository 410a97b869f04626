"""Decides the shape of each input, and infers the rest."""

import difflib
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from farm.errors import InputError
from farm.networks.network import Network, TensorSpec, copy_of, subgraphs

Shape = tuple[int, ...]

MAX_INPUT_ELEMENTS = 2**28

_NOT_A_BATCH = re.compile("seq|len|time|token|frame|sample|height|width", re.IGNORECASE)


@dataclass(frozen=True)
class DeclaredInput:
    """An axis is a size or a symbol ("" if it has no name). `axes` is None if the rank is open."""

    name: str
    axes: tuple[int | str, ...] | None
    dtype: str


def declared_inputs(network: Network) -> list[DeclaredInput]:
    graph = network.proto.graph
    for value in (*graph.input, *graph.output):
        kind = value.type.WhichOneof("value")
        untyped_output = kind is None and value not in graph.input
        if not untyped_output and _dtype(value) in (None, "object"):
            raise InputError(
                f"{value.name!r} is not a tensor of numbers, which is all that a compiled model "
                "takes and returns. Export the model without it."
            )
    return [DeclaredInput(value.name, _axes(value), str(_dtype(value))) for value in graph.input]


def check_names(flag: str, given: Iterable[str], inputs: Sequence[DeclaredInput]) -> None:
    names = [declared.name for declared in inputs]
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1)
            raise InputError(
                f"{flag} names {name!r}, but the model's inputs are: {', '.join(names)}."
                + (f" Did you mean {close[0]!r}?" if close else "")
            )


def choose_shapes(
    inputs: Sequence[DeclaredInput], given: Mapping[str, Shape], defaults: Mapping[str, int]
) -> tuple[tuple[TensorSpec, ...], list[str]]:
    """The inputs with static shapes, and notices of what was assumed.

    A shape given for one input also fixes the axes of others that share its symbols. `defaults`
    has sizes for symbols that nothing else fixes.
    """
    sizes = dict(defaults)
    for declared in inputs:
        if declared.name in given:
            _check_fits(declared, given[declared.name])
            sizes.update(_symbol_sizes(declared, given[declared.name]))
    specs, batched, unresolved = [], [], []
    for declared in inputs:
        axes = given.get(declared.name, declared.axes)
        if axes is not None:
            axes = tuple(sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in axes)
            if (batch := _batch_axis(declared)) is not None and isinstance(axes[batch], str):
                axes = (*axes[:batch], 1, *axes[batch + 1 :])
                batched.append(declared.name)
        if axes is None or any(isinstance(axis, str) for axis in axes):
            unresolved.append(DeclaredInput(declared.name, axes, declared.dtype))
        else:
            specs.append(TensorSpec(declared.name, tuple(map(int, axes)), declared.dtype))
    if unresolved:
        raise _needs_shapes(unresolved)
    for spec in specs:
        if math.prod(spec.shape) > MAX_INPUT_ELEMENTS:
            raise InputError(
                f"The input {spec.name!r} would be {format_shape(spec.shape)}, and the limit is "
                f"{MAX_INPUT_ELEMENTS:,} elements. Give a smaller --shape."
            )
    notice = f"The symbolic batch of {', '.join(batched)} is set to 1. --shape gives another."
    return tuple(specs), [notice] if batched else []


def with_inputs(network: Network, inputs: Sequence[TensorSpec]) -> Network:
    """The network with these input shapes, and with no other recorded shape to contradict them."""
    proto = copy_of(network.proto)
    for value, spec in zip(proto.graph.input, inputs, strict=True):
        value.type.CopyFrom(
            helper.make_tensor_type_proto(value.type.tensor_type.elem_type, spec.shape)
        )
    forget_shapes(proto.graph)
    return Network(proto, network.weights)


def infer_tensors(network: Network) -> dict[str, TensorSpec]:
    """Every value whose shape is static."""
    graph = _inferred(network, data_prop=True)
    tensors = {
        name: TensorSpec(name, array.shape, array.dtype.name)
        for name, array in network.weights.items()
    }
    for value in (*graph.input, *graph.value_info, *graph.output):
        axes, dtype = _axes(value), _dtype(value)
        if dtype and axes is not None and all(isinstance(axis, int) for axis in axes):
            tensors[value.name] = TensorSpec(value.name, tuple(map(int, axes)), dtype)
    return tensors


def infer_dtypes(network: Network) -> dict[str, np.dtype]:
    """Every tensor's type, whether or not its shape is static."""
    graph = _inferred(network, data_prop=False)
    values = (*graph.input, *graph.value_info, *graph.output)
    inferred = {value.name: np.dtype(dtype) for value in values if (dtype := _dtype(value))}
    return {**inferred, **{name: array.dtype for name, array in network.weights.items()}}


def half_tensors(network: Network) -> set[str]:
    return {name for name, dtype in infer_dtypes(network).items() if dtype == np.float16}


def _inferred(network: Network, data_prop: bool) -> onnx.GraphProto:
    outline = network.outline()
    for node in outline.graph.node:
        if node.op_type == "DynamicQuantizeLSTM":  # Inference would stop at it.
            node.domain, node.op_type = "", "LSTM"
            del node.input[8:]
    try:
        return onnx.shape_inference.infer_shapes(outline, data_prop=data_prop).graph
    except onnx.shape_inference.InferenceError as error:
        reason = str(error).removeprefix("[ShapeInferenceError] ").strip()
        raise InputError(f"The model is not valid: {reason}\nExport it again.") from None


def format_shape(axes: Iterable[int | str]) -> str:
    return "x".join(str(axis) if axis != "" else "?" for axis in axes)


def _axes(value: onnx.ValueInfoProto) -> tuple[int | str, ...] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else _symbol(dim.dim_param)
        for dim in value.type.tensor_type.shape.dim
    )


def _symbol(name: str) -> str:
    """Some exporters give every open axis the same placeholder, which ties nothing together."""
    return "" if name in ("?", "-1", "None") else name


def _dtype(value: onnx.ValueInfoProto) -> str | None:
    element = value.type.tensor_type.elem_type
    known = element in helper.get_all_tensor_dtypes()
    return helper.tensor_dtype_to_np_dtype(element).name if known else None


def _symbol_sizes(declared: DeclaredInput, shape: Shape) -> dict[str, int]:
    pairs = zip(declared.axes or (), shape, strict=False)
    return {axis: size for axis, size in pairs if axis and isinstance(axis, str)}


def _batch_axis(declared: DeclaredInput) -> int | None:
    """The axis that is called a batch, else a first axis that isn't called something else."""
    symbols = {i: axis for i, axis in enumerate(declared.axes or ()) if isinstance(axis, str)}
    named = [index for index, symbol in symbols.items() if "batch" in symbol.lower()]
    if named:
        return named[0]
    return 0 if 0 in symbols and not _NOT_A_BATCH.search(symbols[0]) else None


def _check_fits(declared: DeclaredInput, shape: Shape) -> None:
    if any(size < 1 for size in shape):
        raise InputError(f"The sizes of {declared.name!r} must be 1 or more, not {shape}.")
    if declared.axes is None:
        return
    if len(shape) != len(declared.axes) or any(
        isinstance(axis, int) and axis != size
        for axis, size in zip(declared.axes, shape, strict=True)
    ):
        raise InputError(
            f"The model's input {declared.name!r} is {format_shape(declared.axes) or 'a scalar'}, "
            f"so it can't be {format_shape(shape) or 'a scalar'}. Only symbolic axes can be "
            "chosen: for another size, export the model again."
        )


def _needs_shapes(inputs: Sequence[DeclaredInput]) -> InputError:
    described, flags = [], []
    for declared in inputs:
        axes = declared.axes
        described.append(f"{declared.name} is {format_shape(axes) if axes else 'of any shape'}")
        guess = 224 if axes is None or len(axes) == 4 else 128
        example = [guess if isinstance(a, str) else a for a in axes or (1, 3, "", "")]
        flags.append(f"--shape {shlex.quote(f'{declared.name}={format_shape(example)}')}")
    return InputError(
        f"Kernels are tuned for fixed sizes, but {'; '.join(described)}. "
        f"Give the sizes that you will use, such as: {' '.join(flags)}"
    )


def forget_shapes(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for node in graph.node:
        for body in subgraphs(node):
            forget_shapes(body)

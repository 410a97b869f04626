"""Passes that hold for every target: batch norms are folded, and layer norms are put together."""

import collections

import numpy as np

from farm.frontend.typed_model import Editor, TypedModel
from farm.ir.graph import Value
from farm.ir.strides import Array
from farm.networks.network import attribute

# A shift that shrinks a bias by more than this undoes an addition that was there to round the sums.
_MOST_CANCELLED = 1e3


def fold(model: TypedModel) -> TypedModel:
    edit = Editor(model)
    readers = collections.Counter(model.graph.outputs)
    readers.update(value for node in model.graph.nodes for value in node.inputs)
    following = {x: v for v, s in model.sources.items() if (x := s.inputs[0]) and readers[x] == 1}
    for value, source in model.sources.items():
        if source.node.op_type == "Conv":
            _fold_into_convolution(model, edit, value, following)
        elif layer_norm := _layer_norm(model, value):
            *inputs, epsilon = layer_norm
            edit.replace(value, edit("LayerNormalization", *inputs, epsilon=epsilon))
    return edit.result()


def _fold_into_convolution(
    model: TypedModel, edit: Editor, conv: Value, following: dict[Value, Value]
) -> None:
    """Each channel's scale and shift after a convolution go into its weights and its bias."""
    image, *parameters = filter(None, model.sources[conv].inputs)
    weights, *given = arrays = [_array(model, value) for value in parameters]
    if weights is None or any(array is None for array in arrays):
        return
    last, scale = conv, np.ones(len(weights))
    bias = np.asarray(given[0], np.float64) if given else None
    while last in following and (step := _affine(model, following[last])):
        factor, shift = step
        scaled = None if bias is None else bias * factor
        moved = scaled if shift is None else shift if scaled is None else scaled + shift
        if scaled is not None and moved is not None:
            reach = np.abs(moved).max() + np.abs(weights).max() * np.abs(scale * factor).max()
            if np.abs(scaled).max() > _MOST_CANCELLED * reach:
                break
        last, scale, bias = following[last], scale * factor, moved
    if last == conv:
        return
    by_filter = scale.reshape(-1, *[1] * (weights.ndim - 1))
    with np.errstate(all="ignore"):
        folded = [a.astype(weights.dtype) for a in (weights * by_filter, bias) if a is not None]
    if all(np.isfinite(array).all() for array in folded):
        edit.replace(last, edit.again(conv, image, *folded), named_after=conv)


def _affine(model: TypedModel, value: Value) -> tuple[Array, Array | None] | None:
    """The scale and the shift of each channel, if they are all that the value's operator does."""
    source = model.sources[value]
    x, *others = filter(None, source.inputs)
    arrays = [a.astype(np.float64) for v in others if (a := _array(model, v)) is not None]
    if not arrays or len(arrays) < len(others) or x.shape != value.shape:
        return None
    one_each = (x.shape[1], *[1] * (len(x.shape) - 2))
    is_by_channel = arrays[0].shape in (one_each, (1, *one_each))
    match source.node.op_type:
        case "BatchNormalization" if not attribute(source.node, "training_mode", 0):
            scale, bias, mean, variance = arrays
            factor = scale / np.sqrt(variance + attribute(source.node, "epsilon", 1e-5))
            return factor, bias - mean * factor
        case "Mul" if is_by_channel or not arrays[0].ndim:
            return arrays[0].ravel(), None
        case "Add" if is_by_channel:
            return np.ones(1), arrays[0].ravel()
    return None


def _layer_norm(model: TypedModel, value: Value) -> tuple[Value, Array, Array, float] | None:
    """Its input, scale, bias and epsilon. Before opset 17, ONNX had no operator for it."""

    def inputs(of: Value | None, op_type: str) -> list[Value]:
        source = model.sources.get(of) if of else None
        return [*filter(None, source.inputs)] if source and source.node.op_type == op_type else []

    def with_constant(of: Value | None, op_type: str) -> tuple[Value | None, Array]:
        pair = inputs(of, op_type)
        for varying, constant in (pair, pair[::-1]) if pair else ():
            if (array := _array(model, constant)) is not None:
                return varying, array
        return None, np.zeros(0)

    def averaged(of: Value | None) -> Value | None:
        terms = next(iter(inputs(of, "ReduceMean")), None)
        return terms if of and terms and of.shape == (*terms.shape[:-1], 1) else None

    scaled, bias = with_constant(value, "Add")
    normal, scale = with_constant(scaled, "Mul")
    centred, deviation = inputs(normal, "Div") or (None, None)
    x, mean = inputs(centred, "Sub") or (None, None)
    variance, epsilon = with_constant(next(iter(inputs(deviation, "Sqrt")), None), "Add")
    base, exponent = inputs(averaged(variance), "Pow") or (None, None)
    if not (x and exponent and base == centred and averaged(mean) == x):
        return None
    is_square = np.array_equal(np.ravel(model.graph.constants.get(exponent, 0)), [2])
    fits = x.shape == value.shape and scale.shape == bias.shape == x.shape[-1:]
    if is_square and fits and epsilon.size == 1:
        return x, scale, bias, float(epsilon.item())
    return None


def _array(model: TypedModel, value: Value) -> Array | None:
    """A constant's, unless it is stored quantised."""
    return None if value in model.sources else model.graph.constants.get(value)

"""The pass that puts a model's layers in a recipe's forms, with standard ONNX operators."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from farm.frontend.exporter import to_onnx
from farm.frontend.model import Model
from farm.frontend.typed_model import Editor, TypedModel
from farm.ir.graph import Value
from farm.ir.task import Shape
from farm.networks.network import Array
from farm.precision.layers import BLOCK, Layer, find_layers, output_axis, weights_by_channel
from farm.precision.recipe import ActivationGrid, Form, Recipe
from farm.precision.weights import Rounded, round_weights

_COARSELY_LOST_BITS = 16  # of float32's 24


def rewritten(model: Model, recipe: Recipe, is_coarse: bool = False) -> Model:
    """The model in the recipe's forms. It keeps the float model's identity and samples.

    If it `is_coarse`, a float16 layer's input keeps three bits fewer. That adds as much error to
    each sum as 64 roundings would, so it stands in for a device that sums in float16.
    """
    pools = [node for node in model.graph.graph.node if node.op_type == "MaxPool"]
    layers = [*find_layers(model), *(Layer(node, (), node.input[0], 1) for node in pools)]
    order = {name: at for at, node in enumerate(model.graph.graph.node) for name in node.output}
    layers.sort(key=lambda layer: order[layer.output])
    lowered = in_forms(model, layers, recipe, is_coarse)
    network, typed = to_onnx(lowered, model.network)
    return replace(model, graph=network.proto, weights=network.weights, typed=typed)


def in_forms(
    model: Model, layers: Iterable[Layer], recipe: Recipe, is_coarse: bool = False
) -> TypedModel:
    """`layers` are in the graph's order."""
    rewrite = _Rewrite(model, recipe, is_coarse)
    for layer in layers:
        if (form := recipe.forms.get(layer.output, Form.FLOAT32)) is not Form.FLOAT32:
            rewrite.op.replace(model.typed.names[layer.output], rewrite.in_form(layer, form))
    return rewrite.op.result()


class _Rewrite:
    def __init__(self, model: Model, recipe: Recipe, is_coarse: bool) -> None:
        self._is_coarse = is_coarse
        self.op, self._grids = Editor(model.typed), recipe.grids
        self._names, self._weights = model.typed.names, model.weights
        self._conversions: dict[tuple[str, ...], Value] = {}

    def in_form(self, layer: Layer, form: Form) -> Value:
        names, result = [name for name in layer.node.input if name], self._names[layer.output]
        if form is Form.FLOAT16:
            half = self.op.again(result, *map(self._halved, names))
            return self.op("Cast", half, to=TensorProto.FLOAT)
        if layer.is_table:
            return self._with_integer_rows(layer)
        if layer.is_product:
            return self._with_integer_weights(layer, form)
        inputs = (self._rounded(layer) if n == layer.source else self._names[n] for n in names)
        return self.op.again(result, *inputs)

    def _halved(self, name: str) -> Value | Array:
        if name in self._weights:
            return self._weights[name].astype(np.float16)
        value = self._names[name]
        if self._is_coarse:  # Veltkamp's splitting
            large = self.op("Mul", value, np.array(2**_COARSELY_LOST_BITS + 1, np.float32))
            value = self.op("Sub", large, self.op("Sub", large, value))
        return self._shared(("float16", name), "Cast", value, to=TensorProto.FLOAT16)

    def _with_integer_weights(self, layer: Layer, form: Form) -> Value:
        op, result = self.op, self._names[layer.output]
        source, weights_name, *bias = filter(None, layer.node.input)
        weights, axis = self._weights[weights_name], output_axis(layer)
        rounding = Form.WEIGHTS8 if form is Form.STORED8 else form
        rounded = round_weights(weights_by_channel(layer, weights), rounding, self._grids[source])
        inputs = (
            self._unscaled(layer) if form.is_integer else self._names[source],
            self._dequantised(rounded, weights.shape, axis),
        )
        shift = rounded.shift + self._weights[bias[0]] if bias else rounded.shift
        if layer.node.op_type == "MatMul":
            return op("Add", op.again(result, *inputs), shift)
        return op.again(result, *inputs, shift)

    def _dequantised(self, rounded: Rounded, shape: Shape, axis: int) -> Value:
        """The output channels lie along `axis`. Blocks become rows, which every opset can scale."""
        op, quantised, scales = self.op, rounded.quantised, rounded.scales.ravel()
        if len(scales) == len(quantised):
            stored = (quantised.T if axis else quantised).reshape(shape)
            return op("DequantizeLinear", np.ascontiguousarray(stored), scales, axis=axis)
        blocks = op("DequantizeLinear", quantised.reshape(-1, BLOCK), scales, axis=0)
        weights = op("Reshape", blocks, np.array(quantised.shape))
        return op("Transpose", weights) if axis else weights

    def _with_integer_rows(self, layer: Layer) -> Value:
        """Each row of the table has its own scale, so that a rare one is as exact as the others."""
        op, table, rows = self.op, self._weights[layer.weights], self._names[layer.source]
        scales = np.abs(table).max(axis=1, keepdims=True) / np.float32(127)
        scales[scales < np.finfo(np.float32).tiny] = 1
        picked = op("Gather", np.rint(table / scales).astype(np.int8), rows)
        steps = op("DequantizeLinear", picked, np.array(1, np.float32))
        return op("Mul", steps, op("Gather", scales, rows))

    def _unscaled(self, layer: Layer) -> Value:
        """The layer's quantised input less its zero point. The weights carry its scales."""
        one, zero = (
            np.array(1, np.float32),
            np.array(self._grids[layer.source].zero_point, np.uint8),
        )
        quantised = self._quantised(layer, layer.source)
        return self._shared(("unscaled", layer.source), "DequantizeLinear", quantised, one, zero)

    def _rounded(self, layer: Layer) -> Value:
        """The layer's input, quantised and dequantised. A pool's has the grid of its result."""
        grid = layer.output if layer.node.op_type == "MaxPool" else layer.source
        inputs = self._quantised(layer, grid), *_scales_and_zeros(self._grids[grid])
        key = "rounded", layer.source, grid
        return self._shared(key, "DequantizeLinear", *inputs, axis=layer.axis)

    def _quantised(self, layer: Layer, grid: str) -> Value:
        inputs = self._names[layer.source], *_scales_and_zeros(self._grids[grid])
        key = "quantised", layer.source, grid
        return self._shared(key, "QuantizeLinear", *inputs, axis=layer.axis)

    def _shared(self, key: tuple[str, ...], op_type: str, *inputs: Any, **attributes: Any) -> Value:
        """A tensor's readers share its conversion."""
        if key not in self._conversions:
            self._conversions[key] = self.op(op_type, *inputs, **attributes)
        return self._conversions[key]


def _scales_and_zeros(grid: ActivationGrid) -> tuple[Array, Array]:
    return grid.scales, np.full(grid.scales.shape, grid.zero_point, np.uint8)

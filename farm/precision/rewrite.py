"""Writes a recipe into a model, as standard QuantizeLinear, DequantizeLinear and Cast nodes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from farm.frontend.model import Model
from farm.networks.network import Array, Network, TensorSpec, copy_of
from farm.networks.shapes import infer_dtypes
from farm.networks.writer import Builder, value_info
from farm.precision.layers import (
    BLOCK,
    Layer,
    find_layers,
    output_axis,
    shape_of,
    weights_by_channel,
)
from farm.precision.recipe import Form, Recipe
from farm.precision.weights import round_weights

_BLOCKS_OPSET = 21  # the first with a scale for each block


def rewritten(model: Model, recipe: Recipe) -> Model:
    """The model in the recipe's forms. It keeps the float model's identity and samples."""
    rewrite = Rewrite(model, model.graph.graph.node, find_layers(model), recipe)
    network = rewrite.network((s.name for s in model.inputs), (s.name for s in model.outputs))
    return replace(
        model, graph=network.proto, weights=dict(network.weights), tensors=rewrite.tensors
    )


def has_blocks(model: Model) -> bool:
    """Whether the model can be brought to an opset with a scale for each block of weights."""
    try:
        _with_blocks(Network(model.graph, model.weights))
    except (RuntimeError, version_converter.ConvertError):
        return False
    return True


class Rewrite:
    """The given nodes of a model, with their layers in the recipe's forms.

    New nodes have the name of the layer that they serve, and `tensors` describes their results.
    """

    def __init__(
        self, model: Model, nodes: Iterable[onnx.NodeProto], layers: Sequence[Layer], recipe: Recipe
    ) -> None:
        self._model, self._recipe = model, recipe
        self._new = Builder(weights=model.weights)
        self._written: set[str] = set()
        self.tensors = dict(model.tensors)
        by_output = {layer.output: layer for layer in layers}
        for node in nodes:
            form = recipe.forms.get(node.output[0], Form.FLOAT32)
            if form is Form.FLOAT32:
                self._new.nodes.append(node)
                continue
            is_pool = node.op_type == "MaxPool"
            self._layer = (
                Layer(node, (), node.input[0], 1) if is_pool else by_output[node.output[0]]
            )
            # A pool's input is quantised with the grid of its result.
            self._gridded = self._layer.output if is_pool else self._layer.source
            if form is Form.FLOAT16:
                self._in_float16()
            elif self._layer.is_product:
                self._with_integer_weights(form)
            else:
                source = self._layer.source
                self._itself([self._rounded() if name == source else name for name in node.input])

    def network(self, inputs: Iterable[str], outputs: Iterable[str]) -> Network:
        typed = (list(map(self._typed, names)) for names in (inputs, outputs))
        network = self._new.network(self._model.graph, *typed)
        return _with_blocks(network) if Form.WEIGHTS4 in self._recipe.forms.values() else network

    def _in_float16(self) -> None:
        layer = self._layer
        inputs = [self._halved(name) for name in layer.node.input if name]
        result = self._itself(inputs, f"{layer.output} (float16 result)", "float16")
        self._add("Cast", [result], layer.output, layer.output, to=TensorProto.FLOAT)

    def _halved(self, name: str) -> str:
        half = f"{name} (float16)"
        if name in self._model.weights:
            return self._constant(half, self._new.weights[name].astype(np.float16))
        return self._add("Cast", [name], half, name, "float16", to=TensorProto.FLOAT16)

    def _with_integer_weights(self, form: Form) -> None:
        layer = self._layer
        source, weights_name, *bias = filter(None, layer.node.input)
        weights, axis = self._new.weights[weights_name], output_axis(layer)
        grid = self._recipe.grids[self._gridded]
        rounded = round_weights(weights_by_channel(layer, weights), form, grid)
        quantised, scales = (a.T if axis else a for a in (rounded.quantised, rounded.scales))
        layout: dict[str, Any]
        if form is Form.WEIGHTS4:
            layout = {"axis": 1 - axis, "block_size": BLOCK}
        else:
            layout, scales = {"axis": axis}, scales.ravel()
        name = f"{layer.output} (weights)"
        stored = [
            self._constant(f"{name} codes", quantised.reshape(weights.shape)),
            self._constant(f"{name} scales", scales),
        ]
        inputs = [
            self._unscaled() if form.is_integer else source,
            self._add("DequantizeLinear", stored, name, weights_name, **layout),
        ]
        shift = rounded.shift + self._new.weights[bias[0]] if bias else rounded.shift
        corrected = self._constant(f"{layer.output} (bias)", shift)
        if layer.node.op_type == "MatMul":
            product = self._itself(inputs, f"{layer.output} (product)")
            self._add("Add", [product, corrected], layer.output, layer.output)
        else:
            self._itself([*inputs, corrected])

    def _unscaled(self) -> str:
        """The layer's quantised input less its zero point. The weights carry its scales."""
        source, zero_point = self._layer.source, self._recipe.grids[self._gridded].zero_point
        inputs = [
            self._quantised(),
            self._constant("(one)", np.array(1, np.float32)),
            self._constant(f"(zero point {zero_point})", np.array(zero_point, np.uint8)),
        ]
        return self._add("DequantizeLinear", inputs, f"{inputs[0]} steps", source)

    def _rounded(self) -> str:
        """The layer's input, quantised and dequantised."""
        layer, inputs = self._layer, [self._quantised(), *self._grid()]
        name = f"{inputs[0]} values"
        return self._add("DequantizeLinear", inputs, name, layer.source, axis=layer.axis)

    def _quantised(self) -> str:
        layer = self._layer
        name, inputs = f"{layer.source} (uint8 as {self._gridded})", [layer.source, *self._grid()]
        return self._add("QuantizeLinear", inputs, name, layer.source, "uint8", axis=layer.axis)

    def _grid(self) -> list[str]:
        name = self._gridded
        grid = self._recipe.grids[name]
        zero_points = np.full(grid.scales.shape, grid.zero_point, np.uint8)
        return [
            self._constant(f"{name} (scales)", grid.scales),
            self._constant(f"{name} (zero points)", zero_points),
        ]

    def _itself(self, inputs: list[str], output: str = "", dtype: str = "float32") -> str:
        """The layer's own operator, on other inputs."""
        node = self._layer.node
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        output = output or node.output[0]
        return self._add(node.op_type, inputs, output, node.output[0], dtype, **attributes)

    def _add(
        self,
        operator: str,
        inputs: list[str],
        output: str,
        shaped_like: str,
        dtype: str = "float32",
        **attributes: Any,
    ) -> str:
        """Adds a node unless its output exists, so that a tensor's readers share its conversion."""
        if output not in self._written:
            self._written.add(output)
            self.tensors[output] = TensorSpec(output, shape_of(shaped_like, self._model), dtype)
            self._new.add(operator, *inputs, output=output, name=self._layer.name, **attributes)
        return output

    def _constant(self, name: str, array: Array) -> str:
        self.tensors[name] = TensorSpec(name, array.shape, array.dtype.name)
        return self._new.constant(name, np.asarray(array, order="C"))

    def _typed(self, name: str) -> onnx.ValueInfoProto:
        if (known := self._new.weights.get(name, self.tensors.get(name))) is not None:
            return value_info(name, known.dtype, known.shape)
        if name in self._dtypes:  # The data decides its shape.
            return value_info(name, self._dtypes[name])
        return helper.make_empty_tensor_value_info(name)

    @cached_property
    def _dtypes(self) -> dict[str, np.dtype]:
        return infer_dtypes(Network(self._model.graph, self._model.weights))


def _with_blocks(network: Network) -> Network:
    """Converts to an opset with blocked scales, hiding them from ONNX's converter meanwhile."""
    if network.opset >= _BLOCKS_OPSET:
        return network
    outline = network.outline()
    blocked = {}
    for node in outline.graph.node:
        if node.op_type == "DequantizeLinear" and any(
            a.name == "block_size" for a in node.attribute
        ):
            blocked[node.output[0]] = onnx.NodeProto.FromString(node.SerializeToString())
            del node.attribute[:]
    converted = version_converter.convert_version(outline, _BLOCKS_OPSET)
    nodes = [blocked.get(node.output[0], node) for node in copy_of(converted).graph.node]
    del converted.graph.node[:], converted.graph.value_info[:]
    for node in nodes:
        if node.op_type == "Constant":  # An attribute that has become an input.
            value = numpy_helper.to_array(node.attribute[0].t)
            converted.graph.initializer.append(numpy_helper.from_array(value, node.output[0]))
        else:
            converted.graph.node.append(node)
    converted.ir_version = max(converted.ir_version, 10)
    return network.with_outline(converted)

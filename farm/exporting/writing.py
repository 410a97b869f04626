"""Writes nodes in their widths, between standard QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto

from farm.exporting import shifts
from farm.exporting.grids import Grid, make_grids
from farm.exporting.groups import Lowerable, Observed, ceiling, operands
from farm.exporting.preparing import Prepared
from farm.exporting.targets import Target
from farm.networks.network import Array, attributes
from farm.networks.writer import Builder
from farm.precision.layers import Layer, weights_by_channel
from farm.precision.recipe import ActivationGrid, Form, Forms
from farm.precision.weights import Rounded, round_weights

_LARGEST_BIAS = 2**30  # in steps of its sums, which have 32 bits
# A Hexagon rescales a layer's sums by a factor of few bits, which at 16 bits can cost more than all
# the rounding. The weights' scales make it a multiple of 1/256 of a power of two, and so exact.
_FACTOR_STEPS = 256
# Their second input is a factor of 8 bits at either width, and their third a bias.
_WITH_BIAS = ("ConvTranspose", "LayerNormalization")


class Quantiser:
    """A calibrated float model, which can be written in any widths."""

    def __init__(
        self, model: Prepared, observed: Observed, lowerable: Lowerable, target: Target
    ) -> None:
        self.model, self.lowerable, self.target = model, lowerable, target
        self.spreads, self._rows = observed.spreads, observed.rows
        self.grids = {
            width: make_grids(model, self.spreads, lowerable, target, width)
            for width in target.widths
        }
        self._rounded: dict[str, Rounded] = {}

    def write(self, nodes: Iterable[onnx.NodeProto], forms: Forms) -> Builder:
        """`forms` is by each node's first output. Results keep their names, in float32."""
        writer = _Writer(self)
        for node in nodes:
            is_lowerable = node.output[0] in self.lowerable.nodes
            writer.node(node, forms[node.output[0]] if is_lowerable else Form.FLOAT32)
        return writer.new

    def parameters(self, layer: Layer, width: Form) -> list[tuple[Array, Array]]:
        """The integers and the scales of its weights, and of its corrected bias."""
        if layer.output not in self._rounded:
            self._rounded[layer.output] = self._round(layer)
        rounded, grids = self._rounded[layer.output], self.grids[width]
        weights, bias = (self.model.weights[name] for name in layer.node.input[1:])
        integers, scales = rounded.quantised.reshape(weights.shape), rounded.scales.ravel()
        bias, steps = bias + rounded.shift, scales * np.float32(grids[layer.source].scale)
        if self.target.has_shifts:
            scale = shifts.bias_scale(bias, float(steps[0]), grids[layer.output].scale)
            return [(integers, scales[0]), (Grid(scale, 0, "int8").quantise(bias), np.array(scale))]
        return [(integers, scales), (Grid(1, 0, "int32").quantise(bias / steps), steps)]

    def _round(self, layer: Layer) -> Rounded:
        """Weights have 8 bits at either width."""
        weights, bias = (self.model.weights[name] for name in layer.node.input[1:])
        finest = self.grids[self.target.widths[-1]]
        source, result = finest[layer.source].scale, finest[layer.output].scale
        by_channel, spread = weights_by_channel(layer, weights), self.spreads[layer.source]

        def adjusted(scales: Array) -> Array:
            if self.target.has_shifts:
                return np.full_like(scales, shifts.weight_scale(weights, source, result))
            # A channel whose weights are nearly 0 still needs room for its bias.
            least = np.maximum(np.abs(bias), result) / (source * _LARGEST_BIAS)
            scales = np.maximum(scales, least.reshape(scales.shape))
            fractions, powers = np.frexp(scales.astype(np.float64) * source / result)
            factors = np.ldexp(np.ceil(fractions * _FACTOR_STEPS) / _FACTOR_STEPS, powers)
            return np.asarray(factors * result / source, np.float32)

        means = (spread.total / spread.count).astype(np.float32)
        unscaled = ActivationGrid(np.ones_like(means), 0, means)
        # On x86 without VNNI, ONNX Runtime's kernels saturate, except the depthwise ones.
        saturates = self.target.is_cpu and by_channel.shape[1:3] != (1, 1)
        form = Form.INT7 if saturates else Form.INT8
        return round_weights(by_channel, form, unscaled, adjusted, self._rows.get(layer.source))


class _Writer:
    def __init__(self, quantiser: Quantiser) -> None:
        self._quantiser, self._model = quantiser, quantiser.model
        self.new = Builder(weights=quantiser.model.weights)
        self._versions: dict[tuple[str, Form], str] = {}  # a tensor's name in each width it has

    def node(self, node: onnx.NodeProto, form: Form) -> None:
        if form is Form.FLOAT32:
            self._in_float32(node)
        elif form is Form.FLOAT16:
            self._in_float16(node)
        else:
            self._in_integers(node, form)

    def _in_float32(self, node: onnx.NodeProto) -> None:
        is_product = node.op_type in ("Conv", "ConvTranspose", "Gemm")
        if is_product and self._versions:
            # ONNX Runtime rounds the float weights of a product that it finds between quantised
            # tensors. A sum of one term is a copy that it doesn't look through.
            copy = self.new.add("Sum", node.input[0], output=f"{node.output[0]} (input)")
            self._copy(node, [copy, *node.input[1:]], node.output)
        else:
            self.new.nodes.append(node)

    def _in_float16(self, node: onnx.NodeProto) -> None:
        halved = node.input[:1] if node.op_type == "Resize" else node.input
        inputs = [
            self._read(name, Form.FLOAT16)
            if name in halved and self._model.is_float(name)
            else name
            for name in node.input
        ]
        results = [f"{name} (float16)" for name in node.output]
        self._copy(node, inputs, results)
        for name, result in zip(node.output, results, strict=True):
            self._versions[name, Form.FLOAT16] = result
            self.new.add("Cast", result, output=name, to=TensorProto.FLOAT)

    def _in_integers(self, node: onnx.NodeProto, width: Form) -> None:
        lowerable, target = self._quantiser.lowerable, self._quantiser.target
        name, results = node.output[0], [f"{name} (unrounded)" for name in node.output]
        if name in lowerable.unrounded:
            self._copy(node, self._inputs(node, width), node.output)
            return
        if not (node.input[0] in lowerable.unrounded and ceiling(node, self._model)):
            self._copy(node, self._inputs(node, width), results)
        elif target.has_shifts:
            self._copy(node, node.input, results)
        else:  # The ends of its grid do a ReLU's work.
            results = [node.input[0]]
        if target.has_shifts and (factor := shifts.average_factor(node, self._model)):
            constant = self.new.constant(f"{name} (factor)", np.array(factor, np.float32))
            results = [self.new.add("Mul", results[0], constant, output=f"{name} (scaled)")]
        for name, result in zip(node.output, results, strict=True):
            self._versions[name, width] = self._round(name, result, width, name)

    def _inputs(self, node: onnx.NodeProto, width: Form) -> list[str]:
        quantiser, weights = self._quantiser, self._model.weights
        if layer := quantiser.model.weighted.get(node.output[0]):
            pairs = zip(node.input[1:], quantiser.parameters(layer, width), strict=True)
            return [self._read(layer.source, width), *(self._stored(n, *p) for n, p in pairs)]
        source, *others = node.input
        if node.op_type == "MatMul":  # Qualcomm's provider would narrow the second one unasked.
            return [self._read(source, width), self._read(others[0], Form.INT8)]
        if node.op_type in _WITH_BIAS and all(name in weights for name in others):
            inputs = [self._read(source, width), *(self._read(n, Form.INT8) for n in others[:1])]
            if quantiser.target.has_shifts:
                return inputs + [self._read(name, width) for name in others[1:]]
            step = (
                quantiser.grids[width][source].scale * quantiser.grids[Form.INT8][others[0]].scale
            )
            for bias in others[1:]:
                integers = Grid(step, 0, "int32").quantise(weights[bias])
                inputs.append(self._stored(f"{node.output[0]} (bias)", integers, np.array(step)))
            return inputs
        quantised = operands(node, self._model)
        return [self._read(name, width) if name in quantised else name for name in node.input]

    def _read(self, name: str, form: Form) -> str:
        """The tensor in that width. Its readers share the conversion."""
        if (name, form) not in self._versions:
            version, values = f"{name} ({form})", self._model.weights.get(name)
            if form is Form.FLOAT16 and values is not None:
                self.new.constant(version, values.astype(np.float16))
            elif form is Form.FLOAT16:
                self.new.add("Cast", name, output=version, to=TensorProto.FLOAT16)
            elif values is not None:
                grid = self._quantiser.grids[form][name]
                version = self._stored(
                    version, grid.quantise(values), np.array(grid.scale), grid.zero_point
                )
            else:
                self._round(name, name, form, version)
            self._versions[name, form] = version
        return self._versions[name, form]

    def _round(self, name: str, source: str, width: Form, output: str) -> str:
        """Quantises `source` with the grid of `name`, and dequantises it."""
        grid, label = self._quantiser.grids[width][name], f"{name} ({width})"
        given = self._grid(label, np.array(grid.scale), grid.zero_point, grid.dtype)
        integers = self.new.add("QuantizeLinear", source, *given, output=f"{label} integers")
        return self.new.add("DequantizeLinear", integers, *given, output=output)

    def _stored(self, name: str, integers: Array, scales: Array, zero_point: int = 0) -> str:
        """A constant that the file holds as integers, with one scale or one for each output."""
        given = self._grid(name, scales, zero_point, integers.dtype.name)
        stored, axis = self.new.constant(f"{name} integers", integers), 0 if scales.ndim else None
        return self.new.add("DequantizeLinear", stored, *given, output=f"{name} values", axis=axis)

    def _grid(self, name: str, scales: Array, zero_point: int, dtype: str) -> list[str]:
        return [
            self.new.constant(f"{name} scale", np.asarray(scales, np.float32)),
            self.new.constant(f"{name} zero point", np.full(scales.shape, zero_point, dtype)),
        ]

    def _copy(self, node: onnx.NodeProto, inputs: Iterable[str], outputs: Iterable[str]) -> None:
        first, *others = outputs
        self.new.add(node.op_type, *inputs, output=first, name=node.name, **attributes(node))
        self.new.nodes[-1].output.extend(others)

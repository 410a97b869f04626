"""Writes a QDQ network of images as a LiteRT model, with the same codes, scales and zero points.

LiteRT's converters quantise a float model afresh, which would be another model.
"""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema

from farm.frontend.model import Model
from farm.networks.network import Array

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_BINARY = {"Add": "ADD", "Mul": "MUL", "Sub": "SUB", "Div": "DIV"}


class _Converter:
    """An operator between quantisers runs on int8 codes. Images have their channels last."""

    def __init__(self, model: Model) -> None:
        self.model, self.graph, self.file = model, schema.SubGraphT(), schema.ModelT()
        self.graph.tensors, self.graph.operators = [], []
        self.file.buffers, self.file.operatorCodes = [schema.BufferT()], []
        nodes = model.graph.graph.node
        self.producers = {name: node for node in nodes for name in node.output}
        self.quantisers = {n.input[0]: n for n in nodes if n.op_type == "QuantizeLinear"}
        self.written: dict[tuple[str, bool], int] = {}  # by name, and whether channels are last
        self.unquantised: dict[str, int] = {}

    def convert(self) -> bytes:
        (image,) = self.model.inputs
        self.graph.inputs = [self.tensor(image.shape)]
        codes = self.result(image.name, last=False)
        self.operator("QUANTIZE", self.graph.inputs, [codes])
        for node in self.model.graph.graph.node:
            if not node.op_type.endswith("uantizeLinear"):
                self.layer(node)
        self.graph.outputs = [self.floats(spec.name) for spec in self.model.outputs]
        self.file.version, self.file.subgraphs = 3, [self.graph]
        builder = flatbuffers.Builder()
        builder.Finish(self.file.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def layer(self, node: onnx.NodeProto) -> None:
        op, x, y = node.op_type, node.input[0], node.output[0]
        given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        if op in _BINARY and not self.is_between_quantisers(node):
            return self.in_float(node, given)
        last = (self.producers[x].input[0], True) in self.written
        shape = self.model.tensors[y].shape
        if op in ("Conv", "MaxPool"):
            self.window(node, given)
        elif op == "Gemm":
            assert given["transB"]
            inputs = [self.codes(name, False) for name in node.input]
            self.operator("FULLY_CONNECTED", inputs, [self.result(y, False)], "FullyConnected")
        elif op in _BINARY:
            inputs = [self.codes(name, last) for name in node.input]
            self.operator(_BINARY[op], inputs, [self.result(y, last)], op)
        elif op == "Sigmoid":
            self.operator("LOGISTIC", [self.codes(x, last)], [self.result(y, last)])
        elif op == "GlobalAveragePool":
            inputs = [self.codes(x, True), self.numbers([1, 2])]
            self.operator("MEAN", inputs, [self.result(y, True)], "Reducer", keepDims=True)
        elif op == "Concat":
            result, axis = self.result(y, last), self.axis(given["axis"], last)
            inputs = [self.on_grid_of(self.codes(name, last), result) for name in node.input]
            self.operator("CONCATENATION", inputs, [result], "Concatenation", axis=axis)
        elif op == "Split":
            start, axis = 0, given.get("axis", 0)
            for part in node.output:
                self.part(x, part, axis, start, last)
                start += self.model.tensors[part].shape[axis]
        elif op == "Slice":
            (start,), _, (axis,) = (self.model.weights[name] for name in node.input[1:4])
            self.part(x, y, axis, start, last)
        elif op == "Resize":
            assert given["mode"] == b"nearest"
            self.moved("RESIZE_NEAREST_NEIGHBOR", x, y, True, shape[2:], "ResizeNearestNeighbor")
        elif op in ("Reshape", "Flatten"):
            self.moved("RESHAPE", x, y, False, shape)
        elif op == "Transpose":
            self.moved("TRANSPOSE", x, y, False, given["perm"])
        else:
            self.in_float(node, given)

    def is_between_quantisers(self, node: onnx.NodeProto) -> bool:
        sources = {self.producers.get(name, onnx.NodeProto()).op_type for name in node.input}
        return sources == {"DequantizeLinear"} and node.output[0] in self.quantisers

    def window(self, node: onnx.NodeProto, given: dict[str, Any]) -> None:
        x, (rows, columns) = self.codes(node.input[0], True), given.get("strides", (1, 1))
        size, pads = given["kernel_shape"], given.get("pads", [0] * 4)
        is_same = (rows, columns) == (1, 1) and pads == [extent // 2 for extent in size] * 2
        if any(pads) and not is_same:
            # The padding is the zero point, which a max pool after a ReLU never prefers.
            widths = np.int32([[0, 0], pads[::2], pads[1::2], [0, 0]])
            padded = self.like(x, self.graph.tensors[x].shape + widths.sum(1))
            self.operator("PAD", [x, self.numbers(widths)], [padded])
            x = padded
        padding = schema.Padding.SAME if is_same else schema.Padding.VALID
        options = {"padding": padding, "strideH": rows, "strideW": columns}
        result = self.result(node.output[0], True)
        if node.op_type == "MaxPool":
            options |= {"filterHeight": size[0], "filterWidth": size[1]}
            self.operator("MAX_POOL_2D", [x], [result], "Pool2D", **options)
            return
        is_depthwise = given.get("group", 1) > 1
        weights = self.stored(node.input[1], (1, 2, 3, 0) if is_depthwise else _TO_LAST)
        if node.input[2:]:
            bias = self.stored(node.input[2], (0,))
        else:
            scales = self.graph.tensors[weights].quantization.scale
            scales = scales * self.graph.tensors[x].quantization.scale
            zeros = np.zeros(len(scales), np.int32)
            bias = self.tensor(zeros.shape, "INT32", self.grid(scales, zeros), zeros)
        if is_depthwise:
            kind, options = (
                ("DEPTHWISE_CONV_2D", "DepthwiseConv2D"),
                options | {"depthMultiplier": 1},
            )
        else:
            kind = ("CONV_2D", "Conv2D")
        self.operator(kind[0], [x, weights, bias], [result], kind[1], **options)

    def in_float(self, node: onnx.NodeProto, given: dict[str, Any]) -> None:
        """What the file leaves in float, and the few whose int8 kernels fix their scales."""
        inputs, shape = list(map(self.floats, node.input)), self.model.tensors[node.output[0]].shape
        floats = self.tensor(shape)
        if node.op_type == "Softmax":
            order = list(range(len(shape)))
            axis = given.get("axis", -1)
            order[axis], order[-1] = order[-1], order[axis]
            rows = self.transposed(inputs[0], order)
            shares = self.like(rows, self.graph.tensors[rows].shape)
            self.operator("SOFTMAX", [rows], [shares], "Softmax", beta=1.0)
            floats = self.transposed(shares, order)
        elif node.op_type == "MatMul":
            self.operator("BATCH_MATMUL", inputs, [floats], "BatchMatMul")
        elif node.op_type in _BINARY:
            self.operator(_BINARY[node.op_type], inputs, [floats], node.op_type)
        else:
            raise NotImplementedError(f"{node.op_type} isn't converted")
        self.unquantised[node.output[0]] = floats
        if node.output[0] in self.quantisers:
            self.operator("QUANTIZE", [floats], [self.result(node.output[0], False)])

    def part(self, x: str, y: str, axis: int, start: int, last: bool) -> None:
        source, shape = self.codes(x, last), self.shape(y, last)
        begin = np.zeros(len(shape), np.int32)
        begin[self.axis(axis, last)] = start
        cut = self.like(source, shape)
        self.operator("SLICE", [source, self.numbers(begin), self.numbers(shape)], [cut])
        self.finish(cut, y, last)

    def moved(self, op: str, x: str, y: str, last: bool, how: Sequence[int], *options: str) -> None:
        source = self.codes(x, last)
        result = self.like(source, self.shape(y, last))
        self.operator(op, [source, self.numbers(how)], [result], *options)
        self.finish(result, y, last)

    def finish(self, codes: int, y: str, last: bool) -> None:
        key = self.quantisers[y].output[0], last
        self.written[key] = self.on_grid_of(codes, self.result(y, last))

    def on_grid_of(self, codes: int, other: int) -> int:
        ours, theirs = (self.graph.tensors[each].quantization for each in (codes, other))
        if (ours.scale, ours.zeroPoint) == (theirs.scale, theirs.zeroPoint):
            return codes
        result = self.like(other, self.graph.tensors[codes].shape)
        self.operator("QUANTIZE", [codes], [result])
        return result

    def codes(self, floats: str, last: bool) -> int:
        """The codes that the tensor is dequantised from."""
        name = self.producers[floats].input[0]
        if name in self.model.weights:
            return self.stored(floats, _TO_LAST if last else range(self.model.weights[name].ndim))
        if (name, last) not in self.written:
            other = self.written[name, not last]
            self.written[name, last] = self.transposed(other, _TO_LAST if last else _TO_FIRST)
        return self.written[name, last]

    def floats(self, name: str) -> int:
        shape = self.model.tensors[name].shape
        if name in self.model.weights:
            return self.tensor(shape, data=self.model.weights[name])
        if name in self.unquantised:
            return self.unquantised[name]
        result = self.tensor(shape)
        self.operator("DEQUANTIZE", [self.codes(name, False)], [result])
        return result

    def result(self, floats: str, last: bool) -> int:
        """The codes that the tensor is quantised to."""
        node = self.quantisers[floats]
        grid = self.grid(*(self.model.weights[name] for name in node.input[1:]))
        self.written[node.output[0], last] = self.tensor(self.shape(floats, last), "INT8", grid)
        return self.written[node.output[0], last]

    def stored(self, floats: str, order: Sequence[int]) -> int:
        codes, *grid = (self.model.weights[name] for name in self.producers[floats].input)
        codes = (codes ^ 128).view(np.int8) if codes.dtype == np.uint8 else codes
        codes, quantisation = codes.transpose(order), self.grid(*grid)
        quantisation.quantizedDimension = list(order).index(0) if grid[0].size > 1 else 0
        return self.tensor(codes.shape, codes.dtype.name.upper(), quantisation, codes)

    def transposed(self, source: int, order: Sequence[int]) -> int:
        result = self.like(source, self.graph.tensors[source].shape[list(order)])
        self.operator("TRANSPOSE", [source, self.numbers(order)], [result])
        return result

    def shape(self, name: str, last: bool) -> Sequence[int]:
        shape = self.model.tensors[name].shape
        return [shape[axis] for axis in _TO_LAST] if last else shape

    def axis(self, axis: int, last: bool) -> int:
        return _TO_LAST.index(axis % 4) if last else axis

    def grid(self, scales: Array, zeros: Array) -> Any:
        grid = schema.QuantizationParametersT()
        grid.scale = scales.ravel()
        grid.zeroPoint = zeros.astype(np.int64).ravel() - 128 * (zeros.dtype == np.uint8)
        return grid

    def numbers(self, values: Any) -> int:
        array = np.array(values, np.int32)
        return self.tensor(array.shape, "INT32", data=array)

    def like(self, other: int, shape: Sequence[int]) -> int:
        grid = self.graph.tensors[other].quantization
        return self.tensor(shape, "INT8" if grid else "FLOAT32", grid)

    def tensor(
        self, shape: Sequence[int], kind: str = "FLOAT32", grid: Any = None, data: Any = None
    ) -> int:
        tensor = schema.TensorT()
        tensor.shape, tensor.quantization = np.array(shape, np.int32), grid
        tensor.type, tensor.name = getattr(schema.TensorType, kind), str(len(self.graph.tensors))
        if data is not None:
            tensor.buffer = len(self.file.buffers)
            self.file.buffers.append(schema.BufferT())
            self.file.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def operator(
        self, op: str, inputs: list[int], outputs: list[int], kind: str = "", **options: Any
    ) -> None:
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, op)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex = len(self.file.operatorCodes)
        operator.inputs, operator.outputs = inputs, outputs
        if kind:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            operator.builtinOptions = getattr(schema, f"{kind}OptionsT")()
            vars(operator.builtinOptions).update(options)
        self.file.operatorCodes.append(code)
        self.graph.operators.append(operator)


def convert(model: Model) -> bytes:
    """Raises NotImplementedError for a network of another kind."""
    readers = {n.op_type for n in model.graph.graph.node if model.inputs[0].name in n.input}
    if len(model.inputs) > 1 or readers != {"QuantizeLinear"}:
        raise NotImplementedError("only QDQ networks of images are converted")
    return _Converter(model).convert()

"""Nodes that no rule covers: TVM's importer lowers each, alone, to one TIR function."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import tvm
from onnx import TensorProto as Proto
from tvm import relax, s_tir, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from farm.host.faults import HOST_ERRORS, last_line
from farm.host.quiet import quietly
from farm.ir.source import ImportedFunction
from farm.ir.strides import Array
from farm.networks import decompositions
from farm.networks.network import Network, copy_of, network_of, with_nodes
from farm.networks.unread import NotingReads, unread
from farm.networks.writer import Builder, decompose
from farm.operators.onnx_node import Part, Unsupported

UNKNOWN = "TVM doesn't implement this operator"
# A float32 sum of more terms drifts. Products have the templates' limit: float64 costs them most.
_LONGEST_SUM, _LONGEST_PRODUCT = 512, 5120
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "MatMul", "Gemm")
_SELECTIONS = ("ArgMax", "ArgMin", "Hardmax", "MaxPool", "ReduceMax", "ReduceMin")


@lru_cache(maxsize=256)
def import_node(alone: bytes) -> ImportedFunction:
    model = onnx.load_from_string(alone)
    (node,) = model.graph.node
    if node.op_type not in onnx_frontend._get_convert_map():
        raise Unsupported(UNKNOWN)
    with quietly():  # TVM also warns when a failure's traceback is freed.
        try:
            return _source_of(model, alone)
        except HOST_ERRORS:
            raise
        except Unsupported as failure:
            reason = str(failure)
        except Exception as error:  # the importer raises anything, from KeyError to AssertionError
            reason = f"TVM can't import it: {last_line(error)}"
    raise Unsupported(reason)


def _source_of(model: onnx.ModelProto, alone: bytes) -> ImportedFunction:
    network = decompose(plain := network_of(model), decompositions.BEFORE_TVM)
    function, constants = _import(network)
    if _needs_float64(model.graph.node[0], model.graph.output[0], function):
        network = _in_float64(network)
        function, constants = _import(network)
    parameters = tuple(_spec(parameter.ty) for parameter in function.params)
    first_output = len(model.graph.input) + len(constants)
    wanted = [_onnx_spec(output) for output in model.graph.output]
    if [(math.prod(shape), dtype) for shape, dtype in parameters[first_output:]] != wanted:
        raise Unsupported("TVM gives its result another shape or type than ONNX Runtime does")
    text = tvm.ir.save_json(function)
    return ImportedFunction(
        alone, text, parameters, tuple(constants), is_mended=network is not plain
    )


class _Inputs(onnx_frontend.onnx_input):  # type: ignore[misc]
    """The positions that are asked for go in `read`."""

    def __init__(self, inputs: list[Any], read: set[Part]) -> None:
        super().__init__(inputs)
        self._given, self._read = inputs, read

    def __getitem__(self, at: int | slice) -> Any:
        positions = range(len(self))
        self._read.update(positions[at] if isinstance(at, slice) else positions[at:][:1])
        return self._given[at]

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))


class _Importer(onnx_frontend.ONNXGraphImporter):  # type: ignore[misc]
    """TVM's own ignores what it doesn't know of a node."""

    def _convert_operator(
        self, op_name: str, inputs: list[Any], attrs: dict[str, Any], opset: int
    ) -> Any:
        read: set[Part] = {"tvm_custom"}
        noted = _Inputs(inputs, read), NotingReads(attrs, read)
        result = super()._convert_operator(op_name, *noted, opset)
        if (wanted := attrs.get("output_shape")) and not any(attrs.get("pads", ())):
            # It says nothing if a ConvTranspose has that shape anyway.
            read.update(["output_shape"] if _spec(result.ty)[0][2:] == wanted else [])
        if reason := unread(op_name, opset, attrs, inputs, read):
            raise Unsupported(reason)
        return result


def _import(network: Network) -> tuple[Any, list[Array]]:
    module = _Importer({}, "float32").from_onnx(network.whole().graph, network.opset)
    module = relax.transform.DecomposeOpsForInference()(module)
    return _fuse(relax.transform.LegalizeOps()(module))


def _needs_float64(node: onnx.NodeProto, result: onnx.ValueInfoProto, function: Any) -> bool:
    """Whether it keeps a sum that would drift."""
    _, dtype = _onnx_spec(result)
    if not dtype.startswith(("float16", "float32")) or node.op_type in _SELECTIONS:
        return False
    lengths = [1]
    schedule = s_tir.Schedule(function)
    for block in map(schedule.get, schedule.get_child_blocks(schedule.get_sblock("root"))):
        summed = (axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce)
        lengths.append(math.prod(int(axis.dom.extent) for axis in summed))
    if dtype == "float16":
        return max(lengths) > 1
    return max(lengths) > (_LONGEST_PRODUCT if node.op_type in _PRODUCTS else _LONGEST_SUM)


def _in_float64(network: Network) -> Network:
    """The same between casts, with its constants widened."""
    graph = copy_of(network.proto).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.output)}
    wide = {name: f"{name}w" for name in types if types[name] in (Proto.FLOAT, Proto.FLOAT16)}
    weights = network.weights.items()
    new = Builder((), {n: a.astype(np.float64) if a.dtype.kind == "f" else a for n, a in weights})
    for name in (value.name for value in graph.input if value.name in wide):
        new.add("Cast", name, output=wide[name], to=Proto.DOUBLE)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [wide.get(name, name) for name in names]
        new.nodes.append(node)
    for name in (value.name for value in graph.output if value.name in wide):
        new.add("Cast", wide[name], output=name, to=types[name])
    return Network(with_nodes(network.proto, new.nodes), new.weights)


@relax.expr_functor.mutator
class _ConstantLifter(relax.PyExprMutator):  # type: ignore[misc]
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.parameters: list[Any] = []
        self.arrays: list[Array] = []

    def visit_generic_const_(self, constant: Any) -> Any:
        if not isinstance(constant.value, tvm.runtime.Tensor):
            return constant
        self.parameters.append(relax.Var(f"constant{len(self.arrays)}", constant.ty))
        self.arrays.append(constant.value.numpy())
        return self.parameters[-1]


def _fuse(module: Any) -> tuple[Any, list[Array]]:
    """All of main's calls as one function, whose last inputs are main's constants."""
    lifter = _ConstantLifter(module)
    main = relax.analysis.remove_all_unused(module["main"])
    lifted = lifter.visit_expr(main)
    inner = relax.Function([*lifted.params, *lifter.parameters], lifted.body, lifted.ret_ty)
    del module["main"]
    builder = relax.BlockBuilder(module)
    callee = builder.add_func(inner.with_attr("Primitive", 1), "node")
    parameters = [relax.Var(f"p{number}", p.ty) for number, p in enumerate(inner.params)]
    with builder.function("main", parameters):
        with builder.dataflow():
            result = builder.emit_output(callee(*parameters))
        builder.emit_func_output(result)
    function = relax.transform.FuseTIR()(builder.get())["node"]
    if not isinstance(function, tirx.PrimFunc) or "call_packed" in function.script():
        raise Unsupported("TVM computes it with a library that devices don't have")
    return function, lifter.arrays


def _spec(buffer: Any) -> tuple[tuple[int, ...], str]:
    return tuple(int(extent) for extent in buffer.shape), str(buffer.dtype)


def _onnx_spec(value: onnx.ValueInfoProto) -> tuple[int, str]:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return math.prod(axis.dim_value for axis in tensor.shape.dim), dtype.name

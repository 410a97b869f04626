"""A graph with its weights held apart, so that graph passes never copy them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Array = NDArray[Any]

STANDARD_DOMAINS = ("", "ai.onnx")

# Shape inference reads the values of small tensors: shapes, axes, scales.
_LARGEST_INLINE = 1024


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Network:
    """`proto` has no initializers: they are in `weights`."""

    proto: onnx.ModelProto
    weights: dict[str, Array]

    @property
    def opset(self) -> int:
        versions = (o.version for o in self.proto.opset_import if o.domain in STANDARD_DOMAINS)
        return max(versions, default=0)

    def large_weights(self) -> dict[str, Array]:
        """The weights for which `outline` has only a placeholder."""
        return {
            name: array
            for name, array in self._used_weights().items()
            if array.size > _LARGEST_INLINE and array.dtype.isbuiltin == 1 and array.dtype != object
        }

    def _used_weights(self) -> dict[str, Array]:
        """ONNX Runtime drops the others, and then refuses to be given their values."""
        graph = self.proto.graph
        used = {name for node in graph.node for name in reads(node)}
        used.update(value.name for value in graph.output)
        return {name: array for name, array in self.weights.items() if name in used}

    def outline(self) -> onnx.ModelProto:
        """A valid model in which the large weights are marked as external data."""
        proto = copy_of(self.proto)
        large = self.large_weights()
        for name, array in self._used_weights().items():
            if name in large:
                tensor = proto.graph.initializer.add(
                    name=name,
                    dims=array.shape,
                    data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                    data_location=TensorProto.EXTERNAL,
                )
                tensor.external_data.add(key="location", value="held-apart")
            else:
                proto.graph.initializer.append(numpy_helper.from_array(array, name))
        return proto

    def whole(self) -> onnx.ModelProto:
        """A model that holds all its weights."""
        proto = copy_of(self.proto)
        for name, array in self.weights.items():
            proto.graph.initializer.append(numpy_helper.from_array(array, name))
        return proto

    def with_outline(self, outline: onnx.ModelProto) -> "Network":
        """Takes back an outline that a pass rewrote."""
        added = {
            tensor.name: numpy_helper.to_array(tensor)
            for tensor in outline.graph.initializer
            if tensor.name not in self.weights
        }
        return split(outline, {**self.weights, **added})


def split(proto: onnx.ModelProto, weights: dict[str, Array]) -> Network:
    """Drops `proto`'s initializers, whose values are in `weights`."""
    inputs = [value for value in proto.graph.input if value.name not in weights]
    del proto.graph.initializer[:]
    del proto.graph.input[:]
    proto.graph.input.extend(inputs)
    # Below IR version 4, initializers have to be listed as inputs.
    proto.ir_version = max(proto.ir_version, 4)
    # A message keeps the memory of its deleted fields for as long as it lives.
    return Network(copy_of(proto), weights)


def network_of(whole: onnx.ModelProto) -> Network:
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in whole.graph.initializer}
    return split(copy_of(whole), weights)


def copy_of(proto: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(proto.SerializeToString())


def with_nodes(proto: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> onnx.ModelProto:
    changed = copy_of(proto)
    del changed.graph.node[:]
    changed.graph.node.extend(nodes)
    return changed


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """The nodes of a graph and of the branches and loop bodies in it."""
    for node in graph.node:
        yield node
        for body in subgraphs(node):
            yield from nested_nodes(body)


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what the nodes in it take from outside."""
    names = list(node.input)
    for body in subgraphs(node):
        own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        read = [name for inner in body.node for name in reads(inner)]
        names += [name for name in (*read, *(v.name for v in body.output)) if name not in own]
    return names

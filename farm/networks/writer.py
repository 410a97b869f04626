"""Replaces nodes by others that compute the same."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from farm.networks import shapes
from farm.networks.network import Array, Network, copy_of
from farm.networks.unread import NotingReads, unread
from farm.operators.onnx_node import Part


class Writer:
    """Writes the nodes that take one node's place. `x` is its first input, of type `dtype`.

    The last nodes give its outputs. If none is written, or a part isn't `read`, it stays.
    """

    def __init__(
        self, node: onnx.NodeProto, dtypes: Mapping[str, np.dtype], network: Network
    ) -> None:
        self.node, self.x, self.dtypes, self.opset = node, node.input[0], dtypes, network.opset
        self.read: set[Part] = set(range(len(node.input)))
        self.given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        self.attributes = NotingReads(self.given, self.read)
        self.get = self.attributes.get
        self.weights = network.weights
        self.nodes: list[onnx.NodeProto] = []
        self.new_weights: dict[str, Array] = {}

    @property
    def dtype(self) -> np.dtype:
        """Raises UnknownType, after which the node stays."""
        if self.x not in self.dtypes:
            raise UnknownType
        return self.dtypes[self.x]

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """An input is a name, an array, a number of the first input's type, or a list of sizes."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        while names and not names[-1]:
            names.pop()
        name = f"{self.node.output[0]}/{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def itself(self, op: str | None = None) -> str:
        """The node as it is, or with another operator."""
        return self(op or self.node.op_type, *self.node.input, **self.attributes)

    def inputs(self, count: int) -> list[str]:
        """With "" for optional ones that are left out. Any further ones count as unread."""
        self.read -= set(range(count, len(self.node.input)))
        return [*self.node.input, *[""] * count][:count]

    def _constant(self, value: float | list[int] | Array) -> str:
        if isinstance(value, np.ndarray):
            name = f"{self.node.output[0]}/weight{len(self.new_weights)}"
            self.new_weights[name] = value
            return name
        array = np.array(value, np.int64 if isinstance(value, list) else self.dtype)
        return self("Constant", value=numpy_helper.from_array(array))


class UnknownType(Exception):
    """Type inference stops at the first operator that isn't standard."""


# By operator. One outside the standard is named with its domain: "com.microsoft.QGemm".
Spellings = Mapping[str, Callable[[Writer], None]]


def operator_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}".lstrip(".")


def respell(network: Network, spellings: Spellings) -> Network:
    """The same network object, if nothing needs it."""
    graph = network.proto.graph
    if not any(operator_name(node) in spellings for node in graph.node):
        return network
    proto, dtypes = copy_of(network.proto), shapes.infer_dtypes(network)
    weights = dict(network.weights)
    del proto.graph.node[:]
    for node in graph.node:
        spell = spellings.get(operator_name(node))
        write = spell and _written(spell, Writer(node, dtypes, network))
        if not write:
            proto.graph.node.append(node)
            continue
        for written, name in zip(write.nodes[::-1], node.output[::-1], strict=False):
            written.output[0] = name
        proto.graph.node.extend(write.nodes)
        weights.update(write.new_weights)
    return Network(proto, weights) if proto != network.proto else network


def _written(spell: Callable[[Writer], None], write: Writer) -> Writer | None:
    try:
        spell(write)
    except UnknownType:
        return None
    inputs = [name or None for name in write.node.input]
    skipped = unread(operator_name(write.node), write.opset, write.given, inputs, write.read)
    return write if write.nodes and not skipped else None

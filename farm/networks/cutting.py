"""Cuts a model at the tensors that --outputs names."""

import difflib
from collections.abc import Sequence

import onnx

from farm.errors import InputError
from farm.networks.network import Network, copy_of, reads


def cut_at(network: Network, outputs: Sequence[str]) -> Network:
    """Without the nodes, weights and inputs that these don't need."""
    graph = network.proto.graph
    makers = {name: node for node in graph.node for name in node.output if name}
    for name in outputs:
        if name not in makers:
            close = difflib.get_close_matches(name, makers, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "Name a node's output."
            raise InputError(f"--outputs names {name!r}, which the model doesn't compute. {hint}")
    needed, pending = set(outputs), list(outputs)
    while pending:
        if node := makers.get(pending.pop()):
            pending += set(reads(node)) - needed
            needed.update(reads(node))
    needed.discard("")
    proto = copy_of(network.proto)
    del proto.graph.node[:], proto.graph.input[:], proto.graph.output[:]
    proto.graph.node.extend(node for node in graph.node if not needed.isdisjoint(node.output))
    proto.graph.input.extend(value for value in graph.input if value.name in needed)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return Network(proto, {name: a for name, a in network.weights.items() if name in needed})

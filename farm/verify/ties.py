"""Where a quantised network has ties, and how far their effect spreads.

A tie is a value halfway between two quantised values. Near one, the last bits of a float decide
which it becomes. That step moves the next layer's values by enough to change more of them.
"""

import onnx

from farm.networks.network import Network, reads

# With the positions of the inputs to shift. An LSTM's states move with its weights' scales.
QUANTISERS = {
    "QuantizeLinear": [0],
    "DynamicQuantizeLinear": [0],
    "DynamicQuantizeLSTM": [0, 8, 10],
}
# A value that is a step off changes only its own element of their results.
_ELEMENTWISE = (
    *("QuantizeLinear", "DequantizeLinear", "Identity", "Cast", "Add", "Sub", "Mul", "Div"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
    *("Erf", "Gelu"),
)


def quantisers(network: Network) -> list[onnx.NodeProto]:
    """Those that round values which depend on the inputs."""
    graph = network.proto.graph
    varying, found = {value.name for value in graph.input}, []
    for node in graph.node:
        if varying.intersection(reads(node)):
            varying.update(filter(None, node.output))
            if node.op_type in QUANTISERS:
                found.append(node)
    return found


def spread_tensors(network: Network) -> set[str]:
    """Those in which one value that is a step off can change any element."""
    nodes = quantisers(network)
    rounded = {name for node in nodes for name in node.output if name}
    spread = {name for n in nodes if n.op_type.endswith("LSTM") for name in n.output if name}
    for node in network.proto.graph.node:
        if rounded.intersection(reads(node)):
            rounded.update(filter(None, node.output))
            if node.op_type not in _ELEMENTWISE or spread.intersection(reads(node)):
                spread.update(filter(None, node.output))
    return spread


def layer_ends(network: Network) -> list[str]:
    """The quantised tensors that divide the network into layers, within which no tie spreads."""
    graph = network.proto.graph
    needed = {value.name for value in graph.output}
    for node in reversed(graph.node):
        passes_on = node.op_type != "QuantizeLinear" and needed.intersection(node.output)
        if node.op_type not in _ELEMENTWISE or passes_on:
            needed.update(reads(node))
    ends = [node for node in quantisers(network) if needed.intersection(node.output)]
    return [name for node in ends for name in node.output if name]

"""What near ties can make of a quantised network's answer.

A tie is a value halfway between two codes. Near one, the last bits of a float decide the code, and
one such step moves values in the next layer by enough to change more codes.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from farm.networks import reference, shapes
from farm.networks.network import Array, Network, copy_of, reads
from farm.verify import exact

# With the inputs that are pushed. An LSTM's own states are moved through its weights' scales.
_QUANTISERS = {
    "QuantizeLinear": [0],
    "DynamicQuantizeLinear": [0],
    "DynamicQuantizeLSTM": [0, 8, 10],
}
# A changed code stays in its place through these.
_ELEMENTWISE = (
    *("QuantizeLinear", "DequantizeLinear", "Identity", "Cast", "Add", "Sub", "Mul", "Div"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
    *("Erf", "Gelu"),
)
# A small network has so few ties that a few runs may miss what some of them do together. So later
# runs push each value on its own, by up to this share of the largest: a twentieth of a step.
_FIRST_SCATTERED, _SCATTER = 6, 2e-4


def quantisers(network: Network) -> list[onnx.NodeProto]:
    """Those that round values which depend on the inputs."""
    graph = network.proto.graph
    varying, found = {value.name for value in graph.input}, []
    for node in graph.node:
        if varying.intersection(reads(node)):
            varying.update(filter(None, node.output))
            if node.op_type in _QUANTISERS:
                found.append(node)
    return found


def spread_tensors(network: Network) -> set[str]:
    """Those in which a changed code can show anywhere, and not only in its own place."""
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
    """The codes that part the network into layers, so that no tie spreads within a layer."""
    graph = network.proto.graph
    needed = {value.name for value in graph.output}
    for node in reversed(graph.node):
        passes_on = node.op_type != "QuantizeLinear" and needed.intersection(node.output)
        if node.op_type not in _ELEMENTWISE or passes_on:
            needed.update(reads(node))
    ends = [node for node in quantisers(network) if needed.intersection(node.output)]
    return [name for node in ends for name in node.output if name]


def pushed_runs(
    network: Network, feed: Mapping[str, Array], disturb_inputs: bool, numbers: range
) -> list[tuple[Array, ...]]:
    """The outputs of these runs. Near ties go up in run 0, down in run 1, and then by lot."""
    scatters = bool(
        spread_tensors(network).intersection(v.name for v in network.proto.graph.output)
    )
    runs = []
    for scattered, group in itertools.groupby(
        numbers, lambda n: scatters and n >= _FIRST_SCATTERED
    ):
        pushed, sizes = _with_pushes(network, scattered)
        session = reference.Session(pushed, reference.plain_options())
        for number in group:
            random = np.random.default_rng(number)
            given = {
                n: exact.disturbed(a, random) if disturb_inputs else a for n, a in feed.items()
            }
            for name, size in sizes.items():
                goes_up = random.random() < 0.5 if number > 1 else number == 0
                given[name] = np.asarray(size if goes_up else -size)
            runs.append(session.run(given))
    return runs


def _with_pushes(network: Network, scattered: bool) -> tuple[Network, dict[str, Array]]:
    """With a new input for each quantiser: the share of its operand's largest value to add."""
    proto, dtypes = copy_of(network.proto), shapes.infer_dtypes(network)
    graph, weights, sizes = proto.graph, dict(network.weights), dict[str, Array]()
    rounded = {tuple(node.output) for node in quantisers(network)}
    del graph.node[:]

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        name = f"(push {len(graph.node)})"
        graph.node.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def pushed(x: str, dtype: np.dtype) -> str:
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        share, zero, infinity = f"(share {len(sizes)})", f"({dtype} zero)", f"({dtype} infinity)"
        graph.input.append(helper.make_tensor_value_info(share, kind, ()))
        sizes[share] = np.asarray(max(exact.push_size(dtype), scattered * _SCATTER), dtype)
        weights.update({zero: np.zeros((), dtype), infinity: np.asarray(np.inf, dtype)})
        largest = add("ReduceMax", add("Abs", x), keepdims=0)
        push = add("Mul", add("Where", add("Less", largest, infinity), largest, zero), share)
        if scattered:
            seed = float(len(sizes))
            lots = add("RandomUniformLike", x, dtype=TensorProto.FLOAT, low=-1.0, seed=seed)
            push = add("Mul", add("Cast", lots, to=kind), push)
        return add("Add", x, push)

    for node in network.proto.graph.node:
        inputs = list(node.input)
        for at in _QUANTISERS[node.op_type] if tuple(node.output) in rounded else ():
            if (dtype := dtypes.get(inputs[at], np.dtype("f"))).kind == "f":
                inputs[at] = pushed(inputs[at], dtype)
        if node.op_type == "DynamicQuantizeLinear" and inputs != node.input:
            # In a symmetric range the zero point is a tie too. It must go the same way as the
            # values, which it does if the range goes the other.
            (codes, *grid), (x,) = node.output, node.input
            add(node.op_type, add("Sub", x, add("Sub", inputs[0], x)))
            graph.node[-1].output.extend(grid)
            graph.node.append(helper.make_node("QuantizeLinear", [*inputs, *grid], [codes]))
        else:
            graph.node.append(node)
            graph.node[-1].input[:] = inputs
    return Network(proto, weights), sizes

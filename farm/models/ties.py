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

from farm.models import exact, reference, shapes
from farm.models.network import Array, Network, copy_of, reads

_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")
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
    rounded = {name for node in quantisers(network) for name in node.output if name}
    spread: set[str] = set()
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
    graph, weights, sizes = proto.graph, dict(network.weights), {}
    rounded = {node.output[0] for node in quantisers(network)}
    del graph.node[:]

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        name = f"(push {len(graph.node)})"
        graph.node.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    for node in network.proto.graph.node:
        codes = node.output[0]
        if codes not in rounded or (dtype := dtypes.get(node.input[0], np.dtype("f"))).kind != "f":
            graph.node.append(node)
            continue
        x, kind = node.input[0], helper.np_dtype_to_tensor_dtype(dtype)
        share, zero, infinity = f"{codes} (push)", f"({dtype} zero)", f"({dtype} infinity)"
        graph.input.append(helper.make_tensor_value_info(share, kind, ()))
        sizes[share] = np.asarray(max(exact.push_size(dtype), scattered * _SCATTER), dtype)
        weights.update({zero: np.zeros((), dtype), infinity: np.asarray(np.inf, dtype)})
        largest = add("ReduceMax", add("Abs", x), keepdims=0)
        push = add("Mul", add("Where", add("Less", largest, infinity), largest, zero), share)
        if scattered:
            seed = float(len(sizes))
            lots = add("RandomUniformLike", x, dtype=TensorProto.FLOAT, low=-1.0, seed=seed)
            push = add("Mul", add("Cast", lots, to=kind), push)
        moved = add("Add", x, push)
        graph.node.append(node)
        graph.node[-1].input[0] = moved
    return Network(proto, weights), sizes

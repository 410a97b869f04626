"""The nodes that some tensors need, such as those that --outputs names."""

import difflib
from collections.abc import Iterable, Sequence

import onnx

from farm.errors import InputError
from farm.networks.network import Network, reads, with_nodes


def cut_at(network: Network, outputs: Sequence[str]) -> Network:
    """Without the nodes, weights and inputs that these don't need."""
    graph = network.proto.graph
    computed = {name for node in graph.node for name in node.output if name}
    for name in outputs:
        if name not in computed:
            close = difflib.get_close_matches(name, computed, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "Name a node's output."
            raise InputError(f"--outputs names {name!r}, which the model doesn't compute. {hint}")
    nodes = needed_nodes(graph.node, outputs)
    needed = {name for node in nodes for name in reads(node)}
    proto = with_nodes(network.proto, nodes)
    del proto.graph.input[:], proto.graph.output[:]
    proto.graph.input.extend(value for value in graph.input if value.name in needed)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return Network(proto, {name: a for name, a in network.weights.items() if name in needed})


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Iterable[str] = ()
) -> list[onnx.NodeProto]:
    """Those that compute the outputs from the graph's inputs and the `given` tensors."""
    makers = {name: node for node in nodes for name in node.output}
    needed, pending, known = set[str](), set(outputs), {"", *given}
    while pending:
        needed.add(name := pending.pop())
        if name in makers:
            pending |= set(reads(makers[name])) - needed - known
    return [node for node in nodes if not needed.isdisjoint(node.output)]


def depth_first(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Those that the outputs need, each branch whole, and the one that the file ends later first.

    The order decides which call's epilogue takes a sum of two branches, and so the tasks.
    """
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}

    def before(names: Iterable[str]) -> list[tuple[int, bool]]:
        return [(at, False) for at in sorted({makers[name] for name in names if name in makers})]

    ordered, seen, pending = [], set(), before(outputs)
    while pending:
        at, is_ready = pending.pop()
        if is_ready:
            ordered.append(nodes[at])
        elif at not in seen:
            seen.add(at)
            pending += [(at, True), *before(reads(nodes[at]))]
    return ordered

"""Says which nodes can't be compiled, and where the model could be cut before them."""

import shlex
from collections.abc import Sequence

import onnx

from farm.networks.network import reads

_MOST_LISTED_NODES, _MOST_SUGGESTED = 5, 8


def refusal(
    name: str, graph: onnx.GraphProto, refused: Sequence[tuple[onnx.NodeProto, str]]
) -> str:
    grouped: dict[tuple[str, str], dict[str, None]] = {}
    for node, reason in refused:
        grouped.setdefault((node.op_type, reason), {})[node.name] = None
    lines = [f"{name} has nodes that can't be compiled:"]
    for (op, reason), names in grouped.items():
        more = len(names) - _MOST_LISTED_NODES
        listed = ", ".join([*names][:_MOST_LISTED_NODES]) + f" and {more} more" * (more > 0)
        lines.append(f"  {op} ({listed}): {reason}")
    lost = {output for node, _ in refused for output in node.output}
    last = last_tensors(graph, lost, {node.name for node, _ in refused})
    flags = " ".join(f"--outputs {shlex.quote(name)}" for name in last)
    cut = f", or cut it before them: {flags}" if 0 < len(last) <= _MOST_SUGGESTED else "."
    return "\n".join([*lines, f"Export the model without them{cut}"])


def last_tensors(graph: onnx.GraphProto, lost: set[str], refused: set[str]) -> list[str]:
    """Where to cut the user's graph: the last tensors that depend on no refused node."""
    lost, varying, wanted = set(lost), {value.name for value in graph.input}, []
    for node in graph.node:
        if node.name in refused or not lost.isdisjoint(filter(None, (*reads(node), *node.output))):
            lost.update(node.output)
            wanted += reads(node)
        elif node.op_type != "Shape" and not varying.isdisjoint(reads(node)):
            varying.update(filter(None, node.output))
    computed = varying - lost - {value.name for value in graph.input}
    wanted += [value.name for value in graph.output]
    return [name for name in dict.fromkeys(wanted) if name in computed]

"""Preparing a model adds, fuses and renames nodes. Messages name only those of the user's file."""

import onnx


def node_label(node: onnx.NodeProto) -> str:
    """A node with no name goes by its first output."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def restore_names(prepared: onnx.GraphProto, original: onnx.GraphProto) -> None:
    """Names each new node after the original that it became part of."""
    labels = set(map(node_label, original.node))
    owners = {name: node_label(node) for node in original.node for name in node.output if name}
    readers: dict[str, str] = {}
    for node in reversed(prepared.node):
        if node.name not in labels:
            known = (owners.get(name) or readers.get(name) for name in node.output if name)
            node.name = next(filter(None, known), node.name)
        readers.update(dict.fromkeys(node.input, node.name))

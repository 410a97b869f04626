"""Layers by the names that they have in the framework, such as layer3.1.conv1."""

import re
from collections.abc import Sequence

import onnx

from farm.frontend.model import Model
from farm.networks.origins import node_label
from farm.precision.layers import Layer

# PyTorch's exporter lists the modules around a node here, and then the operation's own name.
_SCOPES = "pkg.torch.onnx.name_scopes"
_MADE_UP = re.compile(r"(node_\w+|[A-Z][A-Za-z]*_+\d+)")


def framework_names(model: Model, layers: Sequence[Layer]) -> dict[str, str]:
    """By each layer's output. It is the node's own name where the file has no better."""
    network = model.sample.network
    nodes = {node_label(node): node for node in network.proto.graph.node}
    names = {}
    for layer in layers:
        node = nodes.get(layer.name, layer.node)
        has_weights = any(name in model.weights for name in layer.node.input[:2])
        path = _module_path(node, layer.name)
        # A module may do several things, but has one set of weights.
        name = ".".join(path[:-1] if has_weights else path)
        if not name and (not node.name or _MADE_UP.fullmatch(node.name)):
            weights = (each for each in node.input[:2] if each.endswith(".weight"))
            name = next(weights, "").removesuffix(".weight")
        names[layer.output] = name or layer.name
    return names


def _module_path(node: onnx.NodeProto, name: str) -> list[str]:
    """The modules' names, then the operation's. Empty unless PyTorch wrote the file."""
    if scopes := next((each.value for each in node.metadata_props if each.key == _SCOPES), ""):
        return [each for each in re.findall(r"'([^']*)'", scopes)[-2:] if each]
    path: list[str] = []
    # Its older exporter writes /layer3/layer3.1/conv1/Conv, where a list's items repeat its name.
    for part in name.split("/")[1:] if name.startswith("/") else ():
        path[-1:] = [part] if path and part.startswith(f"{path[-1]}.") else [*path[-1:], part]
    return path

"""Names each node that has no kernel of its own with the call that does its work."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx

from farm.frontend.model import Model
from farm.networks.origins import node_label

# These become part of the layer that reads them. Other nodes join the layer before.
_READ_THROUGH = ("Pad", "DequantizeLinear")


def folded_nodes(prepared: onnx.GraphProto, original: onnx.GraphProto) -> dict[str, str]:
    """The original nodes that are gone, such as batch norms, and the node that took each over."""
    kept = {node.name for node in prepared.node}
    hosts = {name: node.name for node in prepared.node for name in node.output}
    folded = {}
    for node in reversed(_on_the_data_path(original)):
        label = node_label(node)
        host = label if label in kept else _first(hosts, node.output)
        if host:
            hosts.update({name: host for name in node.input if name not in hosts})
            folded[label] = host
    return {label: host for label, host in reversed(folded.items()) if label != host}


def with_folded(model: Model, calls: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each call's nodes, and then its neighbours that have no call of their own."""
    nodes = _on_the_data_path(model.graph.graph)
    called = {name for call in calls for name in call}
    hosts = {name: name for name in called}
    before: dict[str, str] = {}
    for node in nodes:
        if host := hosts.get(node.name) or _first(before, node.input):
            before.update(dict.fromkeys(node.output, host))
            if node.op_type not in _READ_THROUGH:
                hosts[node.name] = host
    after: dict[str, str] = {}
    for node in reversed(nodes):
        if host := hosts.get(node.name) or _first(after, node.output) or _first(before, node.input):
            after.update(dict.fromkeys(node.input, host))
            hosts[node.name] = host
    hosts |= {name: hosts[host] for name, host in model.folded.items() if host in hosts}
    guests = defaultdict(list)
    for name, host in hosts.items():
        if name not in called:
            guests[host].append(name)
    # A call that only quantises for the next layer names that layer too, but not first.
    leads = {name for call in calls for name in call[:1]}
    own = ([*call[:1], *(name for name in call if name not in leads)] for call in calls)
    return [
        [*call, *(guest for name in names for guest in guests[name])]
        for call, names in zip(calls, own, strict=True)
    ]


def _on_the_data_path(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Without the nodes that only compute weights or shapes."""
    data = {value.name for value in graph.input} - {each.name for each in graph.initializer}
    found = []
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and data.intersection(node.input):
            data.update(filter(None, node.output))
            found.append(node)
    return found


def _first(hosts: Mapping[str, str], tensors: Sequence[str]) -> str | None:
    return next((hosts[name] for name in tensors if name and name in hosts), None)

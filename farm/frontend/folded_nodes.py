"""Names each node that has no kernel of its own with the call that does its work."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx

from farm.frontend.model import Model
from farm.networks.origins import node_label

# These become part of the layer that reads them. Other nodes join the layer before.
_READ_THROUGH = ("Pad", "DequantizeLinear")


def with_folded(model: Model, calls: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each call's nodes, and then its neighbours that have no call of their own."""
    nodes = _on_the_data_path(model.own_nodes)
    called = {name for call in calls for name in call}
    hosts = {name: name for name in called}
    before: dict[str, str] = {}
    for node in nodes:
        if host := hosts.get(node_label(node)) or _first(before, node.input):
            before.update(dict.fromkeys(node.output, host))
            if node.op_type not in _READ_THROUGH:
                hosts[node_label(node)] = host
    after: dict[str, str] = {}
    for node in reversed(nodes):
        label = node_label(node)
        if host := hosts.get(label) or _first(after, node.output) or _first(before, node.input):
            after.update(dict.fromkeys(node.input, host))
            hosts[label] = host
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

"""Cuts a quantised model into layers, each fed with the reference's quantised values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from farm.frontend.model import Model
from farm.networks.cutting import needed_nodes
from farm.networks.network import Array, copy_of, reads
from farm.networks.writer import Builder, value_info
from farm.verify import ties
from farm.verify.samples import Sample


def cut_model(model: Model) -> tuple[Model, list[str]]:
    """All the layers side by side, and the tensors where it was cut.

    Those follow its own inputs, and come before its own outputs.
    """
    computed = {name for node in model.graph.graph.node for name in node.output}
    outputs = {spec.name for spec in model.outputs}
    ends = [name for name in ties.layer_ends(model.sample.network) if name in computed]
    given = {name: replace(model.tensors[name], name=f"{name} (given)") for name in ends}
    proto = copy_of(model.graph)
    for node in proto.graph.node:
        node.input[:] = [given[name].name if name in given else name for name in node.input]
    cut = replace(
        model,
        graph=proto,
        tensors={**model.tensors, **{spec.name: spec for spec in given.values()}},
        inputs=(*model.inputs, *given.values()),
        outputs=(*(model.tensors[name] for name in ends if name not in outputs), *model.outputs),
    )
    for values, specs in ((proto.graph.input, cut.inputs), (proto.graph.output, cut.outputs)):
        del values[:]
        values.extend(value_info(spec.name, spec.dtype, spec.shape) for spec in specs)
    return cut, ends


def layer_sample(sample: Sample, result: str, values: Mapping[str, Array]) -> Sample:
    """The nodes that compute `result` from the others of `values`, with those as their data."""
    whole = sample.network.proto
    nodes = needed_nodes(whole.graph.node, [result], values)
    needed = {name for node in nodes for name in reads(node)}
    feed = {name: array for name, array in values.items() if name in needed}
    inputs = [value_info(name, array.dtype, array.shape) for name, array in feed.items()]
    outputs = [onnx.ValueInfoProto(name=result)]
    layer = Builder(nodes, sample.network.weights).network(whole, inputs, outputs)
    return Sample(layer, sample.kind, tuple(feed.values()), (values[result],))


def node_names(model: Model, layer: Sample) -> Sequence[str]:
    """The user's nodes that do the layer's work, or else those that only quantise."""
    results = {name for node in layer.network.proto.graph.node for name in node.output}
    nodes = [node for node in model.graph.graph.node if results.intersection(node.output)]
    working = [node for node in nodes if not node.op_type.endswith("uantizeLinear")]
    return list({node.name: f"{node.name} ({node.op_type})" for node in working or nodes}.values())

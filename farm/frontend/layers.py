"""Cuts a quantised model into layers, each of which reads the reference's own codes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from farm.frontend.model import Model
from farm.networks.network import Array, Network, TensorSpec, copy_of, reads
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
        values.extend(map(_described, specs))
    return cut, ends


def layer_sample(sample: Sample, result: str, values: Mapping[str, Array]) -> Sample:
    """The nodes that compute `result` from the others of `values`, with those as their data."""
    whole, needed = sample.network.proto, {result}
    nodes: list[onnx.NodeProto] = []
    for node in reversed(whole.graph.node):
        if any(name in needed and (name == result or name not in values) for name in node.output):
            nodes.insert(0, node)
            needed.update(reads(node))
    feed = {name: array for name, array in values.items() if name in needed and name != result}
    inputs = [_described(TensorSpec(name, a.shape, a.dtype.name)) for name, a in feed.items()]
    graph = helper.make_graph(nodes, "layer", inputs, [onnx.ValueInfoProto(name=result)])
    proto = helper.make_model(graph, opset_imports=whole.opset_import, ir_version=whole.ir_version)
    weights = {name: array for name, array in sample.network.weights.items() if name in needed}
    return Sample(Network(proto, weights), sample.kind, tuple(feed.values()), (values[result],))


def node_names(model: Model, layer: Sample) -> Sequence[str]:
    """The user's nodes that do the layer's work, or else those that only quantise."""
    results = {name for node in layer.network.proto.graph.node for name in node.output}
    nodes = [node for node in model.graph.graph.node if results.intersection(node.output)]
    working = [node for node in nodes if not node.op_type.endswith("uantizeLinear")]
    return list({node.name: f"{node.name} ({node.op_type})" for node in working or nodes}.values())


def _described(spec: TensorSpec) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        spec.name, helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)), spec.shape
    )

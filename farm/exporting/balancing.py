"""Evens out the ranges of each tensor's channels, so that one scale suits them all.

A layer multiplies a channel by a factor, and the layers that read it divide by that again. This
works across the nodes that treat each channel apart and in proportion, such as ReLU and pools.
The network's function stays the same, so a ReLU6, which would clip elsewhere, is not one of them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx

from farm.exporting.groups import Lowerable, Observed, Spreads
from farm.exporting.preparing import Prepared
from farm.exporting.targets import AVERAGES, Target
from farm.networks.network import Array, Network, reads
from farm.precision import calibration
from farm.precision.layers import Layer, weights_by_channel

_PROPORTIONAL = ("Add", "Flatten", "LeakyRelu", "MaxPool", "Relu", "Reshape", *AVERAGES)


def balanced(
    model: Prepared, observed: Observed, lowerable: Lowerable, target: Target
) -> tuple[Prepared, Observed]:
    """The model with other weights, and what the samples would give in it."""
    weights, layers = dict(model.weights), model.weighted
    spreads, rows = dict(observed.spreads), dict(observed.rows)

    def of(layer: Layer) -> Array:
        return weights_by_channel(layer, weights[layer.node.input[1]])

    for names in _families(model, spreads):
        writers = [layers[name] for name in names if name in layers]
        readers = [layer for layer in layers.values() if layer.source in names]
        sources = {layer.source for layer in readers}
        stored = [spreads[n] for n in names if n in sources or n not in lowerable.unrounded]
        ranges = [spread.high.astype(np.float64) - spread.low for spread in stored]
        if not readers:
            continue
        if target.has_shifts:  # A writer's weights share one scale too.
            ranges += [np.abs(of(layer)).max(axis=(2, 3)).ravel() for layer in writers]
        widest = np.max([each / (each.max() or 1) for each in ranges], axis=0)
        read = [of(layer) / (np.abs(of(layer)).max() or 1) for layer in readers]
        factors = 1 / calibration.channel_shares(widest, read, target.has_shifts)
        factors = (factors / ((factors * widest).max() or 1)).astype(np.float32)
        for layer in writers:
            _, kernel, bias = layer.node.input
            weights[kernel] = (weights[kernel].T * factors).T.copy()
            weights[bias] = weights[bias] * factors
        for layer in readers:
            kernel, by_channel = layer.node.input[1], of(layer)
            divided = by_channel / factors.reshape(len(by_channel), 1, -1, 1)
            weights[kernel] = divided.reshape(weights[kernel].shape)
        spreads |= {name: spreads[name].times(factors) for name in names}
        rows |= {name: rows[name] * factors for name in names if name in rows}
    return replace(model, network=Network(model.network.proto, weights)), Observed(spreads, rows)


def _families(model: Prepared, spreads: Spreads) -> Iterator[Sequence[str]]:
    """Tensors that must share their factors, and that only layers with weights write and read."""
    makers = [node.output[0] for node in model.nodes]
    families = {n: [n] for n in makers if n in spreads and math.isfinite(spreads[n].peak)}
    fixed = set(model.outputs)
    for node in model.nodes:
        name = node.output[0]
        if name in families and name in model.weighted:
            continue
        sources = node.input[: 2 if node.op_type == "Add" else 1]
        if all(each in families for each in (name, *sources)) and _passes(node, sources, model):
            joined = list(dict.fromkeys(n for each in (*sources, name) for n in families[each]))
            families |= dict.fromkeys(joined, joined)
        else:
            fixed.update((*reads(node), *node.output))
    return (f for name, f in families.items() if name == f[0] and fixed.isdisjoint(f))


def _passes(node: onnx.NodeProto, sources: Sequence[str], model: Prepared) -> bool:
    """Whether a factor on a channel of its inputs comes out on the same channel."""
    if node.op_type not in _PROPORTIONAL:
        return False
    shapes = [model.shape(name) for name in (*sources, node.output[0]) if model.is_float(name)]
    is_aligned = node.op_type != "Add" or len(set(map(len, shapes))) == 1
    return is_aligned and len(shapes[0]) > 1 and len({shape[:2] for shape in shapes}) == 1

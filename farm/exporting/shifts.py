"""Scales that are powers of two, for AMD's NPUs, which rescale by shifting.

The limits are those that AMD's quantiser, `amd-quark`, keeps for XINT8, in its `refine.py` and
`simulate_dpu.py`. A *power* is the exponent of a scale.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx

from farm.exporting.groups import Lowerable, operands
from farm.exporting.preparing import Prepared
from farm.exporting.targets import AVERAGES, MOVING
from farm.networks.network import Array, attributes

_ADD_SHIFT, _RESULT_SHIFT, _BIAS_SHIFT = 7, 16, 15  # the longest of each
_MOST_ROUNDS = 32
# An average multiplies by this, in place of dividing by its window's size. By the window's side.
_RECIPROCALS = {3: 7 / 64, 5: 10 / 256, 6: 7 / 256, 7: 21 / 1024, 14: 21 / 4096}
_WIDEST_WINDOW = 255


def powers(
    model: Prepared, ranges: Mapping[str, tuple[float, float]], lowerable: Lowerable
) -> dict[str, int]:
    """Each tensor's own power, raised until every node's shifts are within the limits."""
    peaks = {name: max(-low, high) for name, (low, high) in ranges.items()}
    found = {name: _covering(peak) for name, peak in peaks.items() if math.isfinite(peak)}

    def at_least(names: list[str], power: int) -> None:
        found.update({name: max(found[name], power) for name in names})

    # A result that a ReLU takes at once is rounded after that.
    nodes = lowerable.nodes.values()
    after = {n.input[0]: n.output for n in nodes if n.input[0] in lowerable.unrounded}
    for _ in range(_MOST_ROUNDS):
        before = dict(found)
        for node in nodes:
            inputs, results = operands(node, model), list(after.get(node.output[0], node.output))
            given = [found[name] for name in inputs]
            if node.op_type in (*MOVING, *AVERAGES, "Concat"):
                at_least([*inputs, *results], max(found[name] for name in (*inputs, *results)))
            elif node.op_type == "Add":
                at_least([*inputs, *results], max(given) - _ADD_SHIFT)
            elif node.op_type == "Mul":
                at_least(results, sum(given))
        if found == before:
            break
    return found | {name: found[results[0]] for name, results in after.items()}


def weight_scale(weights: Array, source: float, result: float) -> float:
    """Given the scales of the layer's input and result."""
    coarsest = result / source
    return float(np.clip(_best_scale(weights), coarsest / 2**_RESULT_SHIFT, coarsest))


def bias_scale(bias: Array, products: float, result: float) -> float:
    """Given the scales of the layer's sums and result."""
    finest = min(products, result / 2**_RESULT_SHIFT)
    return float(np.clip(_best_scale(bias), finest, products * 2**_BIAS_SHIFT))


def average_factor(node: onnx.NodeProto, model: Prepared) -> float | None:
    """The NPU's average over the true one. None unless the node averages over a square."""
    if node.op_type not in AVERAGES:
        return None
    window = attributes(node).get("kernel_shape", model.shape(node.input[0])[2:])
    if len(window) != 2 or window[0] != window[1] or window[0] > _WIDEST_WINDOW:
        return None
    size = window[0] ** 2
    nearest = round(2 ** (bits := 6 + math.ceil(math.log2(size))) / size) / 2**bits
    return float(size * _RECIPROCALS.get(window[0], nearest))


def _covering(peak: float) -> int:
    return math.ceil(math.log2(max(peak or 1, 1e-6) / 127))


def _best_scale(values: Array) -> float:
    """The one with the least squared error. A finer one clips the largest values."""

    def error(scale: float) -> float:
        return float(np.square(np.rint(values / scale).clip(-127, 127) * scale - values).sum())

    power = _covering(float(np.abs(values).max()))
    return min((2.0**power, 2.0 ** (power - 1)), key=error)

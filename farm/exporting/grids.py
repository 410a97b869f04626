"""Gives each tensor one scale and one zero point."""

import math
from dataclasses import dataclass

import numpy as np

from farm.exporting import shifts
from farm.exporting.groups import Lowerable, Spreads, ceiling, operands
from farm.exporting.preparing import MASK, Prepared
from farm.exporting.targets import MOVING, Target
from farm.networks.network import Array
from farm.precision.recipe import Form

_TYPES = {Form.INT8: "uint8", Form.INT16: "uint16"}
# How far a grid reaches beyond the samples. Other inputs give larger values, and to clip those
# harms more than a coarser grid does.
_HEADROOM = {Form.INT8: 1.25, Form.INT16: 2}
# Qualcomm's kernels for these write just this range.
_FIXED = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}
_LEAST_RANGE = 1e-6


@dataclass(frozen=True)
class Grid:
    """A value is (integer - zero_point) * scale."""

    scale: float
    zero_point: int
    dtype: str

    def quantise(self, values: Array) -> Array:
        limits = np.iinfo(self.dtype)
        integers = np.rint(values.astype(np.float64) / self.scale) + self.zero_point
        return np.asarray(integers.clip(limits.min, limits.max)).astype(self.dtype)


def make_grids(
    model: Prepared, spreads: Spreads, lowerable: Lowerable, target: Target, width: Form
) -> dict[str, Grid]:
    """For the operands and results of every node that can be lowered."""
    ranges = {name: (float(s.low.min()), float(s.high.max())) for name, s in spreads.items()}
    for name in model.masked & ranges.keys():
        ranges[name] = min(ranges[name][0], MASK), ranges[name][1]
    for node in lowerable.nodes.values():
        for name in model.weights.keys() & set(operands(node, model)):
            values = model.weights[name]
            ranges[name] = float(values.min(initial=0)), float(values.max(initial=0))
    if target.has_shifts:
        return {
            name: Grid(2.0**power, *((0, "int8") if name in model.weights else (128, "uint8")))
            for name, power in shifts.powers(model, ranges, lowerable).items()
        }

    def fitted(name: str, most: float | None = None) -> Grid:
        low, high = (
            end * (1 if name in model.weights else _HEADROOM[width]) for end in ranges[name]
        )
        return _spanning(low, min(high, most or math.inf), _TYPES[width])

    grids = {name: fitted(name) for name in ranges if all(map(math.isfinite, ranges[name]))}
    clipped: set[str] = set()
    for name, node in lowerable.nodes.items():
        is_moved = node.op_type in (*MOVING, "Concat") and not clipped.isdisjoint(node.input)
        clipped.update(node.output if is_moved or node.op_type == "Clip" else ())
        if node.op_type == "Concat" and is_moved and not grids[name].zero_point:
            # With the same zero point, Qualcomm's compiler would have a layer write on this grid
            # in place of its own, and so lose the upper end of its ReLU6.
            grids[name] = Grid(float(np.float32(grids[name].scale * 1.01)), 1, _TYPES[width])
        elif node.op_type in MOVING:
            grids |= dict.fromkeys(node.output, grids[node.input[0]])
        elif node.op_type in _FIXED:
            (low, high), levels = _FIXED[node.op_type], np.iinfo(_TYPES[width]).max + 1
            grids[name] = Grid((high - low) / levels, -low * levels // 2, _TYPES[width])
        else:
            grids[name] = fitted(name, ceiling(node, model))
    return grids


def _spanning(low: float, high: float, dtype: str) -> Grid:
    """The range includes 0. One that is only 0 on the samples is taken to be 0 to 1."""
    scale = (max(high - low, _LEAST_RANGE) if high > low else 1) / np.iinfo(dtype).max
    return Grid(float(np.float32(scale)), round(-low / scale), dtype)

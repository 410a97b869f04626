"""What is known of small tensors of integers, such as shapes, before the model runs."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from farm.frontend.lone_node import LoneNode
from farm.ir.graph import Value
from farm.ir.strides import Array

Interval = tuple[Array, Array]  # the least and the most, in float64 so that they can be infinite

_LARGEST = 64  # elements
# These move the elements of their first input, or for Concat of all.
_MOVERS = (
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice"),
    *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


class Bounds:
    """An interval for each element, and for single numbers their distance from another."""

    def __init__(self, constants: Mapping[Value, Array]) -> None:
        self._constants = constants
        self._known: dict[Value, Interval] = {}
        self._offsets: dict[Value, tuple[Value, int]] = {}

    def __getitem__(self, value: Value) -> Interval:
        if value in self._constants:
            return (self._constants[value].astype(np.float64),) * 2
        ends = (0.0, 1.0) if value.dtype == "bool" else (-np.inf, np.inf)
        low, high = self._known.get(value, ends)
        return np.broadcast_to(low, value.shape), np.broadcast_to(high, value.shape)

    def narrow(self, value: Value, low: float | Array, high: float | Array) -> None:
        own = self[value]
        self._known[value] = np.maximum(own[0], low), np.minimum(own[1], high)

    def exact(self, value: Value) -> Array | None:
        if value not in self._known or not np.array_equal(*self[value]):
            return None
        low = self[value][0]
        return low.astype(value.dtype) if (np.abs(low) < 2**53).all() else None

    def distance(self, start: Value, end: Value) -> int | None:
        (base, first), (other, last) = (self._offsets.get(v, (v, 0)) for v in (start, end))
        return last - first if base == other else None

    def note(
        self, node: LoneNode, inputs: Sequence[Value | None], outputs: Sequence[Value]
    ) -> None:
        """Works out the outputs' from the inputs'."""
        given = list(filter(None, inputs))
        if not given or not all(map(_is_tracked, [given[0], *outputs])):
            return
        if outputs[0] not in self._constants and outputs[0] not in given:
            self._note_offset(node.operator, given, outputs[0])
        if node.operator in _MOVERS:
            self._note_move(node, inputs, outputs)
        elif node.operator in _ARITHMETIC and all(map(_is_tracked, given)):
            with np.errstate(all="ignore"):
                low, high = _ARITHMETIC[node.operator](*map(self.__getitem__, given))
            fits = (np.abs([low, high]) < 2**31) | (outputs[0].dtype == "int64")  # or it may wrap
            keeps = outputs[0].dtype in ("int32", "int64") or node.operator != "Cast"
            if keeps and (fits.all() or node.operator in ("Min", "Max")):
                self.narrow(outputs[0], np.fmax(low, -np.inf), np.fmin(high, np.inf))

    def _note_move(
        self, node: LoneNode, inputs: Sequence[Value | None], outputs: Sequence[Value]
    ) -> None:
        count = len(inputs) if node.operator == "Concat" else 1
        moved, rest = list(filter(None, inputs[:count])), inputs[count:]
        is_news = any(v in self._known or v in self._constants for v in moved)
        if is_news and all(value is None or value in self._constants for value in rest):
            settings = [self._constants[value] if value else None for value in rest]
            lows, highs = (
                node.evaluate([*(np.array(self[value][end]) for value in moved), *settings])
                for end in range(2)
            )
            for output, low, high in zip(outputs, lows, highs, strict=True):
                self.narrow(output, low, high)

    def _note_offset(self, operator: str, inputs: Sequence[Value], output: Value) -> None:
        varying = [value for value in inputs if value not in self._constants]
        if len(varying) != 1 or {math.prod(v.shape) for v in (*varying, output)} != {1}:
            return
        (source,) = varying
        base, offset = self._offsets.get(source, (source, 0))
        if operator == "Add" or (operator == "Sub" and source is inputs[0]):
            (step,) = (self._constants[value].item() for value in inputs if value is not source)
            self._offsets[output] = base, offset + (step if operator == "Add" else -step)
        elif source is inputs[0] and operator in (*_MOVERS, "Cast") and output.dtype == "int64":
            self._offsets[output] = base, offset


def _is_tracked(value: Value) -> bool:
    return value.dtype in ("bool", "int32", "int64") and 0 < math.prod(value.shape) <= _LARGEST


def _corners(function: Callable[[Array, Array], Array], a: Interval, b: Interval) -> Interval:
    found = [np.nan_to_num(function(x, y), posinf=np.inf, neginf=-np.inf) for x in a for y in b]
    return np.min(found, 0), np.max(found, 0)


def _quotient(a: Interval, b: Interval) -> Interval:
    low, high = _corners(lambda x, y: np.trunc(x / y), a, b)
    return np.where(b[0] > 0, low, -np.inf), np.where(b[0] > 0, high, np.inf)


def _where(flag: Interval, a: Interval, b: Interval) -> Interval:
    low, high = (
        np.where(flag[0], a[end], np.where(flag[1], either(a[end], b[end]), b[end]))
        for end, either in enumerate((np.minimum, np.maximum))
    )
    return low, high


def _on_each_end(function: Callable[..., Array]) -> Callable[..., Interval]:
    def ends(*given: Interval) -> Interval:
        low, high = (function(np.broadcast_arrays(*each), 0) for each in zip(*given, strict=True))
        return low, high

    return ends


_ARITHMETIC: dict[str, Callable[..., Interval]] = {
    "Add": _on_each_end(np.sum),
    "Sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "Neg": lambda a: (-a[1], -a[0]),
    "Mul": lambda a, b: _corners(np.multiply, a, b),
    "Div": _quotient,
    "Min": _on_each_end(np.min),
    "Max": _on_each_end(np.max),
    "Cast": lambda a: a,
    "Where": _where,
    "Not": lambda a: (1 - a[1], 1 - a[0]),
    "Less": lambda a, b: (a[1] < b[0], a[0] < b[1]),
    "Greater": lambda a, b: (a[0] > b[1], a[1] > b[0]),
    "Equal": lambda a, b: ((a[1] == b[0]) & (a[0] == b[1]), (a[0] <= b[1]) & (b[0] <= a[1])),
}

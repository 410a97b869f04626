"""Tensors whose sizes depend on the data, padded to their largest possible shape."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from farm.frontend.fixed import MOST_ELEMENTS, SHAPELESS, FixedImporter
from farm.ir.graph import Value
from farm.ir.strides import with_axis
from farm.ir.task import Shape
from farm.operators.control import require
from farm.operators.onnx_node import Unsupported

Size = int | Value  # an int64 scalar, if it is known only at run time


@dataclass(frozen=True)
class Padded:
    """Along each axis, the first `sizes` elements of `value` count. The rest may hold anything.

    A size that is a number is the whole axis.
    """

    value: Value
    sizes: tuple[Size, ...]

    @property
    def open_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.sizes) if isinstance(size, Value)]


Tensor = Value | Padded


def padded(tensor: Tensor) -> Padded:
    return tensor if isinstance(tensor, Padded) else Padded(tensor, tensor.shape)


class Padding:
    """The steps from which the operators on padded tensors are made."""

    def __init__(self, op: FixedImporter) -> None:
        self.op, self._constants = op, op.graph.constants
        # The sizes of slices of a fixed length, which are shorter only beyond the tensor's end.
        self.windows: set[Value] = set()

    def size(self, op_type: str, *arguments: Size) -> Size:
        """Arithmetic on sizes."""
        return self.plain(self.op(op_type, *arguments))

    def product(self, sizes: Iterable[Size]) -> Size:
        sizes = list(sizes)
        fixed = math.prod(size for size in sizes if isinstance(size, int))
        open_ones = [size for size in sizes if isinstance(size, Value)]
        factors: list[Size] = [*open_ones] if open_ones and fixed == 1 else [*open_ones, fixed]
        return functools.reduce(lambda a, b: self.size("Mul", a, b), factors)

    def plain(self, size: Size) -> Size:
        return int(self._constants[size].item()) if size in self._constants else size

    def numbers(self, vector: Tensor | None) -> list[Size]:
        if isinstance(vector, Padded):
            raise Unsupported(SHAPELESS)
        if vector is None or vector in self._constants:
            return [] if vector is None else list(self._constants[vector].ravel().tolist())
        flat = self.op("Reshape", self.op.cast(vector, "int64"), [-1])
        return [self.plain(self.op("Gather", flat, np.array(at))) for at in range(flat.shape[0])]

    def vector(self, sizes: Sequence[Size]) -> Value:
        parts = [self.op("Reshape", s, [1]) if isinstance(s, Value) else [s] for s in sizes]
        return self.op("Concat", *parts, axis=0) if parts else self.op("Identity", [])

    def least(self, size: Size) -> float:
        return size if isinstance(size, int) else self.op.bounds[size][0].item()

    def most(self, size: Size) -> int:
        most = size if isinstance(size, int) else self.op.bounds[size][1].item()
        if most > MOST_ELEMENTS:
            raise Unsupported(SHAPELESS)
        return max(int(most), 0)

    def limited(self, size: Size, most: int) -> Size:
        """Clamps a size that can't exceed `most`, so that its bound is known."""
        return (
            min(size, most)
            if isinstance(size, int)
            else self.size("Max", self.size("Min", size, most), 0)
        )

    def require(self, op_type: str, first: Size, second: Size, message: str) -> None:
        if first != second or op_type != "Equal":
            require(self.op.graph, self.op(op_type, first, second), message)

    def tensor(self, value: Value, sizes: Sequence[Size]) -> Tensor:
        """The value with these sizes, without the padding that they can never reach."""
        sizes = list(map(self.plain, sizes))
        for size in sizes:
            if self.least(size) < 0:
                self.require("Less", -1, size, "a size is negative")
        room = tuple(map(self.most, sizes))
        for axis, most in enumerate(room):
            value = self.op.slice(value, axis, 0, most) if most < value.shape[axis] else value
        pairs = zip(sizes, value.shape, strict=True)
        sizes = [s if isinstance(s, Value) and most else most for s, most in pairs]
        return Padded(value, tuple(sizes)) if Value in map(type, sizes) else value

    def fixed(self, x: Padded, shape: Shape) -> Value:
        """For a tensor that must have this shape, or the model is in error."""
        for axis in x.open_axes:
            message = f"an axis must have {shape[axis]} elements, and the data gave it others"
            self.require("Equal", x.sizes[axis], shape[axis], message)
        return self.in_room(x.value, shape)

    def whole(self, tensor: Tensor | None) -> Value:
        """For an operator that can't take padding. A slice must then lie inside its tensor."""
        assert tensor
        x = padded(tensor)
        if not {x.sizes[axis] for axis in x.open_axes} <= self.windows:
            raise Unsupported("the size of its input depends on the data")
        return self.fixed(x, x.value.shape)

    def in_room(self, value: Value, room: Shape) -> Value:
        pads = [0] * len(room) + [new - old for new, old in zip(room, value.shape, strict=True)]
        return self.op("Pad", value, pads) if any(pads) else value

    def places(self, room: Shape, axis: int) -> Value:
        along = with_axis((1,) * len(room), axis, room[axis])
        return self.op.graph.constant(np.arange(room[axis]).reshape(along))

    def counts(self, x: Padded, axes: Iterable[int]) -> Value:
        """Flags, which broadcast, for the elements that count along these axes."""
        flags = [self.op("Less", self.places(x.value.shape, a), x.sizes[a]) for a in axes]
        return functools.reduce(functools.partial(self.op, "And"), flags)

    def filled(self, x: Padded, fill: float, axes: Iterable[int] | None = None) -> Value:
        """An infinite `fill` stands for the type's largest or smallest value."""
        axes = [a for a in x.open_axes if axes is None or a in axes]
        dtype = np.dtype(x.value.dtype)
        if math.isinf(fill) and dtype.kind != "f":
            ends = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            fill = ends[fill > 0]
        return self.op("Where", self.counts(x, axes), x.value, fill) if axes else x.value

    def picked(self, value: Value, axis: int, places: Value) -> Value:
        """Places outside the axis give any of its elements."""
        inside = self.op("Clip", self.op("Reshape", places, [-1]), 0, value.shape[axis] - 1)
        return self.op("Gather", value, inside, axis=axis)

    def counted(self, found: Value) -> Padded:
        """The result of a `Selection`."""
        room = found.shape[0] - 1
        count = self.op("Gather", found, np.array(room))
        self.op.bounds.narrow(count, 0, room)
        return Padded(self.op.slice(found, 0, 0, room), (count,))

    def broadcast(self, tensors: Sequence[Padded]) -> tuple[list[Value], list[Size]]:
        """Values that broadcast as the tensors do, and the result's sizes."""
        op, rank = self.op, max(len(x.sizes) for x in tensors)
        owns = [(1,) * (rank - len(x.sizes)) + x.sizes for x in tensors]
        values = [
            op("Unsqueeze", x.value, list(range(rank - len(x.sizes))))
            if rank > len(x.sizes)
            else x.value
            for x in tensors
        ]
        sizes: list[Size] = []
        for axis, given in enumerate(zip(*owns, strict=True)):
            size, *others = sorted(dict.fromkeys(s for s in given if s != 1), key=_is_open) or [1]
            for other in filter(_is_open, others):
                if _is_open(size):
                    size = op("Where", op("Equal", size, 1), other, size)
                fitting = op("Where", op("Equal", other, 1), size, other)
                self.require("Equal", fitting, size, "the sizes of its inputs don't broadcast")
            sizes.append(size)
            room = max(v.shape[axis] for v in values) if _is_open(size) else size
            for number, own in enumerate(given):
                if isinstance(own, Value) and (own != size or values[number].shape[axis] != room):
                    last = op("Sub", own, 1)
                    values[number] = self.picked(
                        values[number], axis, op("Min", np.arange(room), last)
                    )
        return values, sizes

    def flat(self, x: Padded) -> Value:
        """A vector that starts with the elements that count, in order."""
        op, shape = self.op, x.value.shape
        if all(math.prod(shape[:axis]) == 1 for axis in x.open_axes):
            return op("Reshape", x.value, [-1])
        rest, places = op("Identity", np.arange(math.prod(shape))), op("Identity", np.array(0))
        for axis in reversed(range(len(shape))):
            size = self.size("Max", x.sizes[axis], 1)
            places = op(
                "Add",
                places,
                op("Mul", op("Mod", rest, size, fmod=1), math.prod(shape[axis + 1 :])),
            )
            rest = op("Div", rest, size)
        return self.picked(op("Reshape", x.value, [-1]), 0, places)

    def reshaped(self, x: Padded, sizes: Sequence[Size]) -> Tensor:
        """The sizes must have the same product."""
        op, room = self.op, tuple(map(self.most, sizes))
        if not math.prod(room):
            return self.tensor(op.graph.constant(np.zeros(room, x.value.dtype)), sizes)
        if [s for s in sizes if s != 1] == [s for s in x.sizes if s != 1]:
            kept = iter(n for n, s in zip(x.value.shape, x.sizes, strict=True) if s != 1)
            return self.tensor(
                op("Reshape", x.value, [1 if s == 1 else next(kept) for s in sizes]), sizes
            )
        flat = self.flat(x)
        if all(math.prod(room[:axis]) == 1 for axis, size in enumerate(sizes) if _is_open(size)):
            return self.tensor(
                op("Reshape", self.in_room(flat, (math.prod(room),)), list(room)), sizes
            )
        places = op("Identity", np.array(0))
        for axis, size in enumerate(sizes):
            places = op("Add", op("Mul", places, size), self.places(room, axis))
        return self.tensor(op("Reshape", self.picked(flat, 0, places), list(room)), sizes)


def _is_open(size: Size) -> bool:
    return isinstance(size, Value)

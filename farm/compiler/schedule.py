"""Turns the variants for one target into calls on placed buffers, as embedded/plan.h has them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from farm.backends import BACKENDS, machine_for, space
from farm.backends.signature import Packing
from farm.compiler import arena
from farm.compiler.variant import Part, Variant
from farm.compiler.weights import WeightFile
from farm.ir.program import (
    WHOLE_MODEL,
    Control,
    Kernel,
    Port,
    Program,
    buffer_bytes,
    lifetimes,
    shifted,
)
from farm.ir.task import Shape

Place = Literal["IN_ARENA", "IN_FILE", "IN_PACKED", "IN_PORT"]


@dataclass(frozen=True)
class Argument:
    place: Place
    offset: int
    dtype: str
    shape: Shape
    port: int = 0

    @property
    def bytes(self) -> int:
        return bytes_of(self.shape, self.dtype)


@dataclass(frozen=True)
class PlacedCall:
    function: str
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class PlacedControl:
    """`target` is the step at which a goto goes on."""

    control: Control
    arguments: tuple[Argument, ...]
    target: int


@dataclass(frozen=True)
class Schedule:
    """How to compute one variant. `packings` are by their number among the target's."""

    packings: Mapping[int, PlacedCall]
    steps: Sequence[PlacedCall | PlacedControl]
    results: Sequence[Argument]
    true_shapes: Sequence[Argument | None]
    staging: Sequence[int]
    arena_bytes: int


def bytes_of(shape: Shape, dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


class TargetCode:
    """The variants of one target. They share kernels and packed weights where those are equal."""

    def __init__(self, variants: Sequence[Variant], prefix: str, weights: WeightFile) -> None:
        first = variants[0]
        self.target, self.threads, self.cores = first.target, first.threads, first.cores
        self._machine = machine_for(self.target, self.threads)
        self._backend = BACKENDS[self._machine.backend]
        self._prefix, self._weights = prefix, weights
        self.parts: dict[str, Part] = {}  # by name
        self._packers: dict[Any, str] = {}
        self._packings: dict[tuple[str, int], tuple[int, PlacedCall]] = {}
        # Room for a flag for each packing, of which there can't be more than inputs.
        calls = [call for variant in variants for call in variant.program.calls]
        self.packed_bytes = arena.aligned(sum(len(call.inputs) for call in calls))
        self.schedules = [self._schedule(variant) for variant in variants]

    def compile_packers(self) -> Any:
        packers = {name: packer for packer, name in self._packers.items()}
        return self._backend.compile_packers(packers, self.target)

    def _schedule(self, variant: Variant) -> Schedule:
        program, names, parameters, packers = variant.program, {}, {}, {}
        for task_id, part in variant.parts().items():
            kernel, config, names[task_id] = part.kernel, part.config, part.name
            self.parts[part.name] = part
            template = space.checked_template(kernel.task, config, self._machine)
            parameters[task_id] = template.parameters(config, kernel)
            packers[task_id] = {
                number: (self._packer_name(packing, kernel, number), packing)
                for number, packing in template.packings(config).items()
            }
        places, staging, arena_bytes = _place_buffers(program)

        def argument(buffer: int, dtype: str, shape: Shape, shift: int = 0) -> Argument:
            if buffer not in places:
                places[buffer] = "IN_FILE", self._weights.offset_of(program.constants[buffer])
            place, offset, port = *places[buffer], 0
            if place == "IN_PORT":
                offset, port = 0, offset
            return Argument(place, offset + shift, dtype, shape, port)

        labels = {
            step.label: number
            for number, step in enumerate(program.steps)
            if isinstance(step, Control) and step.action == "label"
        }
        steps: list[PlacedCall | PlacedControl] = []
        packings = {}
        for call in program.steps:
            if isinstance(call, Control):
                size = (call.source.distinct_bytes if call.source else 1,)
                given = (argument(b, "uint8", size, shift) for b, shift in shifted(call))
                steps.append(PlacedControl(call, tuple(given), labels.get(call.label, 0)))
                continue
            buffers = zip(shifted(call), parameters[call.task.id], strict=True)
            arguments = [argument(b, each.dtype, each.shape, shift) for (b, shift), each in buffers]
            for position, (packer, packing) in packers[call.task.id].items():
                array = program.constants[call.inputs[position]]
                source = replace(arguments[position], dtype=array.dtype.name, shape=(array.size,))
                number, packed = self._packing(packer, packing, source)
                packings[number], arguments[position] = packed, packed.arguments[1]
            steps.append(PlacedCall(names[call.task.id], tuple(arguments)))
        results = [argument(p.buffer, p.view.dtype, p.view.shape) for p in program.outputs]
        shapes = [
            None if p.true_shape is None else argument(p.true_shape, "int64", (len(p.view.shape),))
            for p in program.outputs
        ]
        return Schedule(packings, steps, results, shapes, staging, arena_bytes)

    def _packer_name(self, packing: Packing, kernel: Kernel, position: int) -> str:
        source = kernel.task.inputs[position]
        packer = self._backend.packer(packing, source.size, source.dtype, self._machine)
        return self._packers.setdefault(packer, f"{self._prefix}_packer{len(self._packers)}")

    def _packing(self, packer: str, packing: Packing, source: Argument) -> tuple[int, PlacedCall]:
        key = packer, source.offset
        if key not in self._packings:
            packed = Argument("IN_PACKED", self.packed_bytes, packing.dtype, (packing.size,))
            self._packings[key] = len(self._packings), PlacedCall(packer, (source, packed))
            self.packed_bytes += arena.aligned(packed.bytes)
        return self._packings[key]


def _place_buffers(program: Program) -> tuple[dict[int, tuple[Place, int]], list[int], int]:
    """Where all but the constants lie, where each port can be staged, and the arena's size."""
    sizes = buffer_bytes(program)
    shapes = {port.true_shape for port in program.outputs}
    lives = {
        buffer: arena.Lifetime(
            sizes[buffer], first, len(program.steps) if buffer in shapes else last
        )
        for buffer, (first, last) in lifetimes(program.steps).items()
    }

    ports: list[Port] = [*program.inputs.values(), *program.outputs]
    places: dict[int, tuple[Place, int]] = {}
    for number, port in enumerate(ports):
        # An output that is also an input, a constant or an earlier output is copied at the end.
        if number < len(program.inputs) or port.buffer in lives:
            lives.pop(port.buffer, None)
            places[port.buffer] = "IN_PORT", number
    offsets = arena.place(lives, warm=f"buffers of {WHOLE_MODEL}" in program.choices)
    places |= {buffer: ("IN_ARENA", offset) for buffer, offset in offsets.items()}

    end = max((offsets[b] + arena.aligned(life.bytes) for b, life in lives.items()), default=0)
    staging = []
    for port in ports:
        staging.append(end)
        end += arena.aligned(bytes_of(port.view.shape, port.view.dtype))
    return places, staging, end

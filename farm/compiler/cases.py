"""Data to check a candidate with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from farm.backends import BACKENDS, space
from farm.compiler import accuracy
from farm.ir.config import Config
from farm.ir.program import Kernel
from farm.ir.source import ImportedFunction
from farm.ir.strides import Array
from farm.ir.task import Task
from farm.loops.machine import Machine
from farm.operators.evaluation import evaluate, seeded_buffers

if TYPE_CHECKING:
    from farm.models.samples import Sample

ENTRY = "kernel"  # a candidate's function


@dataclass(frozen=True)
class Case:
    """For each argument, what to write at its start, and what it must hold after one call.

    An imported node's `sample` lets a doubtful answer be compared with the exact one.
    """

    contents: tuple[Array | None, ...]
    expected: tuple[Array | None, ...]
    sample: "Sample | None" = None

    def check(self, outputs: Sequence[Array]) -> accuracy.Agreement:
        limit = accuracy.KERNEL_LIMIT
        if self.sample:
            shaped = [a.reshape(e.shape) for a, e in zip(outputs, self.sample.outputs, strict=True)]
            return accuracy.check_sample(self.sample, shaped, limit)
        expected = [accuracy.Expected.near(a, limit) for a in self.expected if a is not None]
        return accuracy.check_outputs(outputs, expected)


def make_case(kernel: Kernel, packed: Mapping[int, Array]) -> Case:
    """`packed` is what `packed_inputs` gave for the config."""
    if kernel.source:
        return _imported_case(kernel.task, ImportedFunction.from_bytes(kernel.source))
    inputs, outputs = _template_case(kernel.task)
    inputs = [packed.get(number, array) for number, array in enumerate(inputs)]
    cursor = [np.zeros(1, np.int64)] if packed else []
    contents = (*inputs, *[None] * len(outputs), *cursor)
    return Case(contents, (*[None] * len(inputs), *outputs, *[None] * len(cursor)))


def packed_inputs(task: Task, config: Config, machine: Machine) -> dict[int, Array]:
    """The case's weights as the config wants them, by position. Packing them loads TVM."""
    packings = space.template_for(task, config, machine).packings(config)
    weights = [(packing, _inputs(task)[number]) for number, packing in packings.items()]
    return dict(zip(packings, BACKENDS[machine.backend].pack(weights, machine), strict=True))


_inputs = lru_cache(maxsize=2)(seeded_buffers)


@lru_cache(maxsize=2)
def _template_case(task: Task) -> tuple[list[Array], list[Array]]:
    return _inputs(task), evaluate(task, _inputs(task))


def _imported_case(task: Task, source: ImportedFunction) -> Case:
    from farm.models.samples import node_sample  # loads onnx, which build workers don't need

    given = list(zip(seeded_buffers(task), task.inputs, strict=True))
    feed = [flat.reshape(o.shape) for flat, o in given[: len(given) - len(source.constants)]]
    sample = node_sample(source.onnx_model, feed)
    inputs = (*feed, *source.constants)
    shapes = [shape for shape, _ in source.parameters[len(inputs) :]]
    outputs = [a.reshape(s) for a, s in zip(sample.outputs, shapes, strict=True)]
    return Case((*inputs, *[None] * len(outputs)), (*[None] * len(inputs), *outputs), sample)

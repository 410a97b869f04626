"""A candidate's arguments, and data to check it with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

import numpy as np

from farm.compiler import accuracy
from farm.compiler.program import Kernel
from farm.compiler.source import Source
from farm.kernels import reference, space
from farm.kernels.config import Config
from farm.kernels.machine import Machine
from farm.kernels.strides import Array
from farm.kernels.task import Operand, Shape, Task

if TYPE_CHECKING:
    from farm.models.samples import Sample

ENTRY = "kernel"  # a candidate's function
RING_SIZE = 16 * 2**20  # floats; more than the last cache of a phone or a board


@dataclass(frozen=True)
class Argument:
    """Packed weights lie in the "ring", at the position in the "cursor", which each call advances.

    So a candidate is timed with cold weights, as it runs in a model.
    """

    shape: Shape
    dtype: str
    role: Literal["input", "output", "ring", "cursor"]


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


def plain_arguments(kernel: Kernel) -> list[Argument]:
    """Before any weights are packed."""
    task = kernel.task
    if kernel.source:
        return [
            Argument(shape, dtype, "input" if number < len(task.inputs) else "output")
            for number, (shape, dtype) in enumerate(Source.from_bytes(kernel.source).parameters)
        ]
    operands = (*task.inputs, *task.tail.operands)
    inputs = [Argument((operand.size,), operand.dtype, "input") for operand in operands]
    output = Argument((math.prod(task.shape),), "float32", "output")
    return inputs + [output] * len(task.tail.outputs)


def arguments_of(kernel: Kernel, config: Config, machine: Machine) -> tuple[Argument, ...]:
    arguments = plain_arguments(kernel)
    if packed := space.template_for(kernel.task, config, machine).packed_size(config):
        arguments[1] = Argument((max(RING_SIZE, packed),), "float32", "ring")
        arguments.append(Argument((1,), "int64", "cursor"))
    return tuple(arguments)


def make_case(kernel: Kernel, config: Config, machine: Machine) -> Case:
    task = kernel.task
    if kernel.source:
        return _imported_case(task, Source.from_bytes(kernel.source))
    inputs, outputs = _template_case(task)
    contents: list[Array | None] = [*inputs, *[None] * len(outputs)]
    expected: list[Array | None] = [*[None] * len(inputs), *outputs]
    template = space.template_for(task, config, machine)
    if template.packed_size(config):
        contents[1] = template.pack(config, inputs[1].reshape(task.inputs[1].shape))
        contents.append(np.zeros(1, np.int64))
        expected.append(None)
    return Case(tuple(contents), tuple(expected))


@lru_cache(maxsize=2)
def _template_case(task: Task) -> tuple[list[Array], list[Array]]:
    random = np.random.default_rng(0)
    operands = (*task.inputs, *task.tail.operands)
    # Around a pole, or a root of nearly zero, rounding alone would exceed the error limit.
    positive = any(step.op in ("div", "sqrt") for step in task.tail.steps)
    buffers = [
        _positive(random, operand) if positive else random.standard_normal(operand.size, np.float32)
        for operand in operands
    ]
    if task.op in ("conv", "deconv", "matmul"):
        # Results near 1, as in a network, so that a clipping tail doesn't hide most of them.
        buffers[1] *= math.sqrt(task.shape[-1] / math.prod(task.inputs[1].shape))
    tables = [number for number, operand in enumerate(operands) if operand.dtype != "float32"]
    # Integer inputs index the first input's axes, from the second on.
    for number, limit in zip(tables, task.inputs[0].shape[1:], strict=False):
        indices = random.integers(limit, size=operands[number].size)
        buffers[number] = indices.astype(operands[number].dtype)
    return buffers, reference.evaluate(task, buffers)


def _positive(random: np.random.Generator, operand: Operand) -> Array:
    return random.uniform(0.5, 1, operand.size).astype(np.float32)


def _imported_case(task: Task, source: Source) -> Case:
    from farm.models.samples import node_sample  # loads onnx, which build workers don't need

    random = np.random.default_rng(0)
    feed = []
    for operand in task.inputs[: len(task.inputs) - len(source.constants)]:
        if operand.dtype.startswith("float"):
            values = _positive(random, operand)
        elif task["operator"] in ("Div", "Mod"):
            values = random.integers(1, 9, operand.size)
        else:
            # The only integers that are sure to be valid indices are -1 and 0.
            values = random.integers(operand.dtype.startswith("int") * -1, 1, operand.size)
        feed.append(values.astype(operand.dtype).reshape(operand.shape))
    sample = node_sample(source.onnx_model, feed)
    inputs = (*feed, *source.constants)
    shapes = [shape for shape, _ in source.parameters[len(inputs) :]]
    outputs = [a.reshape(s) for a, s in zip(sample.outputs, shapes, strict=True)]
    return Case((*inputs, *[None] * len(outputs)), (*[None] * len(inputs), *outputs), sample)

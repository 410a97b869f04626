"""A model as a sequence of kernel calls over flat buffers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from farm.compiler.graph import Draft, Value
from farm.kernels.strides import Array, merge_axes
from farm.kernels.task import Operand, Step, Tail, Task

if TYPE_CHECKING:
    from farm.models.model import Model


@dataclass(frozen=True)
class Kernel:
    """A task, how often the model calls it, and the nodes of its first call.

    `source` is set where TVM's importer lowered the task; see `imported`.
    """

    task: Task
    count: int = 1
    nodes: tuple[str, ...] = ()
    source: bytes | None = None


@dataclass(frozen=True)
class Call:
    """`inputs` are the buffers of the task's inputs, then of its tail's operands."""

    task: Task
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    kernels: dict[str, Kernel]
    calls: tuple[Call, ...]
    constants: Mapping[int, Array]
    inputs: Mapping[str, Value]
    outputs: tuple[Value, ...]


def lower(model: Model) -> Program:
    """Raises InputError, listing every node that can't be lowered."""
    from farm.compiler.lowering import Lowerer  # loads onnx, which build workers don't need

    lowerer = Lowerer(model)
    outputs = [lowerer.output(spec.name) for spec in model.outputs]
    return assemble(lowerer.graph.drafts, lowerer.graph.constants, lowerer.inputs, outputs)


def assemble(
    drafts: Sequence[Draft],
    constants: Mapping[int, Array],
    inputs: Mapping[str, Value],
    outputs: Sequence[Value],
) -> Program:
    """Keeps what the outputs need: a call stores only those of its results that are read."""
    needed = {value.buffer for value in outputs}
    kept: list[tuple[Call, Draft]] = []
    for draft in reversed(drafts):
        if not needed.isdisjoint(draft.results):
            call = _call(draft, needed)
            needed.update(call.inputs)
            kept.append((call, draft))
    kept.reverse()

    kernels: dict[str, Kernel] = {}
    for call, draft in kept:
        kernel = kernels.get(call.task.id) or Kernel(
            call.task, 0, tuple(filter(None, draft.nodes)), draft.source
        )
        kernels[call.task.id] = replace(kernel, count=kernel.count + 1)
    used = {buffer: array for buffer, array in constants.items() if buffer in needed}
    return Program(kernels, tuple(call for call, _ in kept), used, inputs, tuple(outputs))


def _call(draft: Draft, needed: set[int]) -> Call:
    attributes = tuple(sorted(draft.attributes.items()))
    written = {b: name for b, name in draft.results.items() if b in needed or draft.source}
    tail, operands = _tail(draft, written.values()) if not draft.source else (Tail(), [])
    task = Task(draft.op, tuple(map(_plain, draft.inputs)), draft.shape, attributes, tail)
    if draft.op == "elementwise":
        task = _with_long_rows(task)
    return Call(task, tuple(value.buffer for value in (*draft.inputs, *operands)), tuple(written))


def _tail(draft: Draft, outputs: Iterable[str]) -> tuple[Tail, list[Value]]:
    """The steps that lead to the outputs, numbered afresh."""
    outputs = list(outputs)
    live: set[str | float] = set(outputs)
    for number, step in reversed(list(enumerate(draft.steps))):
        if f"s{number}" in live:
            live.update(step.arguments)
    operands = {f"e{n}": value for n, value in enumerate(draft.operands) if f"e{n}" in live}
    steps = {f"s{n}": step for n, step in enumerate(draft.steps) if f"s{n}" in live}
    names = {old: f"{old[0]}{new}" for group in (operands, steps) for new, old in enumerate(group)}
    names["x"] = "x"
    renamed = tuple(
        Step(step.op, tuple(names[a] if isinstance(a, str) else a for a in step.arguments))
        for step in steps.values()
    )
    tail = Tail(tuple(map(_plain, operands.values())), renamed, tuple(names[o] for o in outputs))
    return tail, list(operands.values())


def _plain(value: Value) -> Operand:
    """The stride of an axis of length 1 means nothing, and must not tell equal tasks apart."""
    view = value.view
    strides = (s if n > 1 else 0 for n, s in zip(view.shape, view.strides, strict=True))
    return replace(view, strides=tuple(strides))


def _with_long_rows(task: Task) -> Task:
    operands = (*task.inputs, *task.tail.operands)
    shape, strides = merge_axes(task.shape, *(operand.strides for operand in operands))
    first, *rest = (
        replace(operand, shape=shape or (1,), strides=merged or (0,))
        for operand, merged in zip(operands, strides, strict=True)
    )
    tail = replace(task.tail, operands=tuple(rest))
    return replace(task, inputs=(first,), shape=first.shape, tail=tail)

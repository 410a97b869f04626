"""Runs a program on the host, with no code of farm's own kernels."""

import collections
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from farm import faults
from farm.errors import InputError
from farm.ir import strides
from farm.ir.program import Call, Control, Port, Program, lifetimes
from farm.ir.source import ImportedFunction
from farm.ir.strides import Array
from farm.operators.evaluation import evaluate
from farm.quiet import quietly

LONGEST_SECONDS = 900.0  # for a program that loops


def run_program(program: Program, inputs: Sequence[Array]) -> list[Array]:
    """Templates run as their NumPy references; imported nodes as TVM compiles them, unscheduled."""
    buffers = dict(program.constants)
    for value, array in zip(program.inputs.values(), inputs, strict=True):
        buffers[value.buffer] = array.ravel()
    kept = {buffer for port in program.outputs for buffer in (port.buffer, port.true_shape)}
    # Freed once the step that follows is reached, which a loop's last is only when it has ended.
    dead: dict[int, list[int]] = collections.defaultdict(list)
    for buffer, (_, last) in lifetimes(program.steps).items():
        dead[last + 1] += [] if buffer in kept else [buffer]
    labels = {
        step.label: number
        for number, step in enumerate(program.steps)
        if isinstance(step, Control) and step.action == "label"
    }
    for step in program.steps:
        if isinstance(step, Control) and step.source:  # A loop may take no turn.
            buffers[step.outputs[0]] = np.zeros(step.slots * step.source.size, step.source.dtype)
            kept.add(step.outputs[0])

    compiled: dict[str, Any] = {}
    now, deadline = 0, time.monotonic() + LONGEST_SECONDS
    while now < len(program.steps):
        for buffer in dead[now]:
            if buffer not in kept:
                buffers.pop(buffer, None)
        step, now = program.steps[now], now + 1
        arrays = [buffers[buffer] for buffer in step.inputs]
        if isinstance(step, Call):
            buffers.update(zip(step.outputs, _call(program, step, arrays, compiled), strict=True))
        elif step.action == "move":
            source, *slot = arrays
            start = source.size * (slot[0].item() if slot else 0)
            buffers[step.outputs[0]][start : start + source.size] = source
        elif step.action != "label" and not (arrays and arrays[0].item()):
            if step.action == "require":
                raise InputError(f"{step.message}. Give other data with --input.")
            if time.monotonic() > deadline:
                raise InputError(f"A loop didn't end in {LONGEST_SECONDS:.0f} s on the host.")
            now = labels[step.label]
    return [_output(port, buffers) for port in program.outputs]


def _output(port: Port, buffers: dict[int, Array]) -> Array:
    if port.true_shape is None:
        return strides.window(buffers[port.buffer], port.view)
    shape = buffers[port.true_shape].tolist()
    return buffers[port.buffer][: math.prod(shape)].reshape(shape)


def _call(
    program: Program, call: Call, arrays: Sequence[Array], compiled: dict[str, Any]
) -> list[Array]:
    source = program.kernels[call.task.id].source
    with faults.blaming_farm(call.nodes):
        if source:
            return _run_imported(call, ImportedFunction.from_bytes(source), arrays, compiled)
        return evaluate(call.task, arrays)


def _run_imported(
    call: Call, source: ImportedFunction, arrays: Sequence[Array], compiled: dict[str, Any]
) -> list[Array]:
    import tvm

    if call.task.id not in compiled:
        function = tvm.ir.load_json(source.function).with_attr("global_symbol", "node")
        with quietly():
            compiled[call.task.id] = tvm.tirx.build(function, "llvm")
    outputs = [np.zeros(shape, dtype) for shape, dtype in source.parameters[len(arrays) :]]
    tensors = [
        tvm.runtime.tensor(array.reshape(shape))
        for array, (shape, _) in zip([*arrays, *outputs], source.parameters, strict=True)
    ]
    compiled[call.task.id]["node"](*tensors)
    return [tensor.numpy().ravel() for tensor in tensors[len(arrays) :]]

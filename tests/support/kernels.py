"""Runs kernels and whole programs in this process."""

import math
import tempfile
from pathlib import Path

import numpy as np
import tvm
import tvm.relax

from farm.compiler import codegen
from farm.compiler.accuracy import check_model, relative_error
from farm.compiler.library import build_library
from farm.compiler.machines import machine_for
from farm.compiler.program import lower
from farm.devices.local import local_class
from farm.kernels import reference, space
from farm.kernels.function import kernel_function
from farm.settings import Settings
from farm.toolchains import toolchain_for

GUARD = 64


def kernel_error(task, config, machine):
    """Against NumPy. The code is shaped for `machine`, but compiled for this one."""
    random = np.random.default_rng(0)
    operands = (*task.inputs, *task.tail.operands)
    buffers = [random.standard_normal(operand.size, np.float32) for operand in operands]
    limits = iter(task.inputs[0].shape[1:])
    for number, operand in enumerate(operands):
        if operand.dtype != "float32":
            buffers[number] = random.integers(next(limits), size=operand.size).astype(operand.dtype)
    expected = reference.evaluate(task, buffers)
    outputs = run_kernel(task, config, machine, buffers)
    return max(map(relative_error, outputs, expected))


def run_kernel(task, config, machine, buffers):
    buffers = list(buffers)
    template = space.template_for(task, config, machine)
    if size := template.packed_size(config):
        buffers[1] = template.pack(config, buffers[1].reshape(task.inputs[1].shape))
        assert buffers[1].shape == (size,)
    function = kernel_function(task, config, machine)
    module = codegen.compile_templates({"kernel": function}, local_class().target, machine.threads)

    # NaNs surround every buffer: a stray read spoils the result, and a stray write shows.
    unwritten = [np.full(math.prod(task.shape), np.nan, np.float32)] * len(task.tail.outputs)
    fenced = [_fenced(array) for array in (*buffers, *unwritten)]
    module["kernel"](*(tvm.runtime.from_dlpack(array[GUARD:-GUARD]) for array in fenced))
    outputs = fenced[len(buffers) :]
    assert all(np.isnan(o[:GUARD]).all() and np.isnan(o[-GUARD:]).all() for o in outputs)
    return [output[GUARD:-GUARD] for output in outputs]


def _fenced(array):
    room = np.full(array.size + 3 * GUARD, np.nan if array.dtype.kind == "f" else 0, array.dtype)
    aligned = room[-room.ctypes.data % 64 // array.itemsize :][: array.size + 2 * GUARD]
    aligned[GUARD:-GUARD] = array
    return aligned


def host_machine(threads=1):
    return machine_for(local_class().target, threads)


def load_library(program, path, threads=1, configs=None):
    """Builds model.so and loads it as a user of stock TVM would."""
    target = local_class().target
    build_library(program, configs or {}, target, threads, toolchain_for(target, Settings()), path)
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]

    def run(*inputs):
        result = main(*map(tvm.runtime.tensor, inputs))
        return [result.numpy()] if hasattr(result, "numpy") else [r.numpy() for r in result]

    return run


def compiled(model, program=None, threads=1, configs=None):
    """The model as a function of arrays, whose `agreement()` is farm's check of it."""
    path = Path(tempfile.mkdtemp(dir="."), "model.so").absolute()
    run = load_library(program or lower(model), path, threads, configs)
    run.agreement = lambda: check_model(model, lambda inputs: run(*inputs))
    return run

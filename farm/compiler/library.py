"""A program and its configs become model.so, which runs in Relax's virtual machine."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tvm
from tvm import relax

from farm.backends import BACKENDS, machine_for, space
from farm.backends.template import Template
from farm.ir.config import Config
from farm.ir.program import Call, Kernel, Program
from farm.ir.strides import Array
from farm.ir.task import Shape, Task
from farm.loops.machine import Machine
from farm.target import Target

if TYPE_CHECKING:
    from farm.toolchains import Toolchain


Kernels = Mapping[str, tuple[Kernel, Template, Config]]


def function_name(task: Task) -> str:
    return task.id.replace("-", "_")


def build_library(
    program: Program,
    configs: Mapping[str, Config],
    target: Target,
    threads: int,
    toolchain: Toolchain,
    path: Path,
) -> None:
    """Tasks that have no config take their default."""
    machine = machine_for(target, threads)
    kernels = {}
    for task_id, kernel in program.kernels.items():
        config = configs.get(task_id) or space.default_config(kernel.task, machine)
        template = space.checked_template(kernel.task, config, machine)
        kernels[function_name(kernel.task)] = kernel, template, config
    code = BACKENDS[machine.backend].compile(kernels, target, machine)
    objects: list[str] = []
    with tempfile.TemporaryDirectory(prefix="objects-", dir=path.parent) as folder:
        # Linking waits until TVM has let go of its several copies of the weights.
        _executable(program, kernels, machine, code, target).export_library(
            path, fcompile=lambda _, written: objects.extend(written), workspace_dir=folder
        )
        toolchain.link(list(map(Path, objects)), path)


def _executable(
    program: Program, kernels: Kernels, machine: Machine, code: Any, target: Target
) -> Any:
    module = _Main(program, kernels, machine).module
    # Relax's own pipeline, less LegalizeOps, which would turn reshapes from views into copies.
    for lowering in (
        relax.transform.RemovePurityChecking(),
        relax.transform.CallTIRRewrite(),
        relax.transform.StaticPlanBlockMemory(),
        relax.transform.LowerAllocTensor(),
        relax.transform.KillAfterLastUse(),
        relax.transform.LowerRuntimeBuiltin(),
        relax.transform.VMShapeLower(),
        relax.transform.AttachGlobalSymbol(),
    ):
        module = lowering(module)
    bytecode = relax.ExecBuilder()
    relax._ffi_api.VMCodeGen(bytecode, module)
    described = tvm.target.Target(target.for_tvm(machine.threads))
    return relax._ffi_api.VMLink(bytecode, described, code, [], {})


def _packed_weights(
    program: Program, kernels: Kernels, machine: Machine
) -> dict[tuple[str, int, int], Array]:
    """By the task, the position among its inputs, and the buffer that is packed."""
    packings = {k.task.id: template.packings(config) for k, template, config in kernels.values()}
    weights = {
        (call.task.id, number, call.inputs[number]): (
            packing,
            program.constants[call.inputs[number]],
        )
        for call in program.calls
        for number, packing in packings[call.task.id].items()
    }
    packed = BACKENDS[machine.backend].pack(list(weights.values()), machine)
    return dict(zip(weights, packed, strict=True))


class _Main:
    """The Relax function that calls the kernels in order."""

    def __init__(self, program: Program, kernels: Kernels, machine: Machine) -> None:
        self._program, self._kernels = program, kernels
        self._packed = _packed_weights(program, kernels, machine)
        self._builder = relax.BlockBuilder()
        self._tensors = {
            value.buffer: relax.Var(
                f"input{number}", relax.TensorType(value.view.shape, value.view.dtype)
            )
            for number, value in enumerate(program.inputs.values())
        }
        with self._builder.function("main", list(self._tensors.values())):
            for call in program.calls:
                self._emit(call)
            outputs = [self._tensor(value.buffer, value.view.shape) for value in program.outputs]
            self._builder.emit_func_output(
                outputs[0] if len(outputs) == 1 else relax.Tuple(outputs)
            )
        self.module = self._builder.get()

    def _emit(self, call: Call) -> None:
        task = call.task
        kernel, template, config = self._kernels[function_name(task)]
        parameters = template.parameters(config, kernel)
        arguments = [
            relax.const(self._packed[task.id, number, buffer], parameter.dtype)
            if parameter.role == "packed"
            else self._tensor(buffer, parameter.shape)
            for number, (buffer, parameter) in enumerate(zip(call.inputs, parameters, strict=False))
        ]
        types = [relax.TensorType(each.shape, each.dtype) for each in parameters[len(arguments) :]]
        result = self._builder.emit(relax.call_dps_packed(function_name(task), arguments, types))
        for number, buffer in enumerate(call.outputs):
            self._tensors[buffer] = self._builder.emit(result[number]) if types[1:] else result

    def _tensor(self, buffer: int, shape: Shape) -> Any:
        if 0 in shape and buffer not in self._tensors:  # TVM can't load an empty constant.
            dtype = self._program.constants[buffer].dtype.name
            return self._builder.emit(
                relax.op.builtin.alloc_tensor(relax.ShapeExpr(shape), dtype, 0)
            )
        if buffer not in self._tensors:
            array = self._program.constants[buffer]
            self._tensors[buffer] = relax.const(array.reshape(shape), array.dtype.name)
        tensor = self._tensors[buffer]
        if tuple(map(int, tensor.ty.shape.values)) == shape:
            return tensor
        return self._builder.emit(relax.op.reshape(tensor, relax.ShapeExpr(shape)))

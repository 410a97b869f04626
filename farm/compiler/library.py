"""A program and its configs become model.so, which runs in Relax's virtual machine."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tvm
from tvm import relax

from farm.compiler import cases, codegen
from farm.compiler.machines import machine_for
from farm.compiler.program import Call, Program
from farm.kernels import space
from farm.kernels.config import Config
from farm.kernels.machine import Machine
from farm.kernels.task import Shape, Task
from farm.target import Target

if TYPE_CHECKING:
    from farm.toolchains import Toolchain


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
    chosen = {
        task_id: configs.get(task_id) or space.default_config(kernel.task, machine)
        for task_id, kernel in program.kernels.items()
    }
    kernels = {function_name(k.task): (k, chosen[k.task.id]) for k in program.kernels.values()}
    code = codegen.compile_kernels(kernels, target, threads)
    objects: list[str] = []
    with tempfile.TemporaryDirectory(prefix="objects-", dir=path.parent) as folder:
        # Linking waits until TVM has let go of its several copies of the weights.
        _executable(program, chosen, machine, code, target).export_library(
            path, fcompile=lambda _, written: objects.extend(written), workspace_dir=folder
        )
        toolchain.link(list(map(Path, objects)), path)


def _executable(
    program: Program, configs: Mapping[str, Config], machine: Machine, code: Any, target: Target
) -> Any:
    module = _Main(program, configs, machine).module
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


class _Main:
    """The Relax function that calls the kernels in order."""

    def __init__(self, program: Program, configs: Mapping[str, Config], machine: Machine) -> None:
        self._program, self._configs, self._machine = program, configs, machine
        self._builder = relax.BlockBuilder()
        self._tensors = {
            value.buffer: relax.Var(
                f"input{number}", relax.TensorType(value.shape, value.view.dtype)
            )
            for number, value in enumerate(program.inputs.values())
        }
        with self._builder.function("main", list(self._tensors.values())):
            for call in program.calls:
                self._emit(call)
            outputs = [self._tensor(value.buffer, value.shape) for value in program.outputs]
            self._builder.emit_func_output(
                outputs[0] if len(outputs) == 1 else relax.Tuple(outputs)
            )
        self.module = self._builder.get()

    def _emit(self, call: Call) -> None:
        task, config = call.task, self._configs[call.task.id]
        parameters = cases.plain_arguments(self._program.kernels[task.id])
        template = space.template_for(task, config, self._machine)
        arguments = []
        for number, buffer in enumerate(call.inputs):
            if number == 1 and template.packed_size(config):
                weights = self._program.constants[buffer].reshape(task.inputs[1].shape)
                arguments.append(relax.const(template.pack(config, weights), "float32"))
            else:
                arguments.append(self._tensor(buffer, parameters[number].shape))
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

"""The bytecode that lets stock TVM run a library: a `main` that hands over to embedded/relax.c."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from farm.ir.placed import bytes_of
from farm.ir.program import Program
from farm.ir.target import Target
from farm.ir.task import Shape


def executable(programs: Sequence[Program], module: Any, target: Target) -> Any:
    """With a program for each signature. The bytecode is exported for `module`'s target."""
    code, count = relax.ExecBuilder(), len(programs[0].inputs)
    inputs, fits = [code.r(number) for number in range(count)], code.r(count)
    with code.function("main", count, [f"input{number}" for number in range(count)]):
        for number, program in enumerate(programs):
            calls, result = _run(code, program, inputs, first_register=count + 1)
            # The last takes whatever is left, so that the library explains what is wrong with it.
            if number + 1 < len(programs):
                code.emit_call("farm_fits", [code.imm(number), *inputs], dst=fits)
                code.emit_if(fits, len(calls) + 2)
            for function, arguments, register in calls:
                code.emit_call(function, arguments, dst=register)
            code.emit_ret(result)
    described = tvm.target.Target(target.for_tvm(1))
    return relax._ffi_api.VMLink(code, described, module, [], {})


def _run(
    code: Any, program: Program, inputs: Sequence[int], first_register: int
) -> tuple[list[tuple[str, list[Any], int]], int]:
    """Calls, each with the register for its result, and the register that holds the answer."""
    calls: list[tuple[str, list[Any], int]] = []
    zero, scope = code.imm(0), code.convert_constant("global")

    def call(function: str, *arguments: Any) -> int:
        calls.append((function, list(arguments), code.r(first_register + len(calls))))
        return calls[-1][2]

    def storage(shape: Shape, dtype: str) -> int:
        size, byte = (bytes_of(shape, dtype),), tvm.DataType("uint8")
        return call("vm.builtin.alloc_storage", code.vm_state(), size, zero, byte, scope)

    def tensor(memory: int, shape: Shape | int, dtype: str) -> int:
        return call("vm.builtin.alloc_tensor", memory, zero, shape, tvm.DataType(dtype))

    types = [(port.view.shape, port.view.dtype) for port in program.outputs]
    if any(port.true_shape is not None for port in program.outputs):
        types += [((len(shape),), "int64") for shape, _ in types]
    memories = [storage(*each) for each in types]
    tensors = [tensor(memory, *each) for memory, each in zip(memories, types, strict=True)]
    call("farm_run", *inputs, *tensors)
    outputs, shapes = tensors[: len(program.outputs)], tensors[len(program.outputs) :]
    for at, port in enumerate(program.outputs):
        if port.true_shape is not None:
            shape = call("vm.builtin.tensor_to_shape", shapes[at])
            outputs[at] = tensor(memories[at], shape, port.view.dtype)
    return calls, call("vm.builtin.make_tuple", *outputs) if len(outputs) > 1 else outputs[0]

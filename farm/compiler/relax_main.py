"""The bytecode that lets stock TVM run a library: a `main` that hands over to embedded/relax.c."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from farm.compiler.schedule import bytes_of
from farm.ir.program import Program
from farm.target import Target


def executable(programs: Sequence[Program], module: Any, target: Target) -> Any:
    """With a program for each signature. The bytecode is exported for `module`'s target."""
    code, count = relax.ExecBuilder(), len(programs[0].inputs)
    inputs, fits = [code.r(number) for number in range(count)], code.r(count)
    with code.function("main", count, [f"input{number}" for number in range(count)]):
        for number, program in enumerate(programs):
            # The last takes whatever is left, so that the library explains what is wrong with it.
            if number + 1 < len(programs):
                code.emit_call("farm_fits", [code.imm(number), *inputs], dst=fits)
                code.emit_if(fits, 1 + _length_of_run(program))
            _emit_run(code, program, inputs, first_register=count + 1)
    described = tvm.target.Target(target.for_tvm(1))
    return relax._ffi_api.VMLink(code, described, module, [], {})


def _emit_run(code: Any, program: Program, inputs: Sequence[int], first_register: int) -> None:
    zero, outputs = code.imm(0), []
    for number, port in enumerate(program.outputs):
        shape, dtype, output = port.view.shape, port.view.dtype, code.r(first_register + number)
        size, scope = (bytes_of(shape, dtype),), code.convert_constant("global")
        storage = [code.vm_state(), size, zero, tvm.DataType("uint8"), scope]
        code.emit_call("vm.builtin.alloc_storage", storage, dst=output)
        tensor = [output, zero, shape, tvm.DataType(dtype)]
        code.emit_call("vm.builtin.alloc_tensor", tensor, dst=output)
        outputs.append(output)
    code.emit_call("farm_run", [*inputs, *outputs])
    if len(outputs) > 1:
        code.emit_call("vm.builtin.make_tuple", outputs, dst=outputs[0])
    code.emit_ret(outputs[0])


def _length_of_run(program: Program) -> int:
    """How many instructions `_emit_run` emits."""
    return 2 * len(program.outputs) + (len(program.outputs) > 1) + 2

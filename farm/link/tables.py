"""Writes the C file that describes a model to its runtime. embedded/plan.h has the types."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template

from farm.backends.opencl.schedule import Copy, GpuBuffer, GpuCode, GpuSchedule
from farm.errors import InputError
from farm.ir.c_types import MAX_RANK, MAX_THREADS, type_code
from farm.ir.machine import CACHE_LINE
from farm.ir.placed import Argument, PlacedCall, PlacedControl, bytes_of
from farm.ir.program import Port
from farm.ir.target import Gpu
from farm.link.features import Feature
from farm.link.schedule import Schedule, TargetCode
from farm.link.variant import Variant
from farm.runtime import embedded
from farm.runtime.embedded import string_literal


def write_tables(
    signatures: Sequence[Variant],
    codes: Sequence[tuple[TargetCode, Sequence[Feature]]],
    weights: Path,
    name: str,
) -> str:
    functions = {name for code, _ in codes for name in code.functions}
    program = signatures[0].program
    info = _struct(
        "FARM_API_VERSION",
        len(program.inputs),
        len(program.outputs),
        _counted("FarmSignature", [_signature(variant) for variant in signatures]),
    )
    library = _struct(
        info,
        string_literal(", or ".join(map(_shapes, signatures))),
        "weights",
        weights.stat().st_size,
        _counted("Code", [_code(code, features) for code, features in codes]),
        "&opencl_runtime" if any(code.gpu for code, _ in codes) else "NULL",
    )
    assembly = (
        f'.pushsection .rodata.weights, "a"\n.balign {CACHE_LINE}\n'
        f"weights:\n.incbin {string_literal(str(weights.absolute()))}\n.byte 0\n.popsection\n"
    )
    return "\n".join(
        [
            '#include "plan.h"',
            f"__asm__({string_literal(assembly)});",
            'extern const char weights[] __attribute__((visibility("hidden")));',
            *(f"Kernel __tvm_ffi_{function};" for function in sorted(functions)),
            f"const Library library = {library};",
            Template((embedded.FOLDER / "named.c.in").read_text()).substitute(name=name),
        ]
    )


def _shapes(variant: Variant) -> str:
    return " ".join(
        f"{name}={'x'.join(map(str, port.view.shape)) or 'scalar'}"
        for name, port in variant.program.inputs.items()
    )


def _signature(variant: Variant) -> str:
    outputs = variant.program.outputs
    names = variant.program.output_names or [f"output{number}" for number in range(len(outputs))]
    return _struct(
        _array("FarmTensor", [_tensor(*each) for each in variant.program.inputs.items()]),
        _array("FarmTensor", [_tensor(*each) for each in zip(names, outputs, strict=True)]),
    )


def _tensor(name: str, port: Port) -> str:
    shape, dtype = port.view.shape, port.view.dtype
    if len(shape) > MAX_RANK:
        raise InputError(f"{name} has {len(shape)} axes. A library takes at most {MAX_RANK}.")
    size, axes = bytes_of(shape, dtype), _struct(*shape or (0,))
    return _struct(string_literal(name), "NULL", size, type_code(dtype), len(shape), axes)


def _code(code: TargetCode, features: Sequence[Feature]) -> str:
    target = code.target
    has = dict.fromkeys(f"+{feature.name}" for feature in features)
    gpu = [f"with {target.gpu.description}"] if target.gpu else []
    # Only an instruction that rounds to float16 sets the flag for overflow. A function doesn't.
    rounds = target.architecture == "aarch64" or "+f16c" in has or "+vfp4" in has
    has_flag = rounds and not target.gpu
    return _struct(
        string_literal(" ".join([target.mtriple, target.mcpu, *has, *gpu])),
        min(code.threads, MAX_THREADS),
        _counted("Feature", [_struct(string_literal(f.name), f.word, f.bit) for f in features]),
        _counted("unsigned", code.cores),
        max(schedule.arena_bytes for schedule in code.schedules),
        code.packed_bytes,
        _array("Plan", [_plan(schedule, has_flag) for schedule in code.schedules]),
        _array("GpuCode", [_gpu_code(code.gpu, target.gpu)] if code.gpu and target.gpu else []),
        code.number,
    )


def _gpu_code(code: GpuCode, gpu: Gpu) -> str:
    return _struct(
        string_literal(gpu.model),
        string_literal(gpu.version),
        string_literal(gpu.driver),
        _counted("char* const", list(map(string_literal, code.programs))),
        _counted("GpuBuffer", list(map(_gpu_buffer, code.buffers))),
        code.bindings,
        _array("GpuPlan", map(_gpu_plan, code.schedules)),
    )


def _gpu_buffer(buffer: GpuBuffer) -> str:
    source = buffer.source
    offset = source.offset if isinstance(source, Argument) else 0
    packer = _call(source) if isinstance(source, PlacedCall) else "{0}"
    return _struct(buffer.bytes, int(source is not None), offset, packer)


def _gpu_plan(schedule: GpuSchedule) -> str:
    steps = [
        _struct(
            s.program, s.binding, _array("int", s.buffers), _copies(s.downloads), _copies(s.uploads)
        )
        for s in schedule.steps
    ]
    ports = _copies(schedule.inputs), _copies(schedule.outputs)
    return _struct(*ports, schedule.flag, _array("GpuStep", steps))


def _copies(copies: Sequence[Copy]) -> str:
    items = [_struct(each.buffer, each.place.bytes, _argument(each.place)) for each in copies]
    return _struct(_counted("Copy", items))


def _plan(schedule: Schedule, has_flag: bool) -> str:
    packings = [
        _struct(number, call.arguments[0].bytes, _call(call))
        for number, call in schedule.packings.items()
    ]
    steps = [_step(step, number in schedule.in_half) for number, step in enumerate(schedule.steps)]
    return _struct(
        _counted("Packing", packings),
        _counted("Step", steps),
        _array("Argument", map(_argument, schedule.results)),
        _array("Argument", (_argument(s) if s else "{0}" for s in schedule.true_shapes)),
        _array("size_t", schedule.staging),
        int(bool(schedule.in_half) and not has_flag),
    )


def _step(step: PlacedCall | PlacedControl | None, in_half: bool) -> str:
    if step is None:
        return "{0}"
    if isinstance(step, PlacedCall):
        return _struct("CALL", _call(step), 0, "NULL", int(in_half))
    call = _struct("NULL", _counted("Argument", list(map(_argument, step.arguments))))
    message = string_literal(step.control.message)
    return _struct(step.control.action.upper(), call, step.target, message, 0)


def _call(call: PlacedCall) -> str:
    arguments = _counted("Argument", list(map(_argument, call.arguments)))
    return "\n" + _struct(f"__tvm_ffi_{call.function}", arguments)


def _argument(argument: Argument) -> str:
    shape = _counted("int64_t", argument.shape)
    return _struct(argument.place, argument.port, argument.offset, type_code(argument.dtype), shape)


def _struct(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _array(element: str, items: Iterable[object]) -> str:
    listed = list(items)
    return f"(const {element}[]){_struct(*listed)}" if listed else "NULL"


def _counted(element: str, items: Sequence[object]) -> str:
    return f"{len(items)}, {_array(element, items)}"

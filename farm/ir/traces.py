"""The MetaSchedule traces that may be replayed.

A trace can carry code: an annotation such as `pragma_import_llvm` is compiled into the kernel, and
an input in braces is deserialised as an object. So only what the CPU rules generate is allowed,
and text only where it names a block, a variable or a known word.
"""

import re
from typing import Any

MAX_INSTRUCTIONS = 10_000

# The kinds of each instruction's attributes, in order.
_INSTRUCTIONS: dict[str, tuple[str, ...]] = {
    "AddUnitLoop": (),
    "Annotate": ("annotation",),
    "CacheRead": ("number", "storage"),
    "CacheWrite": ("number", "storage"),
    "ComputeAt": ("number", "number"),
    "ComputeInline": (),
    "DecomposeReduction": (),
    "EnterPostproc": (),
    "Fuse": ("number",),
    "GetChildBlocks": (),
    "GetConsumers": (),
    "GetLoops": (),
    "GetOutputBlocks": (),
    "GetProducers": (),
    "GetSBlock": ("name", "name"),
    "Parallel": (),
    "RFactor": ("number",),
    "Reorder": (),
    "ReverseComputeAt": ("number", "number"),
    "ReverseComputeInline": (),
    "SampleCategorical": ("numbers", "numbers"),
    "SampleComputeLocation": (),
    "SamplePerfectTile": ("number", "number"),
    "Split": ("number", "number"),
    "Unannotate": ("annotation",),
    "Unroll": (),
    "Vectorize": (),
}
_TILING = "meta_schedule.tiling_structure"
_ANNOTATIONS = (
    _TILING,
    "meta_schedule.parallel",
    "meta_schedule.random_compute_producer",
    "meta_schedule.unroll_explicit",
    "meta_schedule.unroll_implicit",
    "meta_schedule.vectorize",
    "pragma_auto_unroll_max_step",
    "pragma_unroll_explicit",
)
_VARIABLE = re.compile(r"[blv][0-9]{1,9}|None|_")
_NAME = re.compile(r"[\w.]{1,200}", re.ASCII)
_TILING_STRUCTURE = re.compile(r'"[SR]{1,16}"')


def check_trace(trace: Any) -> None:
    """Raises ValueError unless `trace`, as `Trace.as_json` lays it out, is a plain CPU schedule."""
    match trace:
        case [[*instructions], [*decisions]] if len(instructions) <= MAX_INSTRUCTIONS:
            pass
        case _:
            raise ValueError(
                f"a trace is [instructions, decisions], with at most {MAX_INSTRUCTIONS} of each"
            )
    for instruction in instructions:
        _check_instruction(instruction)
    if len(decisions) > len(instructions):
        raise ValueError("the trace has more decisions than instructions")
    for decision in decisions:
        match decision:
            case [int(index), choice] if 0 <= index < len(instructions) and (
                _is("number", choice) or _is("numbers", choice)
            ):
                pass
            case _:
                raise ValueError(f"the trace's decision {_shown(decision)} is malformed")


def _check_instruction(instruction: Any) -> None:
    match instruction:
        case [str(name), [*inputs], [*attributes], [*outputs]]:
            pass
        case _:
            raise ValueError(f"the trace's instruction {_shown(instruction)} is malformed")
    kinds = _INSTRUCTIONS.get(name)
    if kinds is None:
        raise ValueError(f"the trace instruction {_shown(name)} is not allowed")
    if len(attributes) != len(kinds) or not all(map(_is, kinds, attributes)):
        raise ValueError(f"{name} with {_shown(attributes)} is not allowed in a trace")
    if name == "Annotate" and attributes == [_TILING] and inputs and _is("tiling", inputs[-1]):
        inputs.pop()
    for value in inputs:
        if not (_is("number", value) or _is("variable", value) or _is("variables", value)):
            raise ValueError(f"the input {_shown(value)} of {name} is not allowed in a trace")
    if not _is("variables", outputs):
        raise ValueError(f"the outputs {_shown(outputs)} of {name} are not allowed in a trace")


def _is(kind: str, value: Any) -> bool:
    match kind, value:
        case "number", int() | float():
            return bool(abs(value) < 2**63)
        case "numbers" | "variables", [*items]:
            return all(_is(kind.removesuffix("s"), item) for item in items)
        case "variable", str():
            return bool(_VARIABLE.fullmatch(value))
        case "name", str():
            return bool(_NAME.fullmatch(value))
        case "tiling", str():
            return bool(_TILING_STRUCTURE.fullmatch(value))
        case "annotation", str():
            return value in _ANNOTATIONS
        case "storage", "global":
            return True
    return False


def _shown(value: Any) -> str:
    return f"{value!r:.80}"

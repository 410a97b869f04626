"""A model becomes a program."""

from collections.abc import Mapping
from dataclasses import replace

from farm.frontend.model import Model
from farm.ir.machine import NARROW, Machine
from farm.ir.program import Program
from farm.networks.shapes import half_tensors
from farm.passes import make_program
from farm.passes.halves import guard_products


def lower(
    model: Model, machine: Machine = NARROW, choices: Mapping[str, str] | None = None
) -> Program:
    """With no machine it is the program for any CPU, on which the import is checked."""
    names = tuple(spec.name for spec in model.outputs)
    is_guarded = _is_lowered(model)
    graph = guard_products(model.typed.graph, machine) if is_guarded else model.typed.graph
    program = make_program(graph, machine, choices)
    return replace(program, output_names=names, fails_on_overflow=is_guarded)


def _is_lowered(model: Model) -> bool:
    """Whether farm brought float16 in. A file's own may overflow on purpose, as masks do."""
    has_half = any(tensor.dtype == "float16" for tensor in model.tensors.values())
    return has_half and not half_tensors(model.sample.network)

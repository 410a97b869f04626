"""One config of one task, compiled for timing or for a library."""

import io
import os
from dataclasses import dataclass
from typing import Any

from farm.backends import BACKENDS, machine_for, space
from farm.backends.cpu import schedules
from farm.backends.signature import ENTRY, Parameter, with_cold_weights
from farm.ir.config import Config
from farm.ir.program import Kernel
from farm.ir.source import ImportedFunction
from farm.ir.target import Target
from farm.link.variant import Part


@dataclass(frozen=True)
class Candidate:
    object_code: bytes
    arguments: tuple[Parameter, ...]


def build_candidate(kernel: Kernel, config: Config, target: Target, threads: int) -> Candidate:
    machine = machine_for(target, threads)
    template = space.checked_template(kernel.task, config, machine)
    module = BACKENDS[machine.backend].compile(ENTRY, kernel, template, config, target, True)
    parameters = with_cold_weights(template.parameters(config, kernel))
    return Candidate(object_code_of(module), tuple(parameters))


def build_peak_kernel(target: Target, threads: int) -> Candidate:
    machine = machine_for(target, threads)
    module, parameters = BACKENDS[machine.backend].peak_kernel(ENTRY, target, machine)
    return Candidate(object_code_of(module), tuple(parameters))


def build_part(part: Part) -> bytes:
    """The object code of one kernel of a library."""
    machine = machine_for(part.target, part.threads)
    template = space.checked_template(part.kernel.task, part.config, machine)
    compile_kernel = BACKENDS[machine.backend].compile
    return object_code_of(
        compile_kernel(part.name, part.kernel, template, part.config, part.target)
    )


def object_code_of(module: Any) -> bytes:
    with io.FileIO(os.memfd_create("kernel")) as file:  # A real file can take as long as LLVM.
        module.write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
        return file.readall()


def sample_config(kernel: Kernel, target: Target, threads: int, seed: int) -> Config:
    """A random point of MetaSchedule's space, for a task that has no template."""
    if kernel.source is None:
        raise ValueError(f"{kernel.task.id} has a template; its configs come from that")
    return schedules.sample_trace(ImportedFunction.from_bytes(kernel.source), target, threads, seed)

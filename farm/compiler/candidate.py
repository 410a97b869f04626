"""One config of one task, compiled for timing."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.compiler import codegen, schedules
from farm.compiler.cases import ENTRY, Argument, arguments_of
from farm.compiler.machines import machine_for
from farm.compiler.program import Kernel
from farm.compiler.source import Source
from farm.kernels.config import Config
from farm.target import Target


@dataclass(frozen=True)
class Candidate:
    object_code: bytes
    arguments: tuple[Argument, ...]


def build_candidate(kernel: Kernel, config: Config, target: Target, threads: int) -> Candidate:
    arguments = arguments_of(kernel, config, machine_for(target, threads))
    ring = next((argument.shape[0] for argument in arguments if argument.role == "ring"), 0)
    # Checks of the arguments lie outside the loops, and would take a third of the time to compile.
    module = codegen.compile_kernels(
        {ENTRY: (kernel, config)}, target, threads, ring, checked=False
    )
    return Candidate(object_code_of(module), arguments)


def object_code_of(module: Any) -> bytes:
    with tempfile.TemporaryDirectory(prefix="farm-") as folder:
        path = Path(folder, "kernel.o")
        module.write_to_file(str(path))
        return path.read_bytes()


def sample_config(kernel: Kernel, target: Target, threads: int, seed: int) -> Config:
    """A random point of MetaSchedule's space, for a task that has no template."""
    if kernel.source is None:
        raise ValueError(f"{kernel.task.id} has a template; its configs come from that")
    return schedules.sample_trace(Source.from_bytes(kernel.source), target, threads, seed)

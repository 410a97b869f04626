"""One config of one task, compiled for timing or for a library."""

from farm.backends import backend_for, backend_of, machine_for, space
from farm.backends.signature import Candidate
from farm.ir.config import Config
from farm.ir.program import Kernel
from farm.ir.target import Target
from farm.link.variant import Part


def build_candidate(
    kernel: Kernel, config: Config, target: Target, threads: int, name: str | None = None
) -> Candidate:
    template = space.checked_template(kernel.task, config, machine_for(target, threads))
    return space.owner(config).compile(kernel, config, template, target, name)


def build_peak_kernel(target: Target, threads: int) -> Candidate:
    return backend_of(target).peak_kernel(target, machine_for(target, threads))


def build_part(part: Part) -> bytes:
    """The object code of one kernel of a library."""
    return build_candidate(part.kernel, part.config, part.target, part.threads, part.name).code


def sample_config(kernel: Kernel, target: Target, threads: int, seed: int) -> Config:
    backend = backend_for(kernel.task, machine_for(target, threads))
    return backend.sample_config(kernel, target, threads, seed)

"""The back ends, by the name that a record's scope gives."""

from collections.abc import Mapping

from farm.backends.backend import Backend
from farm.backends.cpu import Cpu
from farm.loops.machine import Machine
from farm.target import Target

BACKENDS: Mapping[str, Backend] = {backend.name: backend for backend in (Cpu(),)}


def machine_for(target: Target, threads: int, backend: str = "cpu") -> Machine:
    return BACKENDS[backend].machine_for(target, threads)

"""The back ends, by the name that a record's scope gives."""

from collections.abc import Mapping

from farm.backends.backend import Backend
from farm.backends.cpu import Cpu
from farm.backends.opencl import OpenCl
from farm.ir.machine import Machine
from farm.ir.target import Target

BACKENDS: Mapping[str, Backend] = {backend.name: backend for backend in (Cpu(), OpenCl())}


def backend_of(processor: Target | Machine) -> Backend:
    return BACKENDS["opencl" if processor.gpu else "cpu"]


def machine_for(target: Target, threads: int) -> Machine:
    return BACKENDS[target.backend].machine_for(target, threads)

"""The back ends, by the name that a record's scope gives."""

from collections.abc import Mapping

from farm.backends.backend import Backend
from farm.backends.cpu import Cpu
from farm.backends.cpu.machines import machine_for
from farm.backends.opencl import OpenCl
from farm.ir.machine import Machine
from farm.ir.target import DeviceClass, Target
from farm.ir.task import Task

__all__ = [
    "BACKENDS",
    "DRIVERS",
    "backend_for",
    "backend_of",
    "cpu_class",
    "generic_class",
    "machine_for",
]

_CPU, _OPENCL = Cpu(), OpenCl()
BACKENDS: Mapping[str, Backend] = {backend.name: backend for backend in (_CPU, _OPENCL)}
DRIVERS = {name: backend.driver for name, backend in BACKENDS.items() if backend.driver}


def backend_of(processor: Target | Machine) -> Backend:
    return _OPENCL if processor.gpu else _CPU


def backend_for(task: Task, machine: Machine) -> Backend:
    """The machine's own if it has a template for the task, and otherwise the CPU."""
    own = backend_of(machine)
    return own if own is _CPU or own.templates_for(task, machine) else _CPU


def cpu_class(known: DeviceClass) -> DeviceClass:
    driver = backend_of(known.target).driver
    return driver.cpu_class(known) if driver else known


def generic_class(known: DeviceClass, backend: str) -> DeviceClass:
    return DRIVERS[backend].generic_class(known) if backend in DRIVERS else known

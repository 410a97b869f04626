"""The OpenCL back end: templates as text, which the device's driver compiles."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from farm.backends.cpu import Cpu
from farm.backends.opencl import peak
from farm.backends.opencl.template import GpuTemplate
from farm.backends.opencl.templates import conv, lines, maps, matmul, window, winograd
from farm.backends.template import Template
from farm.ir.machine import Machine
from farm.ir.program import Program
from farm.ir.target import Target
from farm.ir.task import Task

# Of those that are usual for a task, the first gives its default.
_TEMPLATES: Sequence[type[GpuTemplate]] = (
    winograd.Winograd,
    conv.Direct,
    conv.Transposed,
    matmul.Matmul,
    window.Window,
    lines.Lines,
    maps.Map,
)


class OpenCl(Cpu):
    """The CPU beside the GPU packs the weights, and computes the tasks that have no GPU kernel."""

    name = "opencl"
    templates = {**Cpu.templates, **{kind.name: kind for kind in _TEMPLATES}}  # noqa: RUF012

    processor = "GPU"
    computes_on_integers = keeps_caches = False
    compiles_on_device = True

    def sums_in_float16(self, machine: Machine) -> bool:
        return bool(machine.gpu and machine.gpu.half)

    def notices(self, program: Program, machine: Machine) -> tuple[str, ...]:
        from farm.backends.opencl.copies import cpu_notices

        return cpu_notices(program, machine)

    def machine_for(self, target: Target, threads: int) -> Machine:
        return replace(super().machine_for(target, threads), gpu=target.gpu)

    def templates_for(self, task: Task, machine: Machine) -> Sequence[type[Template]]:
        on_cpu = [kind for kind in Cpu.templates.values() if task.op in kind.ops]
        return [type(each) for each in gpu_templates(task, machine)] or on_cpu

    def settled(self, kind: str) -> bool:
        """These two save a kernel. The others are about a CPU's caches and registers."""
        return kind in ("concat", "resize")

    def peak_flops(self, machine: Machine) -> int:
        return peak.FLOPS


@lru_cache(maxsize=4096)
def gpu_templates(task: Task, machine: Machine) -> Sequence[GpuTemplate]:
    """None if the task is for the CPU."""
    kinds = (kind for kind in _TEMPLATES if machine.gpu and task.op in kind.ops)
    return [template for kind in kinds if (template := kind(task, machine)).computes()]

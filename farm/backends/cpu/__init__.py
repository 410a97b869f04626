"""The CPU back end: templates as vector loops, compiled by LLVM."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from farm.backends.backend import Backend
from farm.backends.cpu import machines, peak
from farm.backends.cpu.templates import (
    attention,
    coded,
    direct,
    matmul,
    plain,
    strassen,
    transposed,
    window,
    winograd,
)
from farm.backends.signature import Packing, Parameter
from farm.backends.template import Template
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.program import Kernel
from farm.ir.strides import Array
from farm.ir.target import Target

_TEMPLATES: Sequence[type[Template]] = (
    direct.Direct,
    winograd.Winograd,
    strassen.Strassen,
    transposed.Transposed,
    matmul.MatmulTemplate,
    coded.Coded,
    attention.AttentionTemplate,
    window.DepthwiseTemplate,
    window.MaxPoolTemplate,
    window.AveragePoolTemplate,
    plain.ImportedTemplate,
    *plain.templates(),
)


class Cpu(Backend):
    name = "cpu"
    templates = {template.name: template for template in _TEMPLATES}  # noqa: RUF012
    longest_epilogue = 32

    def machine_for(self, target: Target, threads: int) -> Machine:
        return machines.machine_for(target, threads)

    def compile(
        self,
        name: str,
        kernel: Kernel,
        template: Template,
        config: Config,
        target: Target,
        for_timing: bool = False,
    ) -> Any:
        from farm.backends.cpu import codegen

        return codegen.compile_kernel(name, kernel, template, config, target, for_timing)

    def pack(self, packing: Packing, weights: Array, machine: Machine) -> Array:
        from farm.backends.cpu.packing import pack_here

        return pack_here(packing, weights, machine)

    def packer(self, packing: Packing, size: int, dtype: str, machine: Machine) -> Hashable:
        from farm.backends.cpu.packing import packer

        return packer(packing, size, dtype, machine)

    def compile_packers(self, packers: Mapping[str, Any], target: Target) -> Any:
        from farm.backends.cpu import packing

        return packing.compile_packers(packers, target)

    def peak_kernel(
        self, name: str, target: Target, machine: Machine
    ) -> tuple[Any, list[Parameter]]:
        return peak.module(name, target, machine), peak.parameters(machine)

    def peak_flops(self, machine: Machine) -> int:
        return peak.flops(machine)

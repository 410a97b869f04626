"""Kernels to LLVM modules. Candidates and libraries both come through here."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx

from farm import faults
from farm.backends.backend import CompileError
from farm.backends.cpu.function import kernel_function
from farm.backends.cpu.machines import machine_for
from farm.backends.cpu.schedules import scheduled_function
from farm.backends.cpu.template import CpuTemplate
from farm.backends.signature import with_cold_weights
from farm.backends.template import Template
from farm.ir.config import Config
from farm.ir.program import Kernel
from farm.ir.source import ImportedFunction
from farm.loops.machine import Machine
from farm.target import Target

Kernels = Mapping[str, tuple[Kernel, Template, Config]]


def compile_kernels(kernels: Kernels, target: Target, machine: Machine, for_timing: bool) -> Any:
    try:
        return _compile(kernels, target, machine, for_timing)
    except faults.HOST_ERRORS:
        raise
    except Exception as error:
        raise CompileError(_blame(kernels, target, machine, error)) from error


def _blame(kernels: Kernels, target: Target, machine: Machine, error: Exception) -> str:
    """The target is at fault if nothing at all compiles for it."""

    def fails(some: Kernels) -> bool:
        with contextlib.suppress(Exception):
            _compile(some, target, machine, True)
            return False
        return True

    if fails({}):
        return f"{faults.last_line(error)}. Check the device's target in the settings."
    suspects = (one for name, one in kernels.items() if len(kernels) == 1 or fails({name: one}))
    return faults.own_fault(next((kernel.nodes for kernel, *_ in suspects), ["unknown"]), error)


def _compile(kernels: Kernels, target: Target, machine: Machine, for_timing: bool) -> Any:
    templates, imported, threads = {}, {}, machine.threads
    for name, (kernel, template, config) in kernels.items():
        if kernel.source:
            source = ImportedFunction.from_bytes(kernel.source)
            imported[name] = scheduled_function(source, config, machine)
        else:
            assert isinstance(template, CpuTemplate)
            parameters = template.parameters(config, kernel)
            cold = with_cold_weights(parameters) if for_timing else parameters
            templates[name] = kernel_function(template, config, cold)

    modules = []
    if templates or not imported:
        # Checks of the arguments lie outside the loops, and take a third of the time to compile.
        modules.append(compile_templates(templates, target, threads, checked=not for_timing))
    if imported:
        modules.append(tirx.build(_module(imported), tvm.target.Target(target.for_tvm(threads))))
    for other in modules[1:]:
        modules[0].import_module(other)
    return modules[0]


def compile_templates(
    functions: Mapping[str, Any], target: Target, threads: int, checked: bool = True, level: int = 1
) -> Any:
    """Templates are already flat and vectorised.

    TVM's usual forty passes would take most of a build's time and change nothing, and LLVM's
    vectorisers have nothing left to find.
    """
    if target.architecture == "aarch64":
        # Given an in-order core's name, LLVM unrolls the tiles once more and they spill.
        features = tuple(f"+{name}" for name in machine_for(target, threads).features)
        target = replace(
            target, mcpu="generic", mattr=tuple(dict.fromkeys(features + target.mattr))
        )
    host = tvm.target.Target({**target.for_tvm(threads), "opt-level": level})
    module = tirx.transform.BindTarget(host.with_host(host))(_module(functions))
    for lowering in (
        tirx.transform.MakePackedAPI(),
        *([] if checked else [tirx.transform.SkipAssert()]),
        tirx.transform.LowerTVMBuiltin(),
        tirx.transform.LowerIntrin(),
    ):
        module = lowering(module)
    return tvm.get_global_func("target.build.llvm")(module, host)


def _module(functions: Mapping[str, Any]) -> Any:
    named = {name: f.with_attr("global_symbol", name) for name, f in functions.items()}
    return tvm.IRModule(named)

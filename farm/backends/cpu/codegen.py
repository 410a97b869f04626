"""Kernels to LLVM modules. Candidates and libraries both come through here."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx

from farm.backends.backend import CompileError
from farm.backends.cpu.function import kernel_function
from farm.backends.cpu.machines import machine_for
from farm.backends.cpu.schedules import sample_trace, scheduled_function
from farm.backends.cpu.template import CpuTemplate
from farm.backends.signature import with_cold_weights
from farm.backends.template import Template
from farm.host import faults
from farm.ir.config import Config
from farm.ir.program import Kernel
from farm.ir.source import ImportedFunction
from farm.ir.target import Target


def compile_kernel(
    name: str,
    kernel: Kernel,
    template: Template,
    config: Config,
    target: Target,
    for_timing: bool = False,
) -> Any:
    try:
        return _compile(name, kernel, template, config, target, for_timing)
    except faults.HOST_ERRORS:
        raise
    except Exception as error:
        raise CompileError(_blame(kernel, target, error)) from error


def sample_config(kernel: Kernel, target: Target, threads: int, seed: int) -> Config:
    if kernel.source is None:
        raise ValueError(f"{kernel.task.id} has a template; its configs come from that")
    return sample_trace(ImportedFunction.from_bytes(kernel.source), target, threads, seed)


def _blame(kernel: Kernel, target: Target, error: Exception) -> str:
    """The target is at fault if nothing at all compiles for it."""
    with contextlib.suppress(Exception):
        compile_templates({}, target)
        return faults.own_fault(kernel.nodes, error)
    return f"{faults.last_line(error)}. Check the device's target in the settings."


def _compile(
    name: str, kernel: Kernel, template: Template, config: Config, target: Target, for_timing: bool
) -> Any:
    if kernel.source:
        source, machine = ImportedFunction.from_bytes(kernel.source), template.machine
        module = _module({name: scheduled_function(source, config, machine)})
        return tirx.build(module, tvm.target.Target(target.for_tvm(machine.threads)))
    assert isinstance(template, CpuTemplate)
    parameters = template.parameters(config, kernel)
    cold = with_cold_weights(parameters) if for_timing else parameters
    function = kernel_function(template, config, cold)
    # TVM's checks of the arguments take a third of the time to compile, and go with any others.
    checked = bool(function.attrs["can_refuse"]) and not for_timing
    return compile_templates({name: function}, target, checked)


def compile_templates(
    functions: Mapping[str, Any], target: Target, checked: bool = False, level: int = 1
) -> Any:
    """Templates are already flat and vectorised.

    TVM's usual forty passes would take most of a build's time and change nothing, and LLVM's
    vectorisers have nothing left to find.
    """
    if target.architecture == "aarch64":
        # Given an in-order core's name, LLVM unrolls the tiles once more and they spill.
        machine = machine_for(target, 1)
        features = tuple(f"+{name}" for name in machine.features)
        # Such a core waits for both halves of a paired load, and can do nothing meanwhile.
        features += ("+disable-ldp",) * machine.in_order
        target = replace(
            target, mcpu="generic", mattr=tuple(dict.fromkeys(features + target.mattr))
        )
    host = tvm.target.Target({**target.for_tvm(1), "opt-level": level})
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

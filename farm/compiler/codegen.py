"""Kernels to LLVM modules. Candidates and libraries both come through here."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx

from farm.compiler import faults
from farm.compiler.machines import machine_for
from farm.compiler.program import Kernel
from farm.compiler.schedules import scheduled_function
from farm.compiler.source import Source
from farm.kernels import space
from farm.kernels.config import Config
from farm.kernels.function import kernel_function
from farm.target import Target


class CompileError(Exception):
    """Says whose fault it is. It counts against the config, unlike the host's errors."""


def compile_kernels(
    kernels: Mapping[str, tuple[Kernel, Config]],
    target: Target,
    threads: int,
    ring: int = 0,
    checked: bool = True,
) -> Any:
    """A module with a function of each name. Unless `checked`, templates trust their arguments."""
    for kernel, config in kernels.values():
        if not space.fits(kernel.task, config, machine_for(target, threads)):
            raise ValueError(f"the config {config} doesn't suit {kernel.task.id}")
    try:
        return _compile(kernels, target, threads, ring, checked)
    except faults.HOST_ERRORS:
        raise
    except Exception as error:
        raise CompileError(_blame(kernels, target, threads, error)) from error


def _blame(
    kernels: Mapping[str, tuple[Kernel, Config]], target: Target, threads: int, error: Exception
) -> str:
    """The target is at fault if nothing at all compiles for it."""

    def fails(some: Mapping[str, tuple[Kernel, Config]]) -> bool:
        with contextlib.suppress(Exception):
            _compile(some, target, threads, 0, False)
            return False
        return True

    if fails({}):
        return f"{faults.last_line(error)}. Check the device's target in the settings."
    suspects = (k for name, (k, c) in kernels.items() if len(kernels) == 1 or fails({name: (k, c)}))
    return faults.own_fault(next((kernel.nodes for kernel in suspects), ["unknown"]), error)


def _compile(
    kernels: Mapping[str, tuple[Kernel, Config]],
    target: Target,
    threads: int,
    ring: int,
    checked: bool,
) -> Any:
    machine = machine_for(target, threads)
    templates, imported = {}, {}
    for name, (kernel, config) in kernels.items():
        if kernel.source:
            imported[name] = scheduled_function(Source.from_bytes(kernel.source), config, machine)
        else:
            templates[name] = kernel_function(kernel.task, config, machine, ring)

    modules = []
    if templates or not imported:
        modules.append(compile_templates(templates, target, threads, checked))
    if imported:
        modules.append(tirx.build(_module(imported), tvm.target.Target(target.for_tvm(threads))))
    for other in modules[1:]:
        modules[0].import_module(other)
    return modules[0]


def compile_templates(
    functions: Mapping[str, Any], target: Target, threads: int, checked: bool = True
) -> Any:
    """Templates are already flat and vectorised.

    TVM's usual forty passes would take most of a build's time and change nothing, and LLVM's
    vectorisers have nothing left to find.
    """
    if target.architecture == "aarch64":
        # Given an in-order core's name, LLVM unrolls the tiles once more and they spill.
        # Templates use nothing beyond the base instruction set.
        target = replace(target, mcpu="generic")
    host = tvm.target.Target({**target.for_tvm(threads), "opt-level": 1})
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

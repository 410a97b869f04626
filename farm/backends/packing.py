"""Compiles the code that packs weights, for a library or for this host. It runs on the CPU."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from farm.backends.cpu.codegen import compile_templates
from farm.backends.signature import Packing
from farm.ir.machine import Machine
from farm.ir.strides import Array
from farm.ir.target import Target
from farm.loops.emitter import Emitter


def packer_code(packing: Packing, size: int, dtype: str, machine: Machine) -> Hashable:
    """The code that packs `size` weights. It equals another's if it does the same."""
    e = Emitter(replace(machine, threads=1))
    source = e.parameter(size, dtype, "weights")
    packing.emit(e, source, e.parameter(packing.size, packing.dtype, "packed"))
    key: Hashable = tvm_ffi.StructuralKey(e.function())
    return key


def compile_packers(packers: Mapping[str, Any], target: Target) -> Any:
    """A TVM module with a function of each name, from the weights to the packed buffer."""
    functions = {name: each.key for name, each in packers.items()}
    return compile_templates(functions, target)


def pack_here(packing: Packing, weights: Array, machine: Machine) -> Array:
    """The layout is `machine`'s."""
    pack = _for_this_host(packer_code(packing, weights.size, weights.dtype.name, machine))
    result = tvm.runtime.tensor(np.zeros(packing.size, packing.dtype))
    pack(tvm.runtime.tensor(weights.ravel()), result)
    return np.from_dlpack(result)


@lru_cache(maxsize=256)  # Most of a task's good configs pack alike.
def _for_this_host(packer: Any) -> Any:
    host = Target(tvm.target.codegen.llvm_get_system_triple())
    # It runs a few times at most, so optimising it would cost more than it saves.
    return compile_templates({"pack": packer.key}, host, level=0)["pack"]

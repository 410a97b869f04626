"""Runs the code that packs weights on this host."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tvm

from farm.backends.cpu.codegen import compile_templates
from farm.backends.signature import Packing
from farm.ir.strides import Array
from farm.loops.emitter import Emitter
from farm.loops.machine import Machine
from farm.target import Target


def pack_here(weights: Sequence[tuple[Packing, Array]], machine: Machine) -> list[Array]:
    """The layout is `machine`'s. Layers that share a packing share its code."""
    names: dict[Packing, str] = {}
    functions = {}
    for packing, array in weights:
        if packing not in names:
            names[packing] = f"pack{len(names)}"
            e = Emitter(replace(machine, threads=1))
            source = e.parameter(array.size, array.dtype.name, "weights")
            packing.emit(e, source, e.parameter(packing.size, packing.dtype, "packed"))
            functions[names[packing]] = e.function()
    host = Target(tvm.target.codegen.llvm_get_system_triple())
    module = compile_templates(functions, host, 1, checked=False) if functions else {}

    def packed(packing: Packing, array: Array) -> Array:
        result = tvm.runtime.tensor(np.zeros(packing.size, packing.dtype))
        module[names[packing]](tvm.runtime.tensor(array.ravel()), result)
        return np.from_dlpack(result)

    return [packed(packing, array) for packing, array in weights]

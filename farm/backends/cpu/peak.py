"""The peak kernel: it does nothing but multiply and add in registers.

Its time gives the device's peak, tells a slower device from a slower model, and shows that a
device works before a config is blamed. Stored timings of it are compared across releases, so it
must not change.
"""

from typing import Any

from farm.backends.signature import Parameter
from farm.ir.machine import Machine
from farm.ir.target import Target

STEPS = 250_000
GROWTH = 1e-7


def size(machine: Machine) -> int:
    """Of the input and of the output."""
    return machine.threads * _chains(machine) * machine.lanes


def flops(machine: Machine) -> int:
    return 2 * STEPS * size(machine)


def parameters(machine: Machine) -> list[Parameter]:
    shape = (size(machine),)
    return [Parameter(shape, "float32", "input"), Parameter(shape, "float32", "output")]


def module(name: str, target: Target, machine: Machine) -> Any:
    import tvm

    function = _function(machine).with_attr("global_symbol", name)
    return tvm.tirx.build(function, tvm.target.Target(target.for_tvm(machine.threads)))


def _function(machine: Machine) -> Any:
    from farm.loops.emitter import Emitter

    emitter, lanes, chains = Emitter(machine), machine.lanes, _chains(machine)
    source = emitter.parameter(size(machine), "float32", "source")
    result = emitter.parameter(size(machine), "float32", "result")
    for (thread,) in emitter.grid(machine.threads):
        starts = [(thread * chains + chain) * lanes for chain in range(chains)]
        sums = [emitter.register((source + start).load(lanes), lanes) for start in starts]
        for _ in emitter.loop(STEPS):
            for total in sums:
                total.set(emitter.fma(total.value, emitter.constant(GROWTH, lanes), total.value))
        for start, total in zip(starts, sums, strict=True):
            (result + start).store(total.value, lanes)
    return emitter.function()


def _chains(machine: Machine) -> int:
    """Enough independent sums to hide the latency of a multiply-add, and no spills."""
    return machine.registers * 3 // 4

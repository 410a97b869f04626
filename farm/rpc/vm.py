"""A whole model in the Relax virtual machine of a device."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from farm.rpc import wire
from farm.rpc.session import Module, RpcSession

ENTRY = "main"
POOLED_ALLOCATOR = 2
# For one pass of a model that has never been timed, perhaps on an emulated board.
FIRST_RUN_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Footprint:
    """What it takes to load a library and get its first answer, without sending anything.

    `peak_memory_bytes` is on top of what the server had before, and None if it can't tell.
    """

    load_ms: float
    peak_memory_bytes: int | None


def start(
    session: RpcSession, name: str, size: int, inputs: Sequence[NDArray[Any]], timeout: float
) -> tuple["RemoteModel", Footprint]:
    """Loads an uploaded library, and runs it once."""
    before, started = session.peak_memory(reset=True), time.perf_counter()
    model = RemoteModel(session, session.load_library(name, size))
    seconds = time.perf_counter() - started
    model.set_inputs(inputs)
    started = time.perf_counter()
    model.invoke(timeout)
    seconds += time.perf_counter() - started
    return model, Footprint(1e3 * seconds, session.peak_memory() - before if before else None)


class RemoteModel:
    """A model.so, which is uploaded unless it is loaded already. It lasts as the session does."""

    def __init__(self, session: RpcSession, library: Path | Module) -> None:
        self._session = session
        module = session.load(library) if isinstance(library, Path) else library
        self.library = module
        self._machine: Module = module.function("vm_load_executable")()
        self._machine.function("vm_initialization")(wire.CPU_TYPE, 0, POOLED_ALLOCATOR)

    def set_inputs(self, inputs: Sequence[NDArray[Any]]) -> None:
        tensors = [self._session.tensor(array) for array in inputs]
        self._machine.function("set_input")(ENTRY, *tensors)
        for tensor in tensors:  # The machine has made its own copies.
            self._session.free(tensor)

    def invoke(self, timeout: float) -> None:
        self._machine.function("invoke_stateful")(ENTRY, timeout=timeout)

    def run(
        self, inputs: Sequence[NDArray[Any]], timeout: float = FIRST_RUN_TIMEOUT
    ) -> tuple[NDArray[Any], ...]:
        self.set_inputs(inputs)
        self.invoke(timeout)
        count = self._machine.function("get_output_arity")(ENTRY)
        get_output = self._machine.function("get_output")
        if count < 0:
            return (self._session.read(get_output(ENTRY)),)
        return tuple(self._session.read(get_output(ENTRY, index)) for index in range(count))

    def time(
        self, *, number: int = 1, repeat: int = 1, timeout: float = FIRST_RUN_TIMEOUT
    ) -> list[float]:
        """Seconds a pass on the inputs last given, as `Module.time` takes them."""
        return self._machine.time(
            "invoke_stateful", [ENTRY], number=number, repeat=repeat, timeout=timeout
        )

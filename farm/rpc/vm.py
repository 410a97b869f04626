"""A whole model on a device, run through its C interface as an app would run it."""

import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.rpc import packets
from farm.rpc.session import Module, RpcSession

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
    """A model.so, which is uploaded unless it is loaded already. It lasts as the session does.

    It has as many threads as the session. `code` is the number of one of the library's codes.
    """

    def __init__(
        self, session: RpcSession, library: Path | Module, code: int = packets.ANY_CODE
    ) -> None:
        self._session = session
        self.library = session.load(library) if isinstance(library, Path) else library
        self._pass, self._time = map(self.library.function, ("farm_pass", "farm_time"))
        threads = session.function("runtime.NumThreads")()
        # A device's driver compiles the kernels now.
        room = self.library.function("farm_start")(code, threads, timeout=FIRST_RUN_TIMEOUT)
        self._inputs, self._outputs = session.empty((0,), "uint8"), session.empty((room,), "uint8")

    def set_inputs(self, inputs: Sequence[NDArray[Any]]) -> None:
        self._session.free(self._inputs)
        self._inputs = self._session.tensor(np.frombuffer(packets.pack(inputs), np.uint8))

    def invoke(self, timeout: float) -> None:
        self._pass(self._inputs, self._outputs, 0, timeout=timeout)

    def run(
        self, inputs: Sequence[NDArray[Any]], timeout: float = FIRST_RUN_TIMEOUT
    ) -> tuple[NDArray[Any], ...]:
        """It starts with NaN in all the model's working memory."""
        self.set_inputs(inputs)
        self._pass(self._inputs, self._outputs, 1, timeout=timeout)
        return packets.unpack(self._session.read(self._outputs).tobytes())

    def time(
        self, *, number: int = 1, repeat: int = 1, timeout: float = FIRST_RUN_TIMEOUT
    ) -> list[float]:
        """Seconds a pass on the inputs last given, as `Module.time` takes them."""
        arguments = self._inputs, self._outputs, 0, number, repeat
        answer = self._session.call_timer(self._time, arguments, timeout)
        return list(struct.unpack_from(f"<{repeat}d", answer))

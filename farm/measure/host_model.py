"""Runs a model's library on this machine, in a child process that a crash ends alone."""

import contextlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from farm.errors import FarmError
from farm.ir.strides import Array
from farm.rpc import vm, wire

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_START_SECONDS, _EXIT_SECONDS = 300.0, 30.0


class Crashed(Exception):
    """A crash of the library. The message reads on from "the model"."""


@contextlib.contextmanager
def running(
    library: Path, threads: int, timeout: float
) -> Iterator[Callable[[Sequence[Array]], Sequence[Array]]]:
    """Gives a function from inputs to outputs. It raises FarmError if the host may be to blame."""
    settings = {"TVM_NUM_THREADS": str(threads), "TVM_BIND_THREADS": "0"}
    settings |= {"TVM_USE_RUNTIME_LIB": "1", "OPENBLAS_NUM_THREADS": "1"}
    ours, theirs = socket.socketpair()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(library)],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **settings},
        )

    def run(inputs: Sequence[Array]) -> Sequence[Array]:
        try:
            ours.sendall(pickle.dumps(list(inputs)))
            outputs: list[Array] | str = pickle.load(answers)
        except TimeoutError:
            raise FarmError("The model gave no answer on this machine. Try again.") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            raise _explain(child.wait(_EXIT_SECONDS)) from None
        if isinstance(outputs, str):
            raise FarmError(f"The model can't run on this machine: {outputs}")
        return outputs

    try:
        with ours, ours.makefile("rb") as answers:
            ours.settimeout(_START_SECONDS + timeout)
            yield run
    finally:
        child.kill()
        child.wait()


def _explain(status: int) -> Exception:
    if -status in _CRASHES:
        return Crashed(f"crashed with {signal.Signals(-status).name}")
    return FarmError(
        f"The process that checks the model ended with status {status}. "
        "Check this machine's free memory, then try again."
    )


def _serve(library: str, connection: socket.socket) -> None:
    import tvm

    machine = tvm.runtime.load_module(library)["vm_load_executable"]()
    machine["vm_initialization"](wire.CPU_TYPE, 0, vm.POOLED_ALLOCATOR)
    with connection.makefile("rb") as requests:
        while True:
            result = machine[vm.ENTRY](*map(tvm.runtime.tensor, pickle.load(requests)))
            outputs = [result] if hasattr(result, "numpy") else result
            connection.sendall(pickle.dumps([output.numpy() for output in outputs]))


def main(library: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with socket.socket(fileno=0) as connection:
        try:
            _serve(library, connection)
        except Exception as error:
            connection.sendall(pickle.dumps(str(error).strip().rpartition("\n")[2] or repr(error)))
            while connection.recv(1 << 20):  # The parent reads only after it has sent its inputs.
                pass


if __name__ == "__main__":
    main(sys.argv[1])

"""Runs a model's library on this machine or under QEMU, in a process that a crash ends alone."""

import contextlib
import os
import resource
import shutil
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.devices.local import local_class
from farm.errors import FarmError
from farm.ir.strides import Array
from farm.ir.target import Target
from farm.rpc import packets
from farm.runtime import embedded
from farm.toolchains.zig import zig_toolchain

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_START_SECONDS, _EXIT_SECONDS = 300.0, 30.0
# By triple: QEMU's program, where Debian keeps the C library, and CPUs from the plainest up.
_QEMU = {
    "aarch64-unknown-linux-gnu": (
        "qemu-aarch64",
        "/usr/aarch64-linux-gnu",
        ("cortex-a53", "cortex-a76", "max"),
    ),
    "armv7-unknown-linux-gnueabihf": ("qemu-arm", "/usr/arm-linux-gnueabihf", ("cortex-a9", "max")),
}


class Crashed(Exception):
    """A crash of the library. The message reads on from "the model"."""


class CannotStart(FarmError):
    """The error for a library that needs another system, CPU or GPU than it was tried on."""


@dataclass(frozen=True)
class Emulator:
    """QEMU as one CPU, with the `root` folder of the target's C library."""

    triple: str
    program: str
    root: str
    cpu: str

    @property
    def name(self) -> str:
        return f"{self.program} -cpu {self.cpu}"


def emulators(triple: str) -> list[Emulator]:
    """Those that are installed. On the plainest that runs a library, a stray instruction shows."""
    if triple not in _QEMU:
        return []
    program, root, cpus = _QEMU[triple]
    root = os.environ.get("QEMU_LD_PREFIX") or root
    is_installed = shutil.which(program) and Path(root, "lib", "libc.so.6").exists()
    return [Emulator(triple, program, root, cpu) for cpu in cpus if is_installed]


@contextlib.contextmanager
def running(
    library: Path,
    threads: int,
    timeout: float,
    code: int = packets.ANY_CODE,
    emulator: Emulator | None = None,
) -> Iterator[Callable[[Sequence[Array]], Sequence[Array]]]:
    """Gives a function from inputs to outputs. It raises FarmError if the host may be to blame.

    Each call starts with NaN in all the model's working memory.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        child = _start_runner(theirs, emulator)

    def ask(*messages: bytes) -> tuple[int, bytes]:
        try:
            for message in messages:
                ours.sendall(struct.pack("<q", len(message)) + message)
            status, size = struct.unpack("<2q", answers.read(16))
            return status, answers.read(size)
        except TimeoutError:
            raise FarmError("The model gave no answer on this machine. Try again.") from None
        except (OSError, struct.error):
            raise _explain(child.wait(_EXIT_SECONDS)) from None

    def run(inputs: Sequence[Array]) -> Sequence[Array]:
        status, answer = ask(packets.pack(inputs))
        if status:
            raise FarmError(f"The model failed on this machine: {answer.decode(errors='replace')}")
        return packets.unpack(answer)

    try:
        with ours, ours.makefile("rb") as answers:
            ours.settimeout(_START_SECONDS + timeout)
            status, why = ask(os.fsencode(library.absolute()), struct.pack("<2q", code, threads))
            if status:
                reason = why.decode(errors="replace")
                raise CannotStart(f"The model can't run on this machine: {reason}")
            yield run
    finally:
        child.kill()
        child.wait()


def _start_runner(connection: socket.socket, emulator: Emulator | None) -> subprocess.Popen[bytes]:
    triple = emulator.triple if emulator else local_class().target.mtriple
    runner = embedded.runner(zig_toolchain(Target(triple)))
    # Only the file's name, since the loader would split a path at its spaces.
    preload, command, environment = f"./{runner.name}", [sys.executable], dict(os.environ)
    if emulator:
        # The C library is also a program, and the only one that is sure to be there.
        command = [emulator.program, "-cpu", emulator.cpu, "-L", emulator.root]
        command += ["-E", f"LD_PRELOAD={preload}", f"{emulator.root}/lib/libc.so.6"]
    else:
        environment["LD_PRELOAD"] = preload
    child = subprocess.Popen(
        command,
        stdin=connection.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=runner.parent,
        env=environment,
    )
    with contextlib.suppress(ProcessLookupError):
        resource.prlimit(child.pid, resource.RLIMIT_CORE, (0, 0))
    return child


def _explain(status: int) -> Exception:
    if -status in _CRASHES:
        return Crashed(f"crashed with {signal.Signals(-status).name}")
    ended = f"The process that checks the model ended with status {status}."
    if status > 0:  # An old QEMU doesn't know the CPU, for one.
        return CannotStart(ended)
    return FarmError(f"{ended} Check this machine's free memory, then try again.")

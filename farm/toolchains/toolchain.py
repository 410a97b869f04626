"""A compiler and a linker for one target."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from farm.errors import FarmError
from farm.host import disk
from farm.ir.target import Target
from farm.toolchains.elf import check_machine

# Phones with 16 KB pages load only libraries that are aligned to 16 KB. Before r28 the NDK also
# needs the common page size, to which it pads the part that becomes read-only after loading.
ANDROID_PAGES = "-Wl,-z,max-page-size=16384,-z,common-page-size=16384"
# For AArch64, Clang's -O0 would pick a slower way to select instructions.
CLANG_UNOPTIMISED = ("-O0", "-fno-global-isel", "-fno-stack-protector")
_LINK_SECONDS = 600
_C_FLAGS = (
    "-x",
    "c",
    "-std=gnu11",
    "-D_GNU_SOURCE",
    "-c",
    "-O2",
    "-g0",
    "-fPIC",
    "-Wall",
    "-Wextra",
)


@dataclass(frozen=True)
class Unit:
    """A C++ file to compile. Optimising it takes about three times as long."""

    source: Path
    flags: tuple[str, ...] = ()
    optimised: bool = False


@dataclass(frozen=True)
class Toolchain:
    """`cxx` compiles and links C++; `linker` makes a shared library of TVM's object files.

    `name` includes the version, and so tells whether cached output is still good. `program_flags`
    are what linking C++ that must run on a bare device needs beyond `cxx`.
    """

    name: str
    target: Target
    cxx: tuple[str, ...]
    linker: tuple[str, ...]
    libraries: tuple[str, ...] = ()
    program_flags: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()
    unoptimised_flags: tuple[str, ...] = ("-O0",)

    def c_command(self) -> tuple[str, ...]:
        """The C compiler's name and options. It has no path, so installations can share a cache."""
        return Path(self.cxx[0]).name, *self.cxx[1:], *_C_FLAGS

    def compile_c(self, source: Path, output: Path, *flags: str) -> None:
        """Compiles for the ABI's baseline CPU. C needs no C++ library, so this is quick."""
        command = [self.cxx[0], *self.c_command()[1:], *flags, str(source), "-o", str(output)]
        with disk.writing_to(output.parent):
            self.run(command, _LINK_SECONDS)

    def link(self, objects: Sequence[Path], output: Path) -> None:
        """Makes a library that takes all it needs from the process that loads it."""
        # Android's loader tells libraries apart by SONAME.
        soname = [f"-soname={output.name}"] if self.target.is_android else []
        self._link(objects, output, soname, [])

    def link_library(self, objects: Sequence[Path], output: Path, exports: Sequence[str]) -> None:
        """Makes a library to ship: stripped, with an SONAME, and needing only the C library."""
        with disk.scratch(output.parent) as folder:
            script = folder / "exports.map"
            script.write_text(f"{{ global: {'; '.join(exports)}; local: *; }};")
            # With -Bsymbolic, it never calls a function of the same name in another library.
            options = ["-s", "--gc-sections", "-Bsymbolic", f"-soname={output.name}"]
            options.append(f"--version-script={script}")
            self._link(objects, output, options, self._c_libraries())

    def _c_libraries(self) -> list[str]:
        return ["-ldl"] if self.target.is_android else ["-ldl", "-pthread"]

    def _for_linker(self, options: Sequence[str]) -> list[str]:
        return [f"-Wl,{option}" for option in options]

    def _link(
        self,
        objects: Sequence[Path],
        output: Path,
        options: Sequence[str],
        libraries: Sequence[str],
    ) -> None:
        inputs = [str(Path(path).absolute()) for path in objects]
        command = [*self.linker, *self._for_linker(options), "-o", str(output), *inputs]
        command += [*libraries, *self.libraries]
        # A linker that runs out of room dies of SIGBUS, and may take its output with it.
        size = sum(path.stat().st_size for path in objects if path.exists())
        with disk.writing_to(output.parent, size):
            self.run(command, _LINK_SECONDS)
            check_machine(output, self.target)

    def cxx_library_units(self) -> list[Unit]:
        """What to compile in place of the compiler's own C++ library, if that is slow to get."""
        return []

    def cxx_linker(self) -> tuple[str, ...]:
        """Links C++ objects, among them those of `cxx_library_units`."""
        return self.cxx

    def compiling(self) -> AbstractContextManager["Toolchain"]:
        """A context that gives the toolchain to compile C++ with. Zig verifies its cache first."""
        return nullcontext(self)

    def run(self, command: Sequence[str], seconds: float) -> None:
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=seconds,
                env={
                    **os.environ,
                    **dict(self.environment),
                    "TMPDIR": str(disk.temporary_folder()),
                },
            )
        except OSError as error:
            raise FarmError(f"Can't run {command[0]}: {error.strerror}.") from None
        except subprocess.TimeoutExpired:
            raise FarmError(f"{self.name} didn't finish in {seconds:.0f} s.") from None
        if done.returncode:
            lines = done.stderr.strip().splitlines()
            errors = [line for line in lines if "error" in line.lower()] or lines
            detail = "\n".join(errors[:5]) or f"exit status {done.returncode}"
            raise FarmError(f"{self.name} failed for {self.target.mtriple}: {detail}")

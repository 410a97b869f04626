"""Profiles farm's kernels, each compiled as it is for a library and called once."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.emulated import tracing
from benchmarks.emulated.cores import Core
from benchmarks.emulated.tracing import Profile
from farm.host import cache, disk
from farm.ir.config import Config
from farm.ir.dtype import DType
from farm.ir.program import Kernel
from farm.link.candidate import build_candidate
from farm.runtime import embedded
from farm.toolchains import Toolchain
from farm.toolchains.zig import zig_toolchain


def profile(
    kernels: Sequence[tuple[Kernel, Config]], core: Core, exact: bool = False
) -> list[Profile]:
    toolchain, emulator = zig_toolchain(core.target), core.emulator
    with disk.scratch() as scratch:
        library, objects = scratch / "kernels.so", []
        lines = [str(library)]
        for number, (kernel, config) in enumerate(kernels):
            candidate = build_candidate(kernel, config, core.target, 1, f"kernel{number}")
            objects.append(scratch / f"{number}.o")
            objects[-1].write_bytes(candidate.code)
            lines.append(f"__tvm_ffi_kernel{number} {len(candidate.arguments)}")
            for each in candidate.arguments:
                numbers = DType.named(each.dtype).code, len(each.shape), *each.shape
                lines.append(" ".join(map(str, numbers)))
        toolchain.link(objects, library)
        command = ["-E", f"LD_PRELOAD={_caller(toolchain)}", f"{emulator.root}/lib/libc.so.6"]
        return tracing.trace(emulator, command, "\n".join(lines), exact)


def _caller(toolchain: Toolchain) -> Path:
    source = Path(__file__).with_suffix(".c")

    def build(path: Path) -> None:
        with disk.scratch() as scratch:
            toolchain.compile_c(source, scratch / "caller.o", *embedded.ffi_headers())
            toolchain.link_library([scratch / "caller.o"], path, ["call_all", "TVMFFIError*"])

    return cache.cached_file(tracing.made_from(source, f"-{toolchain.target.mtriple}.so"), build)

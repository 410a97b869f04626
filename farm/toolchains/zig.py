"""Zig, the cross compiler for Linux that pip can install."""

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from farm.errors import FarmError
from farm.host import cache, disk, paths
from farm.ir.target import Target
from farm.toolchains import libcxx
from farm.toolchains.elf import cpu_family
from farm.toolchains.toolchain import CLANG_UNOPTIMISED, Toolchain, Unit

# Old enough for any board that is still in use.
_GLIBC = "2.17"
# Without these, Zig spends minutes on debug builds of its libraries and on a sanitizer.
_LEAN = ("-s", "-fno-sanitize=undefined")
_ARCHITECTURES = {"x86_64": "x86_64", "aarch64": "aarch64", "armv7": "arm", "i686": "x86"}
# 32-bit code calls helpers to divide. It is linked as Zig's driver would, with these in this order.
_32_BIT_LIBRARIES = ("libm.so*", "libpthread.so*", "libdl.so*", "libc.so*", "libcompiler_rt.a")
_32_BIT_FLAGS = ("-s", "-znow", "--as-needed", "--eh-frame-hdr")
# 64-bit code only has to name these libraries. musl accepts the same names.
_C_LIBRARIES = ("libm.so.6", "libpthread.so.0", "libdl.so.2", "libc.so.6")
_LIBRARIES_SECONDS = 600


class _Zig(Toolchain):
    """Zig never verifies its own cache. So linking avoids it, and compiling C++ checks it first."""

    def c_command(self) -> tuple[str, ...]:
        # Warnings are errors only with Zig, the one compiler whose version is pinned.
        return *super().c_command(), "-Werror"

    def compile_c(self, source: Path, output: Path, *flags: str) -> None:
        with disk.scratch(output.parent) as scratch:
            uncached = replace(self, environment=_caching_in(scratch))
            Toolchain.compile_c(uncached, source, output, *flags)

    def _link(
        self,
        objects: Sequence[Path],
        output: Path,
        options: Sequence[str],
        libraries: Sequence[str],
    ) -> None:
        if _is_32_bit(self.target):
            folder = self._cached("c-libraries", self._build_libraries)
            libraries = list(map(str, _libraries_in(folder)))
        super()._link(objects, output, options, libraries)

    def _c_libraries(self) -> list[str]:
        if _is_32_bit(self.target):
            return []  # They are always linked.
        return [str(self._cached("stubs", self._build_stubs) / name) for name in _C_LIBRARIES]

    def _for_linker(self, options: Sequence[str]) -> list[str]:
        return list(options)

    def cxx_library_units(self) -> list[Unit]:
        return libcxx.library_units(Path(self.cxx[0]).parent)

    def cxx_linker(self) -> tuple[str, ...]:
        return self.cxx[0], "cc", *self.cxx[2:], "-lunwind"

    @contextlib.contextmanager
    def compiling(self) -> Iterator[Toolchain]:
        with cache.tool_folder(self._cache_folder()):
            yield replace(self, environment=_caching_in(self._cache_folder()))

    def _cache_folder(self) -> Path:
        return paths.cache() / "zig" / f"{_version()}-{_zig_target(self.target)}"

    def _cached(self, kind: str, fill: Callable[[Path], None]) -> Path:
        own = self._cache_folder()
        return cache.cached_folder(own.with_name(f"{own.name}-{kind}"), fill)

    def _build_stubs(self, folder: Path) -> None:
        """Empty libraries with the C library's names. Zig takes many seconds to build its own."""
        source, code = folder / "empty.c", folder / "empty.o"
        source.touch()
        self.compile_c(source, code)
        for name in _C_LIBRARIES:
            self._link([code], folder / name, [f"-soname={name}"], [])

    def _build_libraries(self, folder: Path) -> None:
        """Links an empty library, for which Zig builds these into its cache, and takes them."""
        with disk.scratch(folder) as scratch:
            source = scratch / "empty.c"
            source.touch()
            driver = (self.cxx[0], "cc", *self.cxx[2:], *_LEAN)
            command = [*driver, "-shared", str(source), "-o", str(scratch / "empty.so")]
            replace(self, environment=_caching_in(scratch)).run(command, _LIBRARIES_SECONDS)
            for library in _libraries_in(scratch):
                library.rename(folder / library.name)


def zig_toolchain(target: Target) -> Toolchain:
    family = cpu_family(target)
    if family not in _ARCHITECTURES or "linux" not in target.mtriple:
        raise FarmError(
            f"No built-in toolchain for {target.mtriple}. Name a C++ compiler for it in the "
            "device's `toolchain` field."
        )
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise FarmError("Zig is missing. Install farm again, with its dependencies.")
    zig = str(Path(package.origin).with_name("zig"))
    return _Zig(
        name=f"Zig {_version()}",
        target=target,
        cxx=(zig, "c++", "-target", _zig_target(target)),
        linker=(
            zig,
            "ld.lld",
            "--threads=1",
            "-shared",
            *(_32_BIT_FLAGS if _is_32_bit(target) else ()),
        ),
        program_flags=(*_LEAN, "-dynamic") if "musl" in target.mtriple else _LEAN,
        environment=_caching_in(paths.cache() / "zig"),
        unoptimised_flags=CLANG_UNOPTIMISED,
    )


def _is_32_bit(target: Target) -> bool:
    return cpu_family(target) in ("armv7", "i686")


def _libraries_in(folder: Path) -> list[Path]:
    return [path for pattern in _32_BIT_LIBRARIES for path in folder.rglob(pattern)]


def _version() -> str:
    return importlib.metadata.version("ziglang")


def _caching_in(folder: Path) -> tuple[tuple[str, str], ...]:
    return ("ZIG_GLOBAL_CACHE_DIR", str(folder)), ("ZIG_LOCAL_CACHE_DIR", str(folder))


def _zig_target(target: Target) -> str:
    family = cpu_family(target)
    is_musl = "musl" in target.mtriple
    abi = "musl" if is_musl else "gnu"
    if family == "armv7":
        abi += "eabihf" if target.mtriple.endswith("hf") else "eabi"
    return f"{_ARCHITECTURES[family]}-linux-{abi}" + ("" if is_musl else f".{_GLIBC}")

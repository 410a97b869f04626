"""The small C runtime that is linked into every library, in place of TVM's."""

import hashlib
import importlib.util
from pathlib import Path

from farm.host import cache, disk, paths
from farm.toolchains import Toolchain

FOLDER = Path(__file__).parent
_GPU = FOLDER / "gpu"
HEADER = FOLDER / "farm_api.h"
FUNCTIONS = ("info", "set_cache", "open", "run", "threads", "target", "backend", "close", "error")


def runtime_objects(toolchain: Toolchain, for_gpu: bool) -> list[Path]:
    sources = sorted(FOLDER.glob("*.c"))
    own = _objects(toolchain, [each for each in sources if each.stem != "candidate"])
    return own + (gpu_objects(toolchain, "passes", "programs", "binaries") if for_gpu else [])


def candidate_objects(toolchain: Toolchain) -> list[Path]:
    """What a kernel for several threads needs, to be timed alone."""
    return _objects(toolchain, [FOLDER / "candidate.c", FOLDER / "sharing.c"])


def gpu_objects(toolchain: Toolchain, *names: str) -> list[Path]:
    """These parts of the OpenCL launcher, and the one that finds the driver."""
    sources = [*_GPU.glob("*.c"), FOLDER / "errors.c"]
    return _objects(toolchain, sorted(each for each in sources if each.stem in ("driver", *names)))


def gpu_launcher(toolchain: Toolchain) -> bytes:
    """The library that compiles and times a GPU's candidates, on its device."""
    objects = gpu_objects(toolchain, "candidates", "programs", "binaries", "errors")
    exports = [f"__tvm_ffi_farm_{name}" for name in ("start", "compile", "call", "release")]
    with disk.scratch() as scratch:
        toolchain.link_library(objects, scratch / "launcher.so", exports)
        return (scratch / "launcher.so").read_bytes()


def runner(toolchain: Toolchain) -> Path:
    """What loads and runs a library on this machine, or under an emulator."""

    def link(library: Path) -> None:
        objects = _objects(toolchain, [FOLDER / "host" / "runner.c"])
        toolchain.link_library(objects, library, ["serve"])

    return cache.cached_file(cache_folder(toolchain) / "runner.so", link)


def cache_folder(toolchain: Toolchain) -> Path:
    """For what this toolchain makes of these sources."""
    digest = hashlib.sha256(repr((toolchain.name, toolchain.c_command())).encode())
    for source in sorted(FOLDER.rglob("*.[ch]")):
        digest.update(source.read_bytes())
    return paths.cache() / "embedded" / f"{toolchain.target.mtriple}-{digest.hexdigest()[:16]}"


def _objects(toolchain: Toolchain, sources: list[Path]) -> list[Path]:
    folder = cache_folder(toolchain)
    return [_object(toolchain, source, folder / f"{source.stem}.o") for source in sources]


def _object(toolchain: Toolchain, source: Path, path: Path) -> Path:
    return cache.cached_file(path, lambda made: toolchain.compile_c(source, made, *ffi_headers()))


def string_literal(text: str) -> str:
    """In C's syntax."""
    plain = (
        chr(b) if chr(b) not in '"\\?' and 32 <= b < 127 else f"\\{b:03o}"
        for b in text.encode(errors="surrogateescape")
    )
    return f'"{"".join(plain)}"'


def ffi_headers() -> list[str]:
    """They declare how TVM's kernels take their arguments."""
    package = importlib.util.find_spec("tvm_ffi")
    assert package and package.origin
    root = Path(package.origin).parent
    return [f"-isystem{root / folder}" for folder in ("include", "3rdparty/dlpack/include")]

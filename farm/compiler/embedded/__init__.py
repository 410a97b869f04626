"""The small C runtime that is linked into every library, in place of TVM's."""

import hashlib
import importlib.util
from pathlib import Path

from farm import cache, paths
from farm.toolchains import Toolchain

FOLDER = Path(__file__).parent
HEADER = FOLDER / "farm_api.h"
FUNCTIONS = ("info", "open", "run", "threads", "target", "close", "error")


def runtime_objects(toolchain: Toolchain) -> list[Path]:
    return [each for each in _objects(toolchain) if each.stem != "candidate"]


def candidate_objects(toolchain: Toolchain) -> list[Path]:
    """What a kernel for several threads needs, to be timed alone."""
    return [each for each in _objects(toolchain) if each.stem in ("candidate", "sharing")]


def _objects(toolchain: Toolchain) -> list[Path]:
    """Compiled once for each toolchain, and cached."""
    digest = hashlib.sha256(repr((toolchain.name, toolchain.c_command())).encode())
    for source in sorted(FOLDER.glob("*.[ch]")):
        digest.update(source.read_bytes())

    def fill(folder: Path) -> None:
        for source in FOLDER.glob("*.c"):
            toolchain.compile_c(source, folder / f"{source.stem}.o", *ffi_headers())

    place = paths.cache() / "embedded" / f"{toolchain.target.mtriple}-{digest.hexdigest()[:16]}"
    return sorted(cache.cached_folder(place, fill).glob("*.o"))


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

"""Whole-model libraries, cached by all that goes into them."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from farm.builds import source_digest
from farm.host import cache, paths
from farm.link.variant import Variant
from farm.records import ModelIdentity
from farm.toolchains import Toolchain

CACHE_BYTES = 2 << 30
# What was asked for this lately may be about to be uploaded, and stays whatever its size.
IN_USE_SECONDS = 900
ABANDONED_SECONDS = 24 * 3600


def cached_library(
    variants: Sequence[Variant],
    identity: ModelIdentity,
    toolchain: Toolchain,
    build: Callable[..., None],
    name: str | None = None,
) -> Path:
    """What is to be model.so or, given a name, libNAME.so. Copy it to keep it."""
    plans = [_plan(variant) for variant in variants]
    recipe = identity.digest, identity.shapes, plans, name, toolchain, source_digest.of_compiler()
    path = paths.cache() / "libraries" / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()}.so"

    def make(library: Path) -> None:
        trim(path.parent)
        built = library.with_name(f"lib{name}.so" if name else "model.so")  # its SONAME
        build(list(variants), toolchain, built, name or "model")
        built.rename(library)

    with contextlib.suppress(OSError):
        os.utime(path)  # Before it is read, so that another run doesn't trim it meanwhile.
    return cache.cached_file(path, make)


def _plan(variant: Variant) -> object:
    """All that tells the variants of one model apart."""
    program = variant.program
    shapes = [(name, port.view.shape) for name, port in program.inputs.items()]
    configs = sorted((task_id, config.text) for task_id, config in variant.all_configs().items())
    machine = variant.target, variant.threads, variant.cores
    return shapes, program.output_names, sorted(program.choices.items()), configs, machine


def trim(folder: Path, limit: int = CACHE_BYTES) -> None:
    """Removes the least recently used libraries beyond `limit`, and what killed builds left."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another run may be trimming too.
            status = path.stat()
            entries.append((time.time() - status.st_mtime, status.st_size, path))
    kept = 0
    for age, size, path in sorted(entries):
        if path.suffix != ".so":
            if age > ABANDONED_SECONDS:
                shutil.rmtree(path, ignore_errors=True)
        elif (kept := kept + size) > limit and age > IN_USE_SECONDS:
            cache.remove(path)
            cache.remove(cache.checksum_file(path))

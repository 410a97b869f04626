"""Whole-model libraries, cached by all that goes into them."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from farm import backends, cache, paths
from farm.backends import space
from farm.builds import source_digest
from farm.ir.config import Config
from farm.records import ModelIdentity
from farm.target import Target

if TYPE_CHECKING:
    from farm.ir.program import Program
    from farm.toolchains import Toolchain

CACHE_BYTES = 2 << 30
# What was asked for this lately may be about to be uploaded, and stays whatever its size.
IN_USE_SECONDS = 900
ABANDONED_SECONDS = 24 * 3600


def cached_library(
    program: "Program",
    identity: ModelIdentity,
    configs: Mapping[str, Config],
    target: Target,
    threads: int,
    toolchain: "Toolchain",
    build: Callable[..., None],
) -> Path:
    """The model.so with these configs. Copy it to keep it. A task left out takes its default."""
    path = library_path(program, identity, configs, target, threads, toolchain)

    def make(library: Path) -> None:
        trim(path.parent)
        built = library.with_name("model.so")  # On Android, the name is linked into the file.
        build(program, dict(configs), target, threads, toolchain, built)
        built.rename(library)

    with contextlib.suppress(OSError):
        os.utime(path)  # Before it is read, so that another run doesn't trim it meanwhile.
    return cache.cached_file(path, make)


def library_path(
    program: "Program",
    identity: ModelIdentity,
    configs: Mapping[str, Config],
    target: Target,
    threads: int,
    toolchain: "Toolchain",
) -> Path:
    machine = backends.machine_for(target, threads)
    chosen = [
        (task_id, (configs.get(task_id) or space.default_config(kernel.task, machine)).text)
        for task_id, kernel in sorted(program.kernels.items())
    ]
    plan = sorted(program.choices.items()), chosen
    compiler = source_digest.of_compiler()
    recipe = (identity.digest, identity.shapes, plan, target, threads, toolchain, compiler)
    return paths.cache() / "libraries" / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()}.so"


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

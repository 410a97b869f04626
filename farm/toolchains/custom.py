"""The user's own C++ compiler, which takes GCC's options."""

import shutil
from pathlib import Path

from farm.errors import FarmError
from farm.ir.target import Target
from farm.toolchains.toolchain import ANDROID_PAGES, Toolchain


def custom_toolchain(target: Target, command: tuple[str, ...]) -> Toolchain:
    found = shutil.which(Path(command[0]).expanduser())
    if found is None:
        raise FarmError(f"The toolchain {command[0]} was not found. Install it or give its path.")
    program = Path(found).absolute()
    cxx = (str(program), *command[1:])
    pages = (ANDROID_PAGES,) if target.is_android else ()
    return Toolchain(
        name=f"{program.name} (changed at {program.stat().st_mtime:.0f})",
        target=target,
        cxx=cxx,
        linker=(*cxx, "-shared", "-static-libstdc++", *pages),
        libraries=("-lm",),
        program_flags=("-static-libstdc++", ANDROID_PAGES if target.is_android else "-pthread"),
    )

"""What build workers run. Naming one of these doesn't import TVM; calling it does."""

import time
from collections.abc import Callable
from typing import Any

from farm.backends.signature import Parameter
from farm.ir.config import Config
from farm.ir.program import Kernel
from farm.ir.target import Target
from farm.link.variant import Part

Compiled = tuple[bytes, tuple[Parameter, ...]]


def timed(function: Callable[..., Compiled], *arguments: Any) -> tuple[Compiled, float]:
    start = time.monotonic()
    return function(*arguments), time.monotonic() - start


def kernel(kernel: Kernel, config: Config, target: Target, threads: int) -> Compiled:
    from farm.link import candidate

    built = candidate.build_candidate(kernel, config, target, threads)
    return built.object_code, built.arguments


def sample(kernel: Kernel, target: Target, threads: int, seed: int) -> Config:
    from farm.link import candidate

    return candidate.sample_config(kernel, target, threads, seed)


def peak_kernel(target: Target, threads: int) -> Compiled:
    from farm.link import candidate

    built = candidate.build_peak_kernel(target, threads)
    return built.object_code, built.arguments


def part(part: Part) -> bytes:
    from farm.link import candidate

    return candidate.build_part(part)


def model(*arguments: Any) -> None:
    from farm.link import library

    library.build_library(*arguments)

"""What build workers run, beside link/candidate.py. Naming these doesn't import TVM."""

import time
from collections.abc import Callable
from typing import Any

from farm.backends.signature import Candidate


def timed(function: Callable[..., Candidate], *arguments: Any) -> tuple[Candidate, float]:
    start = time.monotonic()
    return function(*arguments), time.monotonic() - start


def model(*arguments: Any) -> None:
    from farm.link import library

    library.build_library(*arguments)

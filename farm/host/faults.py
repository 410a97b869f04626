"""Failures of the compiler itself, told apart from those of the model and of the host."""

import contextlib
from collections.abc import Iterator, Sequence

from farm.errors import FarmError

# These say nothing of what was being compiled.
HOST_ERRORS = (FarmError, OSError, MemoryError, ImportError)


def last_line(error: BaseException) -> str:
    """TVM's errors start with a C++ backtrace."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:200]


def own_fault(nodes: Sequence[str], error: BaseException) -> str:
    return (
        f"farm failed on node {', '.join(nodes)}. That is a fault in farm, not in the model or "
        f"the device: {last_line(error)}"
    )


@contextlib.contextmanager
def blaming_farm(nodes: Sequence[str], but: type[Exception] = FarmError) -> Iterator[None]:
    """Turns an unexpected exception into an error that names these nodes and blames farm."""
    try:
        yield
    except (*HOST_ERRORS, but):
        raise
    except Exception as error:
        raise FarmError(own_fault(nodes, error)) from error

"""Failures of the compiler itself, told apart from those of the model and of the host."""

from collections.abc import Sequence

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

"""NumPy, loaded at its first use. Reports name and count tasks, and must start at once."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:

    class _NumPy:
        def __getattr__(self, name: str) -> Any:
            return vars(self).setdefault(name, getattr(importlib.import_module("numpy"), name))

    np, Array = _NumPy(), Any

__all__ = ["Array", "np"]

"""The old name of `decompositions`."""

from farm.networks.decompositions import BEFORE_RUNTIME, BEFORE_TVM

__all__ = ["BEFORE_RUNTIME", "BEFORE_TVM"]

"""The old home of `Mixer`."""

from farm.precision.mixing import Mixer

__all__ = ["Mixer"]

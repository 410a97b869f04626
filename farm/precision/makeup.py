"""The old name of `summarising`."""

from farm.precision.summarising import NOT_SHARED, lowest_precision, notices_of, summarise

__all__ = ["NOT_SHARED", "lowest_precision", "notices_of", "summarise"]

"""Packs weights on this host."""

from farm.backends.cpu.packing import pack_here

__all__ = ["pack_here"]

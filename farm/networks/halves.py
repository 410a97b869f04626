"""The tensors that a network has in float16."""

from farm.networks.shapes import half_tensors

__all__ = ["half_tensors"]

"""The old name of `discontinuities`."""

from farm.networks.discontinuities import is_discontinuous

is_jump = is_discontinuous

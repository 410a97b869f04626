"""Rounds weights to integers."""

from dataclasses import dataclass

import numpy as np

from farm.networks.network import Array
from farm.precision.layers import BLOCK
from farm.precision.recipe import Form, Grid

_LARGEST_CODE = {Form.INT8: 127, Form.INT7: 127, Form.WEIGHTS8: 127, Form.WEIGHTS4: 7}
# vpmaddubsw adds two neighbouring products in 16 bits, which holds them if their weights sum to
# at most 128. Rounding may add 1 to each.
_LARGEST_PAIR = 126


@dataclass(frozen=True, eq=False)
class Rounded:
    """`codes` is [outputs, depth] and `scales` [outputs, blocks]. `shift` belongs in the bias."""

    codes: Array
    scales: Array
    shift: Array


def round_weights(weights: Array, form: Form, grid: Grid) -> Rounded:
    """`weights` is [groups, outputs, inputs, taps], and `grid` that of the layer's input."""
    groups, outputs, inputs, taps = weights.shape
    means = grid.means.reshape(groups, inputs)
    if form.is_integer:  # The layer reads plain codes, so the weights take over their scales.
        steps = grid.scales.reshape(groups, inputs)
        weights, means = weights * steps[:, None, :, None], means / steps
    width = BLOCK if form is Form.WEIGHTS4 else inputs * taps
    blocks = weights.reshape(groups * outputs, -1, width)
    largest = _LARGEST_CODE[form]
    scales = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(largest)
    if form is Form.INT7:
        scales = np.maximum(scales, _largest_pairs(weights).reshape(scales.shape) / _LARGEST_PAIR)
    scales[scales < np.finfo(np.float32).tiny] = 1
    codes = _round_kernels((blocks / scales).reshape(-1, taps)).clip(-largest, largest)
    codes = codes.reshape(blocks.shape)
    lost = (blocks - codes * scales).reshape(weights.shape)
    shift = np.einsum("goit,gi->go", lost, means, dtype=np.float64)
    return Rounded(
        codes.astype(np.int8).reshape(groups * outputs, -1),
        scales[:, :, 0],
        shift.ravel().astype(np.float32),
    )


def _largest_pairs(weights: Array) -> Array:
    """Of each output. Large weights are rarely neighbours, so this costs far less than a bit."""
    # With other numbers of channels, which weights are neighbours depends on the packing.
    is_aligned = weights.shape[2] % 4 == 0
    pairs = weights[:, :, 0::2] + weights[:, :, 1::2] if is_aligned else 2 * weights
    return np.asarray(np.abs(pairs).max(axis=(2, 3)))


def _round_kernels(kernels: Array) -> Array:
    """Rounds each row so that its sum is kept, by turning the closest calls the other way.

    Neighbouring pixels are alike, so errors that cancel in a kernel mostly cancel in its result.
    """
    codes = np.rint(kernels)
    if kernels.shape[1] == 1:
        return np.asarray(codes)
    lost = kernels - codes
    excess = np.rint(lost.sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)
    ranks = np.argsort(-lost * np.sign(excess), axis=1, kind="stable").argsort(axis=1)
    return np.asarray(codes + np.sign(excess) * (ranks < np.abs(excess)))

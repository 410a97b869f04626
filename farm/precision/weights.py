"""Rounds weights to integers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from farm.networks.network import Array
from farm.precision.layers import BLOCK
from farm.precision.recipe import ActivationGrid, Form

_LARGEST = {Form.INT8: 127, Form.INT7: 127, Form.WEIGHTS8: 127, Form.WEIGHTS4: 7}
# vpmaddubsw adds two neighbouring products in 16 bits, which holds them if their weights sum to
# at most 128. Rounding may add 1 to each.
_LARGEST_PAIR = 126
_DAMPING, _LEAST_VARIANCE = 0.02, 0.05  # as shares of a channel's variance, and of the mean one
_TOGETHER = 64  # channels that take up earlier errors in one matrix product


@dataclass(frozen=True, eq=False)
class Rounded:
    """`quantised` is [outputs, depth], `scales` [outputs, blocks]. `shift` is added to the bias."""

    quantised: Array
    scales: Array
    shift: Array


def round_weights(
    weights: Array,
    form: Form,
    grid: ActivationGrid,
    adjusted: Callable[[Array], Array] = lambda scales: scales,
    rows: Array | None = None,
) -> Rounded:
    """`weights` is [groups, outputs, inputs, taps], and `grid` that of the layer's input.

    `adjusted` takes the scales that fit best, and gives those to use. `rows` are examples of the
    input's channels, in steps of the grid, with which the rounding errors are made to cancel.
    """
    groups, outputs, inputs, taps = weights.shape
    means = grid.means.reshape(groups, inputs)
    # The layer reads unscaled integers, so the weights carry the input's scales.
    if form.is_integer:
        steps = grid.scales.reshape(groups, inputs)
        weights, means = weights * steps[:, None, :, None], means / steps
    width = BLOCK if form is Form.WEIGHTS4 else inputs * taps
    blocks = weights.reshape(groups * outputs, -1, width)
    largest = _LARGEST[form]
    scales = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(largest)
    if form is Form.INT7:
        scales = np.maximum(scales, _largest_pairs(weights).reshape(scales.shape) / _LARGEST_PAIR)
    scales = adjusted(scales)
    scales[scales < np.finfo(np.float32).tiny] = 1
    exact = (blocks / scales).reshape(-1, inputs, taps)
    if rows is None or groups > 1:
        quantised = _round_kernels(exact.reshape(-1, taps)).clip(-largest, largest)
    else:
        quantised = _round_in_turn(exact, rows, largest)
        quantised = _within_pairs(quantised) if form is Form.INT7 else quantised
    quantised = quantised.reshape(blocks.shape)
    lost = (blocks - quantised * scales).reshape(weights.shape)
    shift = np.einsum("goit,gi->go", lost, means, dtype=np.float64)
    return Rounded(
        quantised.astype(np.int8).reshape(groups * outputs, -1),
        scales[:, :, 0],
        shift.ravel().astype(np.float32),
    )


def _largest_pairs(weights: Array) -> Array:
    """Each output's largest sum of two neighbouring weights. Limiting it loses less than a bit."""
    # With other numbers of channels, which weights are neighbours depends on the packing.
    is_aligned = weights.shape[2] % 4 == 0
    pairs = weights[:, :, 0::2] + weights[:, :, 1::2] if is_aligned else 2 * weights
    return np.asarray(np.abs(pairs).max(axis=(2, 3)))


def _within_pairs(quantised: Array) -> Array:
    """Takes back what has pushed neighbours past their limit. It is [outputs, inputs, taps]."""
    limit = _LARGEST_PAIR + 2
    if quantised.shape[1] % 4:
        return quantised.clip(-limit // 2, limit // 2)
    first, second = quantised[:, 0::2], quantised[:, 1::2]
    second[...] = second.clip(-limit - first, limit - first)
    return quantised


def _round_in_turn(exact: Array, rows: Array, largest: int) -> Array:
    """Rounds the weights of one input channel after another. Both are [outputs, inputs, taps].

    Channels are correlated, so those that are left can make up for much of each error, as in GPTQ.
    """
    centred = rows - rows.mean(axis=0)
    centred /= np.abs(centred).max() or 1
    order = np.argsort(-np.square(centred).sum(axis=0), kind="stable")
    centred = centred[:, order]
    covariance = (centred.T @ centred).astype(np.float64)
    variances = covariance.diagonal() + (_LEAST_VARIANCE * covariance.diagonal().mean() or 1)
    # The fewer the rows, the more of the correlation is chance.
    covariance += np.diag(variances * (_DAMPING + len(order) / len(rows)))
    # Row c of this triangle has the share of each earlier channel's error that c should take up.
    factor = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    shares = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)

    outputs, inputs, taps = exact.shape
    wanted = exact.transpose(1, 0, 2)[order].reshape(inputs, -1)
    quantised, lost = np.empty_like(wanted), np.empty_like(wanted)
    for start in range(0, inputs, _TOGETHER):
        block = slice(start, start + _TOGETHER)
        aims = wanted[block] + shares[block, :start] @ lost[:start]
        for at, aim in enumerate(aims, start):
            aim += shares[at, start:at] @ lost[start:at]
            quantised[at] = _round_kernels(aim.reshape(-1, taps)).ravel().clip(-largest, largest)
            lost[at] = wanted[at] - quantised[at]
    return quantised[np.argsort(order)].reshape(inputs, outputs, taps).transpose(1, 0, 2)


def _round_kernels(kernels: Array) -> Array:
    """Rounds each row so that its sum is kept, by flipping the values nearest to a half.

    Neighbouring pixels are alike, so errors that cancel in a kernel mostly cancel in its result.
    """
    quantised = np.rint(kernels)
    if kernels.shape[1] == 1:
        return np.asarray(quantised)
    lost = kernels - quantised
    excess = np.rint(lost.sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)
    ranks = np.argsort(-lost * np.sign(excess), axis=1, kind="stable").argsort(axis=1)
    return np.asarray(quantised + np.sign(excess) * (ranks < np.abs(excess)))

"""Strassen's products mix pixels, channels and filters, which the direct form keeps apart."""

import numpy as np
import pytest

from farm.backends import space
from farm.ir.config import Config
from farm.ir.machine import AVX2
from farm.ir.task import Operand, Task
from farm.operators.conv import Conv
from farm.operators.evaluation import evaluate
from tests.support.kernels import run_kernel

CHANNELS = 256


def pointwise(batches, side):
    shape = (batches, side, side, CHANNELS)
    weights = Operand.dense((CHANNELS, CHANNELS, 1, 1), constant=True)
    conv = Conv((side, side), (1, 1), (1, 1), (0, 0), 1)
    return Task(conv, (Operand.dense(shape), weights), shape)


def strassen(levels):
    knobs = {"rows": 3, "vectors": 4, "blocks": 1, "chunks": 1, "unroll": 4, "prefetch": 1}
    return Config.of("strassen", 1, levels=levels, passes=1, **knobs)


def operands(task):
    random = np.random.default_rng(0)
    shapes = task.shape, (CHANNELS, CHANNELS)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def test_it_competes_but_is_never_the_default():
    configs = space.configs(pointwise(1, 14), AVX2)
    assert configs[0].template == "conv"
    assert {c["levels"] for c in configs if c.template == "strassen"} == {1, 2}


@pytest.mark.parametrize("levels", [1, 2])
def test_channels_and_filters_of_very_different_scales_each_stay_precise(levels):
    task = pointwise(1, 7)
    image, weights = operands(task)
    channels, filters = 10 ** np.random.default_rng(1).uniform(-4, 4, (2, CHANNELS))
    image *= channels
    weights *= filters[:, None] / channels
    weights[3], weights[:, 5], image[..., 5] = 0, 0, 1e20
    buffers = [image.ravel(), weights.ravel()]
    (actual,) = run_kernel(task, strassen(levels), AVX2, buffers)
    (expected,) = evaluate(task, buffers)
    actual, expected = actual.reshape(-1, CHANNELS), expected.reshape(-1, CHANNELS)
    assert (np.abs(actual - expected).max(0) <= 5e-6 * np.ptp(expected, 0)).all()


def test_a_nan_in_one_image_of_a_batch_spoils_no_other():
    assert not space.fits(pointwise(2, 7), strassen(1), AVX2)
    task = pointwise(2, 6)
    image, weights = operands(task)
    image[0] = np.nan
    (result,) = run_kernel(task, strassen(2), AVX2, [image.ravel(), weights.ravel()])
    assert np.isfinite(result.reshape(task.shape)[1]).all()

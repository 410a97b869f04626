"""Kernels on bytes and float16 against NumPy, for each instruction set that this machine has."""

import random

import numpy as np
import pytest

from farm.backends import machine_for, space
from farm.devices.local import local_class
from farm.ir.target import Target
from farm.ir.task import Operand, Task
from farm.operators.conv import Conv
from farm.operators.evaluation import evaluate, seeded_buffers
from farm.verify import accuracy
from farm.verify.cases import expected_outputs
from tests.support.kernels import run_kernel
from tests.support.tasks import any_config, narrow

AVX2 = ("avx", "avx2", "fma", "f16c")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
VARIANTS = {
    "sse2": (),
    "avx2": AVX2,
    "avx-vnni": (*AVX2, "avxvnni"),
    "avx512": AVX512,
    "avx512-vnni": (*AVX512, "avx512vnni"),
}
PRODUCTS = ("conv", "matmul", "depthwise", "winograd")
OTHERS = ("max_pool", "average_pool", "reduce", "elementwise", "concat", "gather", "resize")


@pytest.fixture(params=VARIANTS)
def target(request):
    host, features = local_class().target, tuple(f"+{name}" for name in VARIANTS[request.param])
    if host.architecture != "x86_64" or not set(features) <= set(host.mattr):
        pytest.skip(f"this machine lacks {request.param}")
    return Target(host.mtriple, "x86-64", features)


def assert_agrees(name, dtype, target, seed):
    draw = random.Random(f"{name} {dtype} {target.mattr} {seed}")
    machine, task = machine_for(target, draw.randint(1, 3)), narrow(draw, name, dtype)
    config, buffers = any_config(draw, name, task, machine), seeded_buffers(task)
    outputs = run_kernel(task, config, machine, buffers, target)
    agreement = accuracy.check_outputs(outputs, expected_outputs(task, buffers))
    assert agreement.problem is None, (task, config)


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_agree(name, target):
    for seed, dtype in enumerate(["uint8"] * 3 + ["float16"]):
        assert_agrees(name, dtype, target, seed)


@pytest.mark.parametrize("name", [*OTHERS, "softmax", "layer_norm"])
@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_other_operators_agree(name, dtype):
    for seed in range(2):
        assert_agrees(name, dtype, local_class().target, seed)


@pytest.mark.parametrize("largest", [64, 128])
def test_sums_are_exact_where_they_are_largest(target, largest):
    """Each template, on the values that make an instruction saturate or a transform overflow."""
    channels = 112
    assert 255 * largest * 9 * channels < 2**25
    conv = Conv((6, 6), (1, 1), (1, 1), (1, 1), 1, small_pairs=int(largest == 64), small_sums=1)
    image = Operand.dense((1, 6, 6, channels), "uint8")
    weights = Operand.dense((8, channels, 3, 3), "int8", constant=True)
    task, machine = Task(conv, (image, weights), (1, 6, 6, 8)), machine_for(target, 1)
    signs = np.random.default_rng(0).choice([-1, 1], (8, 1, 3, 3))
    signs[:2] = [[[[-1]]], [[[1]]]]
    codes = np.broadcast_to((signs * largest).clip(max=127), weights.shape).astype(np.int8)
    pixels = np.full(image.shape, 255, np.uint8)
    pixels[0, 3::2, 3::2] = 0
    buffers = [pixels.ravel(), codes.ravel()]
    kinds = {(c.template, dict(c.knobs).get("size")): c for c in space.configs(task, machine)[::-1]}
    for config in kinds.values():
        (sums,) = run_kernel(task, config, machine, buffers, target)
        np.testing.assert_array_equal(sums, evaluate(task, buffers)[0], str(config))


def test_the_check_fails_a_kernel_that_is_a_tenth_of_a_step_off():
    tasks = (narrow(random.Random(seed), "conv", "uint8") for seed in range(20))
    task = next(each for each in tasks if each.output_dtypes == ["uint8"])
    buffers = seeded_buffers(task)
    (right,) = expected_outputs(task, buffers)
    assert np.mean((right.values > 0) & (right.values < 255)) > 0.8
    assert np.mean(right.slack == 0) > 0.9
    buffers[-1] = buffers[-1] + 0.1
    assert right.check(evaluate(task, buffers)[0]).problem

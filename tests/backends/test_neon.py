"""Products as they are shaped for NEON, in this machine's instructions.

`tests/agent/test_arm_variants.py` runs the same cases on emulated Arm cores.
"""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.inner_loops import ANDROID, inner_loop, layer
from farm.backends import machine_for, space
from farm.backends.cpu.codegen import compile_kernel
from farm.ir.machine import AVX2, NEON
from farm.ir.program import Kernel
from farm.ir.target import Target
from farm.operators.evaluation import seeded_buffers
from farm.verify import accuracy
from farm.verify.cases import expected_outputs
from tests.support import neon
from tests.support.kernels import run_kernel
from tests.support.tasks import any_config, convolution, in_windows, narrow, pair

WITH_HALVES = replace(NEON, features=("fullfp16",))


def assert_agrees(task, config, threads=1):
    buffers = seeded_buffers(task)
    outputs = run_kernel(task, config, replace(WITH_HALVES, threads=threads), buffers)
    agreement = accuracy.check_outputs(outputs, expected_outputs(task, buffers))
    assert agreement.problem is None, (task, config)


@pytest.mark.parametrize("name", neon.CASES)
def test_cases_agree(name):
    for task, config in neon.CASES[name](random.Random(0), WITH_HALVES):
        assert_agrees(task, config)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conv", "matmul", "winograd"])
def test_random_float16_products_agree(name):
    for seed in range(10):
        draw = random.Random(seed)
        task = narrow(draw, name, "float16")
        assert_agrees(task, any_config(draw, name, task, WITH_HALVES))


@pytest.mark.slow
@pytest.mark.parametrize(("stride", "size"), [(1, 2), (2, 2), (2, 3)])
def test_winograd_in_float16_stays_within_the_limit_over_many_channels(stride, size):
    task = neon.layer("float16", 2304, 3, stride, size=12, filters=16)
    assert_agrees(task, neon.config_with(task, WITH_HALVES, "winograd", size=size, passes=1))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_tall_windows_agree(seed):
    for task, config in neon.tall(random.Random(seed + 1), replace(WITH_HALVES, threads=2)):
        assert_agrees(task, config, threads=2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_random_edges_agree(seed):
    draw, parts = random.Random(seed), []
    while not parts:
        stride, channels = draw.randint(1, 2), pair(draw, 8, 13, 33)
        task = convolution(draw, "conv", (3, 3), *channels, 1, steps=(stride,), dilations=(1,))
        task, size = in_windows(draw, task), draw.randint(2, 3 if stride == 2 else 6)
        config = neon.config_with(task, NEON, "winograd", size=size, passes=1)
        parts = space.template_for(task, config, NEON).parts(config)
    assert_agrees(task, config, threads=1 + seed % 2)


@pytest.mark.parametrize("window", [1, 3])
def test_a_files_own_float16_sum_may_pass_the_largest_value_on_its_way(window):
    """Each run of 64 terms gives 40,960. Two add up, and then two take it back."""
    task = neon.unguarded(neon.layer("float16", 256, window, 1, size=4, filters=8))
    weights = np.zeros(task.inputs[1].shape, np.float16)
    weights[:, :, window // 2, window // 2] = np.repeat([1, 1, -1, -0.5], 64)
    buffers = [np.full(task.inputs[0].size, 640, np.float16), weights.ravel()]
    (result,) = run_kernel(task, space.default_config(task, WITH_HALVES), WITH_HALVES, buffers)
    np.testing.assert_allclose(result, 20480, rtol=accuracy.HALF_LIMIT)


def test_a_first_layer_gets_tall_winograd_on_neon_alone():
    task = neon.layer("float16", 3, 7, 2, size=224, filters=64)
    config = space.default_config(task, WITH_HALVES)
    assert config.template == "tall_winograd"
    assert not space.fits(task, config, AVX2)
    assert not space.fits(neon.unguarded(task), config, WITH_HALVES)


def test_a_strided_layer_gets_winograd_on_neon_alone():
    config = space.default_config(layer(3, 2), NEON)
    assert config.template == "winograd"
    assert not space.fits(layer(3, 2), config, AVX2)


def test_weights_grow_less_where_more_threads_wait_for_them():
    task = layer(3, 1, channels=512, size=7)
    machines = NEON, replace(NEON, threads=4)
    alone, shared = (space.packed_bytes(task, space.default_config(task, m), m) for m in machines)
    assert shared < alone


@pytest.mark.parametrize(("cpu", "in_order"), [("cortex-a55", True), ("cortex-a76", False)])
def test_only_big_cores_get_paired_loads(cpu, in_order):
    target = Target(ANDROID, cpu)
    assert machine_for(target, 1).in_order == in_order
    loop = inner_loop(layer(1, 1), target)
    assert any(line.startswith("ldp") for line in loop.instructions) != in_order


def test_an_armv7_tile_is_fused_and_spills_nothing():
    target = Target("armv7-unknown-linux-gnueabihf", "cortex-a7", ("+neon", "+vfp4"))
    task, machine = layer(1, 1), machine_for(target, 1)
    config = space.default_config(task, machine)
    template = space.template_for(task, config, machine)
    code = compile_kernel("kernel", Kernel(task), template, config, target).inspect_source("s")
    loop = max(re.split(r"\.LBB\w+", code), key=lambda block: block.count("vfma"))
    assert loop.count("vfma") == config["rows"] * config["vectors"] >= 8
    assert "vstmia" not in loop

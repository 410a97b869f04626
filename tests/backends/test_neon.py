"""Products as they are shaped for NEON, in this machine's instructions.

`tests/agent/test_arm_variants.py` runs the same cases on emulated Arm cores.
"""

import random
import re
from dataclasses import replace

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
from tests.support.tasks import any_config, narrow

WITH_HALVES = replace(NEON, features=("fullfp16",))


def assert_agrees(task, config):
    buffers = seeded_buffers(task)
    outputs = run_kernel(task, config, WITH_HALVES, buffers)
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

"""The code for CPUs that can't be timed here is read instead. This is a static estimate."""

import re

import pytest

from benchmarks.inner_loops import ARM_INSTRUCTIONS, CPUS, LAYERS, LLVM_MCA, inner_loop, layer
from tests.support.tools import require

# Vector multiply-adds that llvm-mca's model of each CPU can start in a cycle, at the least.
PER_CYCLE = {"cortex-a55": 1, "cortex-a72": 1, "skylake-avx512": 2}
each_cpu = pytest.mark.parametrize("target", CPUS, ids=lambda target: target.mcpu)


@each_cpu
@pytest.mark.parametrize("name", LAYERS)
def test_multiply_adds_are_fused_and_nothing_spills(target, name):
    loop = inner_loop(layer(*LAYERS[name]), target)
    config = loop.config
    form = r"fmla\t.*\.4s, v\d+\.s\[\d\]" if target.architecture == "aarch64" else r".*%zmm\d+"
    assert len(loop.multiply_adds) == config["rows"] * config["vectors"] * config["unroll"]
    assert config["rows"] * config["vectors"] >= 16
    assert all(re.fullmatch(form, line) for line in loop.multiply_adds)
    assert loop.spills == []


@pytest.mark.slow
@each_cpu
def test_the_multipliers_stay_busy(target):
    require(LLVM_MCA)
    loop = inner_loop(layer(1, 1), target)
    assert len(loop.multiply_adds) / loop.cycles() >= 0.85 * PER_CYCLE[target.mcpu]


@pytest.mark.parametrize("instruction", list(ARM_INSTRUCTIONS)[1:])
@pytest.mark.parametrize("name", LAYERS)
def test_narrow_types_get_their_own_instruction_and_nothing_spills(instruction, name):
    target, dtype, _ = ARM_INSTRUCTIONS[instruction]
    loop = inner_loop(layer(*LAYERS[name], dtype), target)
    form = r"fmla\tv\d+\.8h" if dtype == "float16" else f"u?{instruction}"
    assert len(loop.multiply_adds) >= 32
    assert all(re.match(form, line) for line in loop.multiply_adds)
    assert loop.spills == []


@pytest.mark.slow
def test_narrow_types_multiply_faster_on_a_cortex_a76():
    require(LLVM_MCA)

    def rate(instruction):
        target, dtype, products = ARM_INSTRUCTIONS[instruction]
        loop = inner_loop(layer(1, 1, dtype), target)
        return products * len(loop.multiply_adds) / loop.cycles()

    assert rate("fmla, float16") >= 1.8 * rate("fmla, float32")
    assert rate("sdot") >= 3 * rate("fmla, float32")

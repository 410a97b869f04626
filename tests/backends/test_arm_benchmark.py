"""The counts and estimates of `scripts/benchmark arm`."""

from collections import Counter

import pytest

from benchmarks import arm
from benchmarks.emulated import cycles, kernels, tracing
from benchmarks.emulated.cores import A76, CORES
from benchmarks.inner_loops import LLVM_MCA, layer
from farm.backends import machine_for, space
from farm.ir.program import Kernel
from tests.support import networks
from tests.support.tools import require

pytestmark = pytest.mark.slow
FMLA = 0x4FA11000  # fmla v0.4s, v0.4s, v1.s[1]


def pointwise(core, dtype):
    task = layer(1, 1, dtype, channels=96, size=16)
    return Kernel(task), space.default_config(task, machine_for(core.target, 1))


@pytest.mark.parametrize("core", CORES.values(), ids=CORES)
def test_skipping_the_multiply_adds_changes_no_count(core):
    require(core.emulator.program)
    chosen = [pointwise(core, dtype) for dtype in ("float32", "uint8")]
    quick, exact = (kernels.profile(chosen, core, exact) for exact in (False, True))
    assert quick == exact
    vectors = 16 * 16 * 96 * 96 // 4  # of multiply-adds
    assert tracing.instructions(quick[0]) > vectors
    assert core.model is None or tracing.instructions(quick[0]) < 2 * vectors


def test_a_block_costs_its_throughput_or_its_latency():
    require(LLVM_MCA)
    apart = tuple(FMLA + register + (1 << 5) for register in range(2, 18))
    profiles = [Counter({apart: 10}), Counter({(FMLA,): 10})]
    assert cycles.estimate(profiles, A76.model) == pytest.approx([10 * 16 / 2, 10 * 4], rel=0.02)


def test_it_lists_the_kernels_of_a_file(tmp_path, capsys):
    require(LLVM_MCA)
    require("qemu-aarch64")
    networks.small_cnn(tmp_path / "cnn.onnx")
    options = f"--work={tmp_path}", "--cores=a55", "--precisions=float16", "--kernels", "--peers"
    arm.main([str(tmp_path / "cnn.onnx"), *options])
    assert "| float16 conv 3x3" in capsys.readouterr().out

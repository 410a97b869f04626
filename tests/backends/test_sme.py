"""The templates for SME2's matrix unit. Their kernels run under emulation."""

import itertools
import random
import re
import subprocess

import pytest

from farm.backends import machine_for, space
from farm.builds.builder import Built
from farm.coordinator.client import connect
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.ir.config import THREADS
from farm.ir.program import Kernel
from farm.ir.task import Operand
from farm.link.candidate import build_candidate
from farm.measure.runner import DeviceRunner
from farm.settings import Settings, load_settings
from farm.store.database import open_store
from farm.toolchains import toolchain_for
from farm.verify import cases
from tests.support import farms, networks, sme
from tests.support.kernels import task_of
from tests.support.tasks import TASKS, any_config, in_windows, narrow
from tests.support.tools import require


def matmul(rows, depth, columns):
    inputs = Operand.dense((rows, depth)), Operand.dense((depth, columns), constant=True)
    return task_of("matmul", inputs, (rows, columns))


def test_the_unit_only_adds_configs_to_neons():
    task, targets = matmul(128, 384, 384), (sme.target(), sme.target().without_matrix_unit())
    both, neon = (space.configs(task, machine_for(target, 4)) for target in targets)
    assert both[0] == neon[0] and [c for c in both if c.template != "sme_matmul"] == neon
    assert both[1].template == "sme_matmul"
    assert {dict(c.knobs).get(THREADS) for c in set(both) - set(neon)} == {1, 2, None}
    assert not space.fits(task, both[1], machine_for(targets[1], 4))
    assert len({build_candidate(Kernel(task), neon[0], each, 4).code for each in targets}) == 1


def test_a_sum_that_needs_float64_stays_on_neon():
    configs = space.configs(matmul(64, 5121, 64), machine_for(sme.target(), 1))
    assert "sme_matmul" not in {config.template for config in configs}


@pytest.mark.slow
def test_only_streaming_mode_has_sve_and_it_has_no_neon(tmp_path):
    """QEMU can't show the first, since it has no SME without SVE."""
    task = matmul(40, 70, 40)
    config = next(c for c in space.configs(task, machine_for(sme.target(), 1)) if "sme" in str(c))
    (tmp_path / "k.o").write_bytes(build_candidate(Kernel(task), config, sme.target(), 1).code)
    command = [require("llvm-objdump-19"), "-d", "--no-show-raw-insn", "--no-leading-addr"]
    text = subprocess.check_output([*command, "--mattr=+sme2", tmp_path / "k.o"], text=True)
    before, streaming, after = re.split(r"\bsmst(?:art|op)\b", text)
    assert not re.search(r"\b(z\d+|pn?\d+|cnt[bhwd]|rdvl|add[pv]l|inc[bhwd])\b", before + after)
    assert "fmopa" in streaming and not re.search(r"\b([vqdsh]\d+|blr?)\b", streaming)
    assert "unknown" not in text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "minilm"])
def test_the_unit_can_take_most_of_a_networks_work(name):
    program = lower(load_model(name, random_weights=True), machine_for(sme.target(), 4))
    work = {t: kernel.count * kernel.task.flops() for t, kernel in program.kernels.items()}
    taken = sme.on_the_unit(program, sme.target(), 4)
    assert sum(work[task_id] for task_id in taken) > 0.9 * sum(work.values())


@pytest.mark.slow
@pytest.mark.timeout(2 * farms.COLD_BUILD_SECONDS)
def test_the_search_times_the_unit_against_neon(cli):
    text = "g (float[32,64] x) => (float[32,64] y) { y = MatMul (x, w) }"
    farms.write_settings(sme.board())
    model = networks.save("m.onnx", text, {"w": (64, 64)})
    cli("tune", model, "--trials", 3, timeout=farms.COLD_BUILD_SECONDS)
    loaded = load_model(model)
    with open_store() as store:
        (scope,) = store.selection_scopes(loaded.identity)
        trials = store.trials(scope, lower(loaded).kernels)
    assert {t.config.template for t in trials if not t.error} == {"matmul", "sme_matmul"}


@pytest.mark.slow
@pytest.mark.timeout(2 * farms.COLD_BUILD_SECONDS)
@pytest.mark.parametrize("bits", [256, 512])
def test_random_kernels_agree(bits, tmp_path):
    """One kernel in three was built for another vector length than it runs at."""
    draw = random.Random(bits)
    dtypes = 3 * ("float32", "float16", "uint8", "uint8")
    with connect(load_settings(farms.write_settings(sme.board(bits)))) as farm:
        device = farms.wait_for_state(farm, "emulated", "ready", farms.COLD_BUILD_SECONDS)
        with farms.open_session(farm, "arm64", threads=2) as session:
            runner = DeviceRunner(session, device)
            for number, (op, dtype) in enumerate(itertools.product(("conv", "matmul"), dtypes)):
                target = sme.target(bits if number % 3 else draw.choice((128, 1024, 2048)))
                machine = machine_for(target, draw.randint(1, 2))
                task = TASKS[op](draw) if dtype == "float32" else narrow(draw, op, dtype)
                task = in_windows(draw, task)
                config = any_config(draw, f"sme_{op}", task, machine)
                made = build_candidate(Kernel(task), config, target, machine.threads)
                (tmp_path / "k.o").write_bytes(made.code)
                toolchain_for(target, Settings()).link([tmp_path / "k.o"], tmp_path / "k.so")
                kernel = runner.load(Built((tmp_path / "k.so").read_bytes(), made.arguments))
                case = cases.make_case(Kernel(task), cases.packed_inputs(task, config, machine))
                assert kernel.check(case, timeout=120).problem is None, (task, config, target)

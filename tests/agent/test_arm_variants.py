"""Kernels on bytes and float16 for each kind of Arm core, under emulation."""

import random

import pytest

from farm import backends
from farm.builds.builder import Built
from farm.coordinator.client import connect
from farm.ir.program import Kernel
from farm.link import candidate
from farm.measure.runner import DeviceRunner
from farm.settings import Settings, load_settings
from farm.toolchains import toolchain_for
from farm.verify import cases
from tests.support import neon, quantised
from tests.support.farms import (
    COLD_BUILD_SECONDS,
    EMULATED_BOARD,
    open_session,
    wait_for_state,
    write_settings,
)
from tests.support.tasks import any_config, narrow
from tests.support.tools import require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * COLD_BUILD_SECONDS)]


def board(cpu, *features):
    """QEMU refuses any instruction that its CPU lacks."""
    stated = [("+" if name in features else "-") + name for name in ("dotprod", "fullfp16", "i8mm")]
    return EMULATED_BOARD | {
        "emulator": f"qemu-aarch64 -cpu {cpu} -L /usr/aarch64-linux-gnu",
        "target": {"mtriple": "aarch64-unknown-linux-gnu", "mattr": ["+neon", *stated]},
    }


BOARDS = {
    "neon": board("cortex-a53"),
    "sdot": board("cortex-a76", "dotprod", "fullfp16"),
    "smmla": board("max", "dotprod", "fullfp16", "i8mm"),
    "armv7": EMULATED_BOARD
    | {
        "emulator": "qemu-arm -L /usr/arm-linux-gnueabihf",
        "target": {"mtriple": "armv7-unknown-linux-gnueabihf", "mattr": ["+neon"]},
    },
    "vfma": EMULATED_BOARD
    | {
        "emulator": "qemu-arm -L /usr/arm-linux-gnueabihf",
        "target": {"mtriple": "armv7-unknown-linux-gnueabihf", "mattr": ["+neon", "+vfp4"]},
    },
}
TEMPLATES = 3 * ("conv", "matmul") + ("winograd", "depthwise", "max_pool", "concat")


@pytest.fixture(params=BOARDS)
def settings(request):
    require(BOARDS[request.param]["emulator"].split()[0])
    return write_settings(BOARDS[request.param])


def test_random_kernels_agree(settings, tmp_path):
    with connect(load_settings(settings)) as farm:
        device = wait_for_state(farm, "emulated", "ready", COLD_BUILD_SECONDS)
        target = device.device_class.target
        machine, draw = backends.machine_for(target, 2), random.Random(str(target))
        tasks = [(n, narrow(draw, n, dtype)) for n in TEMPLATES for dtype in ("uint8", "float16")]
        chosen = [(task, any_config(draw, name, task, machine)) for name, task in tasks]
        if machine.by_lane:
            chosen += [case for make in neon.CASES.values() for case in make(draw, machine)]
        with open_session(farm, "arm64", threads=2) as session:
            runner = DeviceRunner(session, device)
            for task, config in chosen:
                made = candidate.build_candidate(Kernel(task), config, target, 2)
                (tmp_path / "k.o").write_bytes(made.code)
                toolchain_for(target, Settings()).link([tmp_path / "k.o"], tmp_path / "k.so")
                kernel = runner.load(Built((tmp_path / "k.so").read_bytes(), made.arguments))
                case = cases.make_case(Kernel(task), cases.packed_inputs(task, config, machine))
                assert kernel.check(case, timeout=120).problem is None, (task, config)


@pytest.mark.parametrize("settings", ["neon", "sdot", "smmla", "armv7"], indirect=True)
def test_a_quantised_model_tunes_and_agrees(settings, cli):
    model = quantised.static(quantised.CNN, quantised.CNN_WEIGHTS)
    cli("tune", model, "--trials", 2, timeout=COLD_BUILD_SECONDS)


@pytest.mark.parametrize("settings", ["sdot"], indirect=True)
@pytest.mark.parametrize("body", ["Conv <pads = [1,1,1,1]> (x, w)", "MatMul (x, m)"])
def test_a_float16_product_tunes_and_agrees(settings, cli, body):
    """Alone, so that no other node's rounding makes room for that of its sums."""
    text = f"m (float[1,64,8,64] x) => (float[1,64,8,64] y) {{ y = {body} }}"
    model = quantised.half(text, {"w": (64, 64, 3, 3), "m": (64, 64)})
    cli("tune", model, "--trials", 2, timeout=COLD_BUILD_SECONDS)

"""Where `build` runs a library whose devices aren't at hand, and what it refuses."""

import json
import os
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

import farm
from farm.api.fleet import down, up
from farm.coordinator.client import connect
from farm.measure import host_model
from farm.planning import specs
from farm.settings import load_settings
from farm.shipping import codes, stand_ins
from tests.support import farms, networks
from tests.support.ndk import make_ndk
from tests.support.tools import require

ON_HOST = "the host, compiled for its CPU"


@pytest.fixture
def model():
    """One that no cache has seen."""
    text = """g (float[8,32] x) => (float[8,16] y, float[8,16] z) {
        y = MatMul (x, w)  z = Softmax (y)
    }"""
    return networks.save("m.onnx", text.replace(" z", f" z{uuid.uuid4().hex}"), {"w": (32, 16)})


@pytest.fixture(params=[pytest.param(True, marks=pytest.mark.slow), False], ids=["qemu", "host"])
def place(request, monkeypatch):
    if request.param:
        require("qemu-aarch64")
        return "qemu-aarch64 -cpu cortex-a53"
    monkeypatch.setenv("PATH", os.devnull)
    return ON_HOST


def plant_fault(monkeypatch, module):
    """As if a pass for Arm mixed up the outputs, which the check of the import can't see."""
    lower = module.lower

    def faulty(model, *rest):
        program = lower(model, *rest)
        is_for_arm = rest and rest[0].by_lane
        return replace(program, outputs=program.outputs[::-1]) if is_for_arm else program

    monkeypatch.setattr(module, "lower", faulty)


def test_a_fault_in_a_pass_is_refused(model, place, monkeypatch):
    plant_fault(monkeypatch, specs)
    with pytest.raises(farm.FarmError, match=f"library is wrong.* ran on {place}, and .* off by"):
        farm.build(model, "out", target="linux-aarch64")
    assert not Path("out").exists()


def test_a_right_library_says_where_it_ran_and_runs_only_once(model, place, monkeypatch):
    built = farm.build(model, "out", target="linux-aarch64")
    manifest = json.loads(built.manifest.read_text())
    assert (built.checked, built.checked_on) == (False, place)
    assert (manifest["checked"], manifest["checked_on"]) == (False, place)
    monkeypatch.delattr(host_model, "running")
    assert farm.build(model, "again", target="linux-aarch64").checked_on == place


@pytest.mark.slow
def test_a_model_that_qemu_would_take_long_over_runs_on_the_host(model, monkeypatch):
    require("qemu-aarch64")
    monkeypatch.setattr(stand_ins, "MOST_EMULATED_WORK", 1000)
    assert farm.build(model, "out", target="linux-aarch64").checked_on == ON_HOST


@pytest.mark.slow
def test_a_wrong_baseline_stops_an_aar(model, monkeypatch, tmp_path):
    require("qemu-aarch64"), require("javac")
    monkeypatch.setenv("ANDROID_NDK_HOME", str(make_ndk(tmp_path / "ndk")))
    built = farm.build(model, "out", target="android-arm64-dotprod", aar=True)
    assert [(code.file, code.checked_on) for code in built.variants] == [
        ("model.so", "qemu-aarch64 -cpu cortex-a76, linked for Linux"),
        ("model.aar", "qemu-aarch64 -cpu cortex-a76, linked for Linux"),
        ("model.aar", "qemu-aarch64 -cpu cortex-a53, linked for Linux"),
    ]
    plant_fault(monkeypatch, codes)
    with pytest.raises(farm.FarmError, match=r"code for the aarch64 baseline .* off by"):
        farm.build(model, "wrong", target="android-arm64-dotprod", aar=True, name="other")


@pytest.mark.slow
def test_a_device_that_is_up_runs_the_bundle(model):
    farms.write_settings(farms.emulated_board())
    assert not farm.build(model, "out").checked
    with up() as fleet:
        fleet.detach()
    try:
        with connect(load_settings(None)) as running:
            farms.wait_for_state(running, "emulated", "ready", farms.COLD_BUILD_SECONDS)
        built = farm.build(model, "out", bundle=True, name="net")
    finally:
        down()
    assert (built.checked, built.checked_on) == (True, "emulated")
    assert farm.build(model, "out", bundle=True, name="net").checked_on == "emulated"


def test_a_gpus_code_with_no_opencl_is_written_with_a_plain_notice(model, monkeypatch):
    monkeypatch.setenv("FARM_OPENCL_LIBRARY", "absent.so")
    built = farm.build(model, "out", target="linux-x86_64", backend="opencl", bundle=True)
    assert [code.checked_on is None for code in built.variants] == [True, False]
    assert built.checked_on is None and "GPU's code was not run" in built.notices[-1]

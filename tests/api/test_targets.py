"""`farm build --target`, with no device."""

import json
import subprocess
from pathlib import Path

import pytest

import farm
from farm.devices.named_targets import NAMES, android_baseline, named_class
from farm.ir.target import Target
from farm.store.database import open_store
from farm.toolchains.elf import check_machine
from tests.support import farms, networks
from tests.support.ndk import make_ndk
from tests.support.tools import require

PAGE = Path(__file__).parents[2] / "docs" / "shipping.md"


@pytest.mark.slow
def test_a_target_builds_with_no_device_and_leaves_no_class(cli):
    done = cli("build", networks.small_cnn("small.onnx"), "--target", "linux-aarch64", "-o", "out")
    assert "Built small for linux-aarch64." in done.stdout
    assert "No device has tuned or checked" in done.stderr
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert (manifest["device_class"], manifest["checked"]) == ("linux-aarch64", False)
    check_machine(Path("out/model.so"), Target("aarch64-unknown-linux-gnu"))
    with open_store() as store:
        assert store.classes() == []
    farms.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_target_builds(name, tmp_path, monkeypatch):
    monkeypatch.setenv("ANDROID_NDK_HOME", str(make_ndk(tmp_path / "ndk")))
    text = "g (float[8,32] x) => (float[8,16] y) { y = MatMul (x, w) }"
    built = farm.build(networks.save("m.onnx", text, {"w": (32, 16)}), "out", target=name)
    assert built.device_class == name
    check_machine(built.library, named_class(name).target)
    if name == "android-arm64":  # Android reserves x18, and Armv8.0 has no dot product.
        command = [require("llvm-objdump-19"), "-d", "--no-show-raw-insn", built.library]
        code = subprocess.check_output(command, text=True)
        assert "fmla" in code and " x18," not in code and "sdot" not in code


def test_a_wrong_target_is_refused():
    with pytest.raises(farm.InputError, match=r"no target 'arm64'.*android-arm64"):
        farm.build("small.onnx", "out", target="arm64")
    with pytest.raises(farm.InputError, match="in place of --key"):
        farm.build("small.onnx", "out", target="android-arm64", key="local")


@pytest.mark.parametrize(
    ("triple", "name"),
    [
        ("aarch64-unknown-linux-android", "android-arm64"),
        ("armv7a-linux-androideabi", "android-armv7"),
        ("x86_64-unknown-linux-android", "android-x86_64"),
        ("i686-unknown-linux-android", "android-x86"),
    ],
)
def test_each_abi_has_a_baseline(triple, name):
    assert android_baseline(Target(triple, "cortex-a76", ("+dotprod",))).id == name


def test_every_target_is_documented():
    assert [name for name in NAMES if f"`{name}`" not in PAGE.read_text(encoding="utf-8")] == []

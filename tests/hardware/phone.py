"""A real phone and a real NDK. `scripts/test-phone` runs this; nothing else does."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from farm.coordinator import link
from farm.coordinator.client import connect
from farm.devices.adb_server import adb_program, attached_phones
from farm.frontend.loading import load_model
from farm.ir.target import Target
from farm.settings import load_settings
from farm.toolchains import toolchain_for
from farm.toolchains.jdk import find_jdk
from tests.support import shipped
from tests.support.farms import open_session, wait_for_log, write_settings
from tests.support.networks import small_cnn

FOLDER = "/data/local/tmp/tvm-farm"


def shell(serial, command):
    arguments = [adb_program(), "-s", serial, "shell", command]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=60).stdout.strip()


def try_gpu(cli, model, toolchain, serial, tmp_path):
    for precision in ("float16", "float32"):
        flags = "--backend", "opencl", "--precision", precision
        done = cli("tune", "small.onnx", *flags, "--trials", 60, "--json")
        (result,) = json.loads(done.stdout)["results"]
        print(json.dumps(result, indent=2))
        assert (result["status"], result["backend"]) == ("done", "opencl")
    print(cli("bench", "small.onnx", *flags).stdout)
    cli("build", "small.onnx", *flags, "--aar", "-o", "gpu")
    folder = shipped.unpack("gpu/model.aar", toolchain, model, tmp_path / "shipped-gpu")
    print("The GPU's library is right, with", shipped.run_on_phone(folder, model, serial))


@pytest.mark.timeout(3600)
def test_a_phone_comes_up_tunes_returns_and_is_left_as_found(cli, tmp_path):
    serials = (
        [os.environ["ANDROID_SERIAL"]] if os.environ.get("ANDROID_SERIAL") else attached_phones()
    )
    assert len(serials) == 1, f"Attach one phone, or name one as the argument. Found: {serials}"
    (serial,) = serials
    find_jdk()  # Better now than after the tuning.
    stay_on = shell(serial, "settings get global stay_on_while_plugged_in")
    write_settings({"name": "phone", "key": "android", "via": "adb", "serial": serial})
    try:
        print("\nBringing the phone up. The first build of the agent takes minutes.")
        (phone,) = json.loads(cli("up", "--detach", "--json", timeout=1800).stdout)["devices"]
        print(json.dumps(phone, indent=2))
        assert phone["state"] == "ready", phone["reason"]

        done = cli("tune", small_cnn(tmp_path / "small.onnx"), "--trials", 30, "--json")
        (result,) = json.loads(done.stdout)["results"]
        print(json.dumps(result, indent=2))
        assert result["status"] == "done"
        assert result["max_error"] <= 1e-4

        cli("build", "small.onnx", "--key", "android", "--aar", "-o", "out")
        target = Target(json.loads(Path("out/manifest.json").read_text())["target"]["mtriple"])
        model, toolchain = load_model("small.onnx"), toolchain_for(target, load_settings())
        folder = shipped.unpack("out/model.aar", toolchain, model, tmp_path / "shipped")
        print("The AAR's library is right, with", shipped.run_on_phone(folder, model, serial))

        if phone["gpu"]:
            try_gpu(cli, model, toolchain, serial, tmp_path)
        else:
            print("The GPU was not tried:", phone["gpu_problem"])

        with connect(load_settings()) as farm:
            shell(serial, f"kill -9 $(cat {FOLDER}/work-*/pid)")
            wait_for_log("phone is offline")
            open_session(farm, "android").close()
    finally:
        link.stop()
    assert shell(serial, "settings get global stay_on_while_plugged_in") == stay_on
    assert all(name.startswith("agent-") for name in shell(serial, f"ls {FOLDER}").split())

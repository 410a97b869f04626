"""The commands and programs of docs/guides, on a stand-in phone."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import yaml
from PIL import Image

import farm
from farm.frontend.loading import load_model
from farm.host import paths
from farm.ir.target import Target
from farm.toolchains.ndk import ndk_toolchain
from tests.support import farms, networks, shipped
from tests.support.ndk import make_ndk
from tests.support.phones import Lab
from tests.support.tools import require

GUIDES = Path(__file__).parents[2] / "docs" / "guides"
WORKFLOW = GUIDES / "check-model.yml"
CLASSIFIER = """
net (float[1,3,64,64] image) => (float[1,10] scores) {
    stem = Conv <pads = [1,1,1,1], strides = [2,2]> (image, w1)
    active = Relu (stem)
    block = Conv <pads = [1,1,1,1]> (active, w2)
    features = Relu (block)
    pooled = GlobalAveragePool (features)
    flat = Flatten (pooled)
    scores = Gemm <transB = 1> (flat, w3)
}"""
WEIGHTS = {"w1": (64, 3, 3, 3), "w2": (64, 64, 3, 3), "w3": (10, 64)}
# Each process of MetaSchedule's would spend half a minute defining intrinsics for other hardware.
NO_GPU_INTRINSICS = """
import sys, types
for name in ("cuda", "rocm", "hexagon"):
    sys.modules[f"tvm.s_tir.tensor_intrin.{name}"] = types.ModuleType(name)
"""


def blocks(guide, language):
    text = (GUIDES / f"{guide}.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def lenient(command):
    """Beside other tests, timings prove nothing, and they also decide which layers are lowered."""
    limits = "--min-accuracy 0.7 --max-accuracy-drop 0.3 --max-latency-ms 3000 --max-growth 99"
    command = command.replace("--time 1m", "--time 1s --cpu-only")
    return command.replace("--min-accuracy 0.9 --max-latency-ms 30", limits)


def run_workflow(tmp_path):
    """Its commands as after a merge, with retrained.onnx as the new net.onnx."""
    workflow = yaml.safe_load(WORKFLOW.read_text(encoding="utf-8"))
    Path("before").mkdir()
    Path("net.onnx").rename("before/net.onnx")
    Path("retrained.onnx").rename("net.onnx")
    Path("photos").rename("calibration")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "OPTIONS": workflow["env"]["OPTIONS"],
        "PHOTOS": str(tmp_path),
        "GITHUB_STEP_SUMMARY": "summary.md",
    }
    for step in workflow["jobs"]["model"]["steps"]:
        if "run" in step:
            subprocess.run(["bash", "-ec", lenient(step["run"])], env=environment, check=True)


def follow(cli, guide):
    """Runs the guide's commands with few trials."""
    for command in re.findall(r"^\$ farm (.*)", "".join(blocks(guide, "console")), re.MULTILINE):
        words = shlex.split(lenient(re.sub(r"--trials [1-9]\d*", "--trials 6", command)))
        print(command, cli(*words, timeout=farms.COLD_BUILD_SECONDS).stdout, sep="\n")


def manifest(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def save_inputs():
    """net.onnx, the same with other weights, photos/, and validation/ as net.onnx labels it."""
    random = np.random.default_rng(1)
    networks.save("net.onnx", CLASSIFIER, WEIGHTS)
    network = onnx.load("net.onnx")
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in network.graph.initializer}
    stem = weights["w1"] + random.normal(0, 0.002, WEIGHTS["w1"]).astype("f")
    networks.save("retrained.onnx", CLASSIFIER, weights | {"w1": stem})
    Path("photos").mkdir()
    session = onnxruntime.InferenceSession("net.onnx")
    for number in range(32):
        photo = Image.fromarray(random.integers(0, 256, (2, 1, 3), np.uint8)).resize((64, 64))
        photo.save(f"photos/{number}.png")
        pixels = np.asarray(photo, "f").transpose(2, 0, 1)[None] / 255
        ((scores,),) = session.run(None, {"image": pixels})
        second, best = np.sort(scores)[-2:]
        if best - second > 0.05 * scores.std():  # int8 may turn a near tie either way.
            Path(f"validation/{scores.argmax()}").mkdir(parents=True, exist_ok=True)
            photo.save(f"validation/{scores.argmax()}/{number}.png")


@pytest.fixture
def phone(cli, tmp_path, monkeypatch):
    """Attached, with an NDK and the first guide's settings."""
    monkeypatch.delenv("TVM_NDK_CC", raising=False)
    monkeypatch.setenv("ANDROID_NDK_HOME", str(make_ndk(tmp_path / "ndk")))
    (entry,) = yaml.safe_load(*blocks("first-phone", "yaml"))["devices"]
    with contextlib.closing(Lab(tmp_path / "lab")) as lab:
        monkeypatch.setenv("PATH", f"{lab.bin}:{os.environ['PATH']}")
        attached = lab.add_phone()
        farms.write_settings(entry | {"serial": attached.serial})  # adb can't discover a stand-in
        yield attached
        cli("down")


@pytest.mark.slow
@pytest.mark.timeout(2 * farms.COLD_BUILD_SECONDS)
def test_from_a_first_phone_to_a_retrained_model_in_an_app(cli, phone, tmp_path):
    require("javac")
    save_inputs()

    follow(cli, "first-phone")
    built = manifest("out")
    assert (built["checked_on"], built["tuned_tasks"]) == ("phones", built["tasks"])

    follow(cli, "int8")
    built = manifest("out")
    # Which precision is faster is this machine's affair.
    assert (built["checked_on"], built["tolerance"]) == ("phones", 0.05)
    assert built["noise"] <= 0.05

    follow(cli, "android-app")
    model = load_model("net.onnx")
    toolchain = ndk_toolchain(Target(manifest("out")["target"]["mtriple"]), tmp_path / "ndk")
    folder = shipped.unpack("out/model.aar", toolchain, model, tmp_path / "app")
    assert "threads" in shipped.run_on_phone(folder, model, phone.serial)
    assert [each.name for each in phone.files.iterdir()] == ["tvm-farm"]

    follow(cli, "retraining")
    int8, float32 = manifest("out"), manifest("float")
    assert int8["digest"] == float32["digest"] != built["digest"]
    assert (int8["checked_on"], int8["tolerance"]) == ("phones", 0.05)
    assert (float32["checked_on"], float32["tuned_tasks"]) == ("phones", float32["tasks"])

    Path("out/model.aar").unlink()
    run_workflow(tmp_path)
    assert Path("summary.md").read_text().startswith("### net passed on android, against net")
    assert Path("out/model.aar").exists() and Path("check.xml").exists()

    job = {"model": "net.onnx", "trials": 1, "max_size_mb": 25, "aar": True, "name": "scorer"}
    farms.write_settings(
        *yaml.safe_load(Path("devices.yaml").read_text())["devices"], nightly=[job]
    )
    (result,) = json.loads(cli("nightly", "--out", "night", "--json").stdout)["results"]
    assert result["aar"] == "net/android/aar/scorer.aar"
    assert [file.name for file in Path("night/net/android/aar").iterdir()] == ["scorer.aar"]


@pytest.mark.slow
def test_actionlint_accepts_the_workflow(monkeypatch):
    monkeypatch.setenv("PATH", str(paths.cache() / "actionlint/bin"), prepend=os.pathsep)
    subprocess.run([require("actionlint"), "-shellcheck=", WORKFLOW], check=True)


@pytest.mark.slow
@pytest.mark.timeout(2 * farms.COLD_BUILD_SECONDS)
def test_stock_tvm_runs_and_tunes_a_kernel_of_its_own(cli, phone, tmp_path, monkeypatch):
    cli("up", "--detach", timeout=farms.COLD_BUILD_SECONDS)
    Path("sitecustomize.py").write_text(NO_GPU_INTRINSICS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    program = "".join(blocks("tvm", "python")).replace("max_trials_global=8", "max_trials_global=2")
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert len(re.findall(r"^right, in \d+ us$", done.stdout, re.MULTILINE)) == 2, done.stderr
    records = Path("tuning/database_tuning_record.json").read_text().splitlines()
    seconds = [json.loads(line)[1][1][0] for line in records]
    assert len(seconds) == 2 and max(seconds) < 1  # MetaSchedule stores a failure as 1e10


def test_a_tvm_device_needs_the_farm_to_be_up():
    with pytest.raises(farm.FarmError, match="farm up --detach"):
        farm.tvm_device()

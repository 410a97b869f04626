"""`farm build --aar`. The stand-in NDK links for Linux, so a desktop JVM and QEMU can run it."""

import json
import os
import platform
import re
import subprocess
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import farm
from farm.builds import fingerprints
from farm.devices.named_targets import named_class
from farm.frontend.loading import load_model
from farm.host import install
from farm.ir.target import DeviceClass, Target
from farm.records import Check, Scope
from farm.store.database import open_store
from farm.toolchains.jdk import find_jdk
from farm.toolchains.ndk import ndk_toolchain
from tests.support import networks, shipped
from tests.support.ndk import make_ndk
from tests.support.shipped import ARM64, phone_class
from tests.support.tools import require

THIS_ABI = "android-arm64" if platform.machine() == "aarch64" else "android-x86_64"
WIDE = "wide (float[1,1024] x) => (float[1,1024] y) { y = MatMul (x, w) }"
PHONES = phone_class("a55", "cortex-a55", "41:d05"), phone_class("a76", "cortex-a76", "41:d0b", 3)


@pytest.fixture
def ndk(tmp_path, monkeypatch):
    require("javac")
    monkeypatch.setenv("ANDROID_NDK_HOME", str(make_ndk(tmp_path / "ndk")))
    return tmp_path / "ndk"


def save_classes(*classes):
    with open_store() as store:
        for device_class in classes:
            store.save_class(device_class, "android")


def lookup_model():
    """Two inputs and two outputs: integers, a scalar, and a name that is hard on source code."""
    text = """
    lookup (int64[3] ids, float scale) => (float[3,2] rows, int64[3] next) {
        found = Gather (table, ids)
        rows = Mul (found, scale)
        next = Add (ids, one)
    }"""
    weights = {"table": np.arange(8, dtype="f").reshape(4, 2), "one": np.array(1)}
    model = onnx.load(networks.save("lookup.onnx", text, weights))
    graph = model.graph
    graph.input[0].name = graph.node[0].input[1] = graph.node[2].input[0] = 'ids "\\\U0001f600'
    return model


def java(*arguments, **options):
    command = [require("java"), "-Xcheck:jni", "-XX:TieredStopAtLevel=1", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    return done.stdout + done.stderr


@pytest.mark.slow
def test_two_models_run_in_one_jvm_from_many_threads(ndk):
    model = load_model(networks.small_cnn("small.onnx"))
    model.sample_inputs[0].tofile("image.bin")
    model.reference_outputs[0].tofile("scores.bin")
    first = farm.build("small.onnx", "first", target=THIS_ABI, aar=True)
    second = farm.build(lookup_model(), "second", target=THIS_ABI, aar=True, name="default")
    assert (first.aar, second.aar) == (Path("first/model.aar"), Path("second/default.aar"))
    for built in (first, second):
        with zipfile.ZipFile(built.aar) as archive:
            archive.extractall(built.aar.parent)

    jars = os.pathsep.join(["first/classes.jar", "second/classes.jar"])
    folders = os.pathsep.join(str(each.absolute()) for each in Path().glob("*/jni/*"))
    program = Path(__file__).with_name("java") / "TwoModels.java"
    assert java("-cp", jars, f"-Djava.library.path={folders}", program) == "All is well.\n"
    assert "farm.model.ModelException: Can't load libmodel.so" in java("-cp", jars, program)


@pytest.mark.slow
def test_one_aar_serves_every_class_and_phones_never_seen(ndk, cli, tmp_path):
    readelf = require("llvm-readelf-19")
    save_classes(*PHONES, DeviceClass("old", "old", named_class("android-armv7").target, threads=4))
    path = networks.save("wide.onnx", WIDE, {"w": (1024, 1024)})
    result = json.loads(
        cli("build", path, "--key", "android", "--aar", "-o", "out", "--json").stdout
    )
    assert (result["aar"], result["aar_classes"]) == ("out/model.aar", ["a55", "a76", "old"])

    with zipfile.ZipFile("out/model.aar") as archive:
        libraries = [
            f"jni/{abi}/libmodel{part}.so"
            for abi in ("arm64-v8a", "armeabi-v7a")
            for part in ("", "-jni")
        ]
        others = ["AndroidManifest.xml", "classes.jar", "proguard.txt", "R.txt", "res/"]
        assert sorted(archive.namelist()) == sorted([*others, *libraries])
        archive.extractall("aar")
    manifest = ElementTree.parse("aar/AndroidManifest.xml").getroot()
    assert (manifest.tag, manifest.get("package")) == ("manifest", "farm.model")
    assert manifest[0].attrib == {"{http://schemas.android.com/apk/res/android}minSdkVersion": "23"}
    assert "-keep class farm.model.* { *; }" in Path("aar/proguard.txt").read_text()
    with zipfile.ZipFile("aar/classes.jar") as jar:
        assert "farm/model/Model.class" in jar.namelist()
        assert {jar.read(each)[6:8] for each in jar.namelist()} == {b"\x00\x34"}  # Java 8
    for library in libraries:
        elf = subprocess.check_output([readelf, "-dlW", f"aar/{library}"], text=True)
        assert {int(align, 16) % 16384 for align in re.findall(r"LOAD .* (0x\w+)\n", elf)} == {0}
        assert f"soname: [{Path(library).name}]" in elf
        needed = {name.partition(".")[0] for name in re.findall(r"Shared library: \[(.*)\]", elf)}
        # The last two are parts of glibc, which the stand-in links in place of Android's libc.
        assert needed <= {"libmodel", "libc", "libm", "libdl", "libpthread", "ld-linux"}
    assert Path("aar", libraries[0]).stat().st_size < 1.1 * path.stat().st_size

    model, toolchain = load_model(path), ndk_toolchain(Target(ARM64), ndk)
    folder = shipped.unpack("out/model.aar", toolchain, model, tmp_path / "phone")
    for cpu, code in [
        ("cortex-a76", "cortex-a76.*3 threads"),
        ("neoverse-n1", "cortex-a55.*2 threads"),
        ("cortex-a53", "generic"),
    ]:
        picked, answer = shipped.run_emulated(folder, cpu)
        assert re.search(code, picked)
        np.testing.assert_allclose(answer, model.reference_outputs[0].ravel(), atol=1e-5)


@pytest.mark.slow
def test_any_class_that_is_wrong_stops_the_aar_and_any_that_is_unchecked_is_named(ndk):
    save_classes(*PHONES)
    path = networks.save("wide.onnx", WIDE, {"w": (1024, 1024)})

    def record(phone, problem):
        library = farm.build(path, phone.id, device_class=phone.id).library
        scope = Scope(phone.id, phone.threads, install.check_install())
        finding = fingerprints.of_library(library), f"my-{phone.id}", problem
        with open_store() as store:
            store.add(Check(load_model(path).identity, scope, *finding))

    record(PHONES[0], None)
    built = farm.build(path, "out", key="android", aar=True)
    (unchecked,) = (notice for notice in built.notices if "checked this library" in notice)
    assert unchecked.startswith("For a76: No device")

    record(PHONES[1], "is off by 1")
    with pytest.raises(farm.FarmError, match=r"library is wrong\. On my-a76"):
        farm.build(path, "refused", key="android", aar=True)
    assert not list(Path("refused").glob("*"))


@pytest.mark.slow
def test_in_int8_the_baseline_shares_the_classes_weights(ndk, tmp_path):
    save_classes(*PHONES)
    text = "g (float[64,512] x) => (float[64,1024] y) { y = MatMul (x, w) }"
    path = networks.save("rows.onnx", text, {"w": (512, 1024)})
    model = load_model(path)
    Path("samples").mkdir()
    for seed in range(8):
        rows = np.random.default_rng(seed).permutation(model.sample_inputs[0])
        np.save(f"samples/{seed}.npy", rows)
    built = farm.build(path, "out", key="android", aar=True, precision="int8", calibrate="samples")

    folder = shipped.unpack(built.aar, ndk_toolchain(Target(ARM64), ndk), model, tmp_path / "phone")
    assert (folder / "libmodel.so").stat().st_size < 2 * 512 * 1024
    right = model.reference_outputs[0].ravel()
    for cpu, code in [("cortex-a76", "cortex-a76"), ("cortex-a53", "generic")]:
        picked, answer = shipped.run_emulated(folder, cpu)
        assert code in picked
        assert np.sqrt(np.mean((answer - right) ** 2)) / right.std() < 0.05


def test_an_aar_for_linux_is_refused():
    with pytest.raises(farm.InputError, match="--aar is for Android"):
        farm.build(networks.small_cnn("small.onnx"), "out", target="linux-aarch64", aar=True)


def test_a_missing_jdk_is_named_before_the_model_is_read(tmp_path, monkeypatch):
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(farm.FarmError, match=r"No javac was found\. --aar needs a JDK"):
        farm.build("absent.onnx", "out", target="android-arm64", aar=True)
    with pytest.raises(farm.FarmError, match=r"JAVA_HOME leads to .*no bin/javac"):
        find_jdk({"JAVA_HOME": str(tmp_path)})
    assert not Path("out").exists()

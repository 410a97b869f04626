"""Classes to build an AAR for, and its model library run under an emulator or on a phone."""

import subprocess
import zipfile
from pathlib import Path

import numpy as np

from farm.devices.adb_server import adb_program
from farm.devices.targets import generic_target
from farm.ir.target import DeviceClass, Target
from farm.runtime.embedded import HEADER
from farm.shipping.bundle import library_folder
from tests.support.tools import require

ARM64 = "aarch64-unknown-linux-android"
PARTS = {"cortex-a53": 0xD03, "cortex-a76": 0xD0B, "neoverse-n1": 0xD0C}
ARMV8_2 = {"asimd", "crc32", "atomics", "asimdrdm", "asimdhp", "asimddp"}


def phone_class(name, mcpu, parts, threads=2):
    target = Target(ARM64, mcpu, generic_target(ARM64, ARMV8_2).mattr)
    return DeviceClass(name, name, target, threads, facts={"parts": parts})


def unpack(aar, toolchain, model, folder):
    """Fills `folder` with the library for the toolchain's ABI, a program and the sample input."""
    folder.mkdir()
    abi = Path(library_folder(toolchain.target)).name
    with zipfile.ZipFile(aar) as archive:
        (folder / "libmodel.so").write_bytes(archive.read(f"jni/{abi}/libmodel.so"))
    model.sample_inputs[0].tofile(folder / "input.bin")
    toolchain.compile_c(
        Path(__file__).with_name("run_library.c"), folder / "run.o", f"-I{HEADER.parent}"
    )
    link = [*toolchain.cxx, "-nostdlib++", *toolchain.program_flags, str(folder / "run.o"), "-ldl"]
    toolchain.run([*link, "-o", str(folder / "run")], 600)
    return folder


def run_emulated(folder, cpu):
    """On one of QEMU's Arm CPUs. Gives the code that was picked, in words, and its answer."""
    # Before version 8.1, QEMU would show this machine's cpuinfo.
    root = folder / cpu
    (root / "proc").mkdir(parents=True)
    (root / "proc" / "cpuinfo").write_text(f"CPU part\t: {PARTS[cpu]:#x}\n")
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    emulator = require("qemu-aarch64"), "-L", root, "-cpu", cpu
    picked = _output(*emulator, "./run", "./libmodel.so", "input.bin", root / "y.bin", cwd=folder)
    return picked, np.fromfile(root / "y.bin", np.float32)


def run_on_phone(folder, model, serial):
    """Asserts that the answer is right, and says which code gave it. It leaves nothing there."""
    adb, place = (adb_program(), "-s", serial), "/data/local/tmp/tvm-farm-shipped"
    try:
        _output(*adb, "shell", f"mkdir -p {place}")
        _output(
            *adb, "push", *(folder / each for each in ("run", "libmodel.so", "input.bin")), place
        )
        command = f"cd {place} && chmod 755 run && ./run {place}/libmodel.so input.bin output.bin"
        picked = _output(*adb, "shell", command)
        _output(*adb, "pull", f"{place}/output.bin", folder)
    finally:
        _output(*adb, "shell", f"rm -rf {place}")
    found = np.fromfile(folder / "output.bin", np.float32)
    np.testing.assert_allclose(found, model.reference_outputs[0].ravel(), atol=1e-5)
    return picked


def _output(*command, cwd=None):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()

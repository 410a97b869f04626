"""Runs the model library of an AAR outside Python: under an emulator, or on a phone."""

import subprocess
import zipfile
from pathlib import Path

import numpy as np

from farm.compiler.embedded import HEADER
from farm.devices.adb_server import adb_program
from farm.shipping.bundle import library_folder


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


def run_here(folder, model, *emulator):
    """Asserts that the answer is right, and returns the description of the code that gave it."""
    (folder / "output.bin").unlink(missing_ok=True)
    picked = _output(*emulator, "./run", "./libmodel.so", "input.bin", "output.bin", cwd=folder)
    _assert_right(folder, model)
    return picked


def run_on_phone(folder, model, serial):
    """As `run_here`. It leaves nothing on the phone."""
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
    _assert_right(folder, model)
    return picked


def _output(*command, cwd=None):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def _assert_right(folder, model):
    found = np.fromfile(folder / "output.bin", np.float32)
    np.testing.assert_allclose(found, model.reference_outputs[0].ravel(), atol=1e-5)

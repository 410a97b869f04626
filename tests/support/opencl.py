"""The OpenCL devices that tests run on. Each is a CPU or a simulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from farm.backends import DRIVERS
from tests.support.tools import require, unavailable

ROOT = Path(__file__).parents[2]
INTEL = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "farm-tests/intel-opencl")


def require_pocl():
    if not Path("/etc/OpenCL/vendors/pocl.icd").exists():
        unavailable("PoCL is missing; scripts/install-test-packages installs it")


def oclgrind(log):
    """The environment for the simulator, which notes each race and stray access in `log`."""
    library = Path(require("oclgrind")).parents[1] / "lib/oclgrind/liboclgrind-rt.so"
    checks = dict.fromkeys(
        ("OCLGRIND_DATA_RACES", "OCLGRIND_CHECK_API", "OCLGRIND_UNIFORM_WRITES"), "1"
    )
    return {"FARM_OPENCL_LIBRARY": str(library), "OCLGRIND_LOG": str(log), **checks}


def with_float16():
    """The environment for Intel's runtime for CPUs, the only one here that computes in float16."""
    if not INTEL.is_dir():
        pytest.skip("Intel's OpenCL runtime is missing; it takes x86-64 and micromamba")
    vendors, newer_cxx = INTEL / "etc/OpenCL/vendors", INTEL / "lib/libstdc++.so.6"
    return {"OCL_ICD_VENDORS": str(vendors), "LD_PRELOAD": str(newer_cxx)}


def watched_driver(folder):
    """The path of watched_driver.c, built, for FARM_OPENCL_LIBRARY."""
    require_pocl()
    source, library = Path(__file__).with_name("watched_driver.c"), Path(folder, "watched.so")
    flags = [
        "-shared",
        "-fPIC",
        "-Wall",
        "-Werror",
        f"-I{DRIVERS['opencl'].folder}",
        "-Wl,--no-as-needed",
    ]
    subprocess.run([require("cc"), *flags, source, "-l:libOpenCL.so.1", "-o", library], check=True)
    return str(library.absolute())


def run_python(*arguments, **environment):
    """Gives what it prints. A driver must never share a process with pytest."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def call_apart(function, *arguments, **environment):
    """Calls a test module's function, on strings, in a process of its own."""
    code = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]](*sys.argv[3:])"
    file = function.__code__.co_filename
    return run_python("-c", code, file, function.__name__, *arguments, **environment)

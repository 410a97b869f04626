"""What a check sees of a library, and what a library does about overflow and fork."""

import os
import signal
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.backends import machine_for
from farm.devices.local import local_class
from farm.devices.named_targets import named_class
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.ir.program import Control
from farm.measure import host_model
from farm.runtime import embedded
from farm.toolchains.zig import zig_toolchain
from tests.support import networks
from tests.support.libraries import build_program
from tests.support.tools import require

TWO_STEPS = "g (float[8,32] x) => (float[8,32] y) { h = Softmax (x)  y = MatMul (h, w) }"
# Tanh hides an overflow from anyone who looks only at the output.
HIDDEN = """g (float[256,256] x) => (float[256,256] y) {
    narrow = Cast <to = 10> (x)
    product = MatMul (narrow, w)
    wide = Cast <to = 1> (product)
    y = Tanh (wide)
}"""
# Prints how far the harness's count of a spinning thread's time is behind that thread's own clock.
LAGS = """#include "harness.h"
#include <stdio.h>
static void* spin(void* unused) {
  for (volatile int forever = 1; forever;) {}
  return unused;
}
int main(void) {
  pthread_t spinner;
  clockid_t its_clock;
  pthread_create(&spinner, NULL, spin, NULL);
  pthread_getcpuclockid(spinner, &its_clock);
  for (int i = 0; i < 41; ++i) {
    nanosleep(&(struct timespec){0, 1300000}, NULL);
    const double counted = work_of_other_threads();
    printf("%f\\n", seconds_on(its_clock) - counted);
  }
}
"""


def test_the_cpu_time_of_a_running_thread_is_up_to_date():
    Path("lags.c").write_text(LAGS)
    toolchain, flags = zig_toolchain(local_class().target), embedded.ffi_headers()
    toolchain.compile_c(Path("lags.c"), Path("lags.o"), f"-I{embedded.FOLDER}", *flags)
    driver = [toolchain.cxx[0], "cc", *toolchain.cxx[2:], *toolchain.program_flags]
    toolchain.run([*driver, "lags.o", "-lpthread", "-o", "lags"], 600)
    lags = subprocess.run(["./lags"], capture_output=True, check=True, timeout=60).stdout.split()
    assert abs(np.median(list(map(float, lags)))) < 2e-4


@pytest.mark.parametrize("lost", [0, 1], ids=["in the arena", "in an output"])
def test_memory_that_a_model_never_writes_is_nan(lost):
    model = load_model(networks.save("m.onnx", TWO_STEPS, {"w": (32, 32)}))
    program = lower(model)
    steps = list(program.steps)
    steps[lost : lost + 1] = Control("goto"), steps[lost], Control("label")
    library = build_program(replace(program, steps=tuple(steps)), Path("m.so"))
    with host_model.running(library, 1, 60) as run:
        for _ in range(2):
            assert np.isnan(run(model.sample_inputs)[0]).all()


def lowered(text, target, threads):
    eye = 4 * np.eye(256, dtype="f2")
    model = load_model(networks.save("m.onnx", text, {"w": eye}))
    program = lower(model, machine_for(target, threads))
    assert not program.fails_on_overflow  # The file's own float16 may overflow.
    return build_program(replace(program, fails_on_overflow=True), Path("m.so"), target, threads)


def assert_overflow_fails(run):
    quiet = np.ones((256, 256), "f")
    for row in (0, 255):  # In each thread's share.
        loud = quiet.copy()
        loud[row, 7] = 3e4
        with pytest.raises(farm.FarmError, match="overflowed float16"):
            run([loud])
        assert np.isfinite(run([quiet])[0]).all()


def test_an_overflow_of_float16_fails_that_call():
    target = local_class().target
    if target.architecture == "x86_64" and "+f16c" not in target.mattr:
        pytest.skip("This CPU has no flag for it.")
    with host_model.running(lowered(HIDDEN, target, 2), 2, 60) as run:
        assert_overflow_fails(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cpu", "text"),
    [
        ("linux-aarch64-dotprod", "cortex-a76", HIDDEN),
        ("linux-aarch64", "cortex-a53", HIDDEN),
        ("linux-armv7", "cortex-a9", HIDDEN.replace("Tanh", "Relu")),  # It has no flag.
    ],
    ids=["fullfp16", "armv8.0", "armv7"],
)
def test_an_overflow_fails_on_emulated_arm(name, cpu, text):
    require("qemu-aarch64")
    target = named_class(name).target
    (emulator,) = (each for each in host_model.emulators(target.mtriple) if each.cpu == cpu)
    with host_model.running(lowered(text, target, 2), 2, 120, emulator=emulator) as run:
        assert_overflow_fails(run)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_fork_runs_a_model_that_another_thread_was_inside():
    text = "g (float[256,512] x) => (float[256,512] y) { y = MatMul (x, w) }"
    farm.build(networks.save("m.onnx", text, {"w": (512, 512)}), "out", threads=2)
    x, is_over = np.ones((256, 512), "f"), threading.Event()
    with farm.load("out") as model:
        right = model(x)

        def keep_running():
            while not is_over.is_set():
                model(x)

        thread = threading.Thread(target=keep_running)
        thread.start()
        try:
            for _ in range(5):
                if (child := os.fork()) == 0:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    is_right = False
                    try:
                        is_right = np.array_equal(model(x), right)
                        model.close()
                    finally:
                        os._exit(0 if is_right else 1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            is_over.set()
            thread.join()

"""Built libraries on PoCL and Oclgrind: answers, waits, leaks, the cache and the missing GPU."""

import ctypes
import os
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import farm
from farm.backends import machine_for
from farm.devices.local import local_class
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.ir.target import Gpu
from farm.link.library import build_library
from farm.link.variant import Variant
from farm.runtime import c_interface
from farm.settings import Settings
from farm.toolchains import toolchain_for
from tests.support import conformance, gpu_kernels, networks, opencl
from tests.support.agreeing import noise, parsed
from tests.support.kernels import load_library
from tests.support.opencl import call_apart

pytestmark = pytest.mark.slow

CROSSING = {
    "an operator on the CPU between two on the GPU, and an input that is an output": """
        m (float[4,24] x) => (float[4,24] y, float[4,24] a, float[4,24] same) {
            axis = Constant <value = int64 {1}> ()
            a = Sigmoid (x)  b = CumSum (a, axis)  c = Softmax (b)  y = Add (c, x)
            same = Identity (x)
        }""",
    "a concatenation that both write into": """
        m (float[64,64] x) => (float[64,128] y) {
            axis = Constant <value = int64 {1}> ()
            a = Softmax (x)  b = CumSum (x, axis)  c = Concat <axis = 1> (a, b)  y = Softmax (c)
        }""",
    "a loop whose length and branch depend on the GPU's results": """
        m (float[3,5] x) => (float[3,5] y) {
            most = Constant <value = int64 {9}> ()  go = Constant <value = bool {1}> ()
            start = Abs (x)
            y = Loop <body = body (int64 i, bool on, float[3,5] v) => (bool more, float[3,5] w) {
                limit = Constant <value = float {40}> ()
                soft = Softmax (v)  grown = Add (v, start)  w = Add (grown, soft)
                total = ReduceSum <keepdims = 0> (w)  more = Less (total, limit)
            }> (most, go, start)
        }""",
    "an output whose size depends on the data": """
        m (float[40] x) => (float[N] y) {
            zero = Constant <value = float {0}> ()
            kept = Greater (x, zero)  picked = Compress <axis = 0> (x, kept)  y = Tanh (picked)
        }""",
}


def counter(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(os.environ["FARM_OPENCL_LIBRARY"]), name).value


def assert_crossings_agree():
    target = local_class(backend="opencl").target
    for number, (name, text) in enumerate(CROSSING.items()):
        proto = parsed(text)
        program = lower(load_model(proto), machine_for(target, 1))
        run = load_library(program, Path(f"{number}.so").absolute(), target=target)
        session = onnxruntime.InferenceSession(proto.SerializeToString())
        for feed in (noise(proto, seed) for seed in range(3)):
            for actual, right in zip(run(*feed.values()), session.run(None, feed), strict=True):
                np.testing.assert_allclose(actual, right, 1e-4, 2e-5, err_msg=name, strict=True)


def test_tensors_cross_between_the_gpu_and_the_cpu(pocl, tmp_path):
    call_apart(assert_crossings_agree)
    call_apart(assert_crossings_agree, **opencl.oclgrind(tmp_path / "log"))
    assert (tmp_path / "log").read_text() == ""


def assert_conformance():
    target, cases, verdicts = local_class(backend="opencl").target, conformance.cases(), {}
    cases = [case for case in cases if "_expanded" not in case.name]
    for first in range(0, len(cases), 50):
        verdicts |= conformance.verdicts(cases[first : first + 50], Path.cwd(), target)
    wrong = [name for name, verdict in verdicts.items() if verdict == "wrong"]
    assert not wrong, wrong
    refused = {name for name, verdict in verdicts.items() if verdict != "right"}
    assert len(verdicts) > 700
    assert refused == conformance.REFUSED & verdicts.keys()


@pytest.mark.timeout(1800)
def test_onnxs_own_tests_of_operators(tmp_path):
    checks = opencl.oclgrind(tmp_path / "log")
    # The simulator turns an optimised vector of flags into 255.0, not 1.0.
    checks["OCLGRIND_BUILD_OPTIONS"] = "-cl-opt-disable"
    del checks["OCLGRIND_DATA_RACES"]  # It would take far longer, and test_kernels.py has that.
    call_apart(assert_conformance, **checks)
    assert (tmp_path / "log").read_text() == ""


def use_as_an_app(path):
    model = load_model(path)

    def check(loaded):
        np.testing.assert_allclose(
            loaded(*model.sample_inputs), model.reference_outputs[0], atol=1e-5
        )

    with farm.load("out", cache="kernels") as first, farm.load("out") as second:
        check(first)
        check(second)
        before = counter("waits"), counter("live")
        threads = [threading.Thread(target=check, args=(each,)) for each in (first, second) * 10]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert (counter("waits"), counter("live")) == (before[0] + 20, before[1])
    assert counter("live") == 0

    def compiled_on_start():
        before = counter("compiled")
        with farm.load("out", cache="kernels") as loaded:
            check(loaded)
        return counter("compiled") - before

    files = sorted(Path("kernels").iterdir())
    assert (len(files), compiled_on_start()) == (5, 0)
    files[0].write_bytes(files[0].read_bytes()[:-1] + b"?")
    files[1].write_bytes(b"")
    assert (compiled_on_start(), compiled_on_start()) == (2, 0)
    os.environ["GPU_DRIVER"] = "an update"
    assert compiled_on_start() == 5
    with farm.load("out", cache="/proc/nowhere") as loaded:
        check(loaded)


def open_on_failing_drivers(path):
    for name, said in [
        ("GPU_KERNEL_LIMIT", "its limit is 1"),
        ("GPU_REFUSES_LAUNCHES", "can't launch a kernel"),
        ("GPU_IS_FULL", "no memory left"),
    ]:
        os.environ[name] = "1"
        with pytest.raises(farm.FarmError, match=said):
            farm.load("out")
        assert counter("live") == 0
        del os.environ[name]
    with farm.load("out") as loaded:
        made = counter("live")
        loaded(*load_model(path).sample_inputs)
        assert counter("live") == made


def fill_the_cache():
    Path("full").mkdir()
    old = [Path(f"full/farm-{n:016x}.{'a1B2c3' if n == 0 else 'bin'}") for n in range(5)]
    others = [Path("full", name) for name in ("model.bin", "farm-12.bin", f"{old[1].name}.copy")]
    for age, file in enumerate(reversed(others + old), 1):
        file.touch()
        os.truncate(file, 20 << 20)
        os.utime(file, (0, time.time() - 3600 * age))
    farm.load("out", cache="full").close()
    assert [file.exists() for file in old] == [False, False, True, True, True]
    assert all(file.exists() for file in others)

    own = set(Path("full").iterdir()) - {*old, *others}
    for file in own:
        os.utime(file, (0, 0))
    os.truncate(old[-1], 64 << 20)
    os.utime(old[-1], (0, time.time() - 60))
    farm.load("out", cache="full").close()
    assert len(own) == 5 and set(Path("full").iterdir()) == {*own, *others}


def fork_during_a_run(path):
    inputs = load_model(path).sample_inputs
    with farm.load("out") as busy, farm.load("out") as idle:
        os.environ["GPU_IS_STUCK"] = "1"
        (running := threading.Thread(target=busy, args=inputs)).start()
        time.sleep(0.3)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            with pytest.raises(farm.FarmError, match="forked"):
                idle(*inputs)
            idle.close()
            os._exit(7)
        status = os.waitpid(child, 0)[1]
        del os.environ["GPU_IS_STUCK"]
        running.join()
    assert os.waitstatus_to_exitcode(status) == 7


def test_one_wait_a_pass_nothing_left_and_a_cache_by_driver(pocl, model, tmp_path):
    built = farm.build(model, "out", backend="opencl")
    assert (built.backend, built.checked) == ("opencl", True)
    call_apart(use_as_an_app, model, FARM_OPENCL_LIBRARY=opencl.watched_driver(tmp_path))


def meet_trouble(path):
    open_on_failing_drivers(path)
    fill_the_cache()
    fork_during_a_run(path)


def test_a_gpu_fails_at_open_the_cache_is_bounded_and_a_fork_is_told(pocl, model, tmp_path):
    farm.build(model, "out", backend="opencl")
    call_apart(meet_trouble, model, FARM_OPENCL_LIBRARY=opencl.watched_driver(tmp_path))


def print_backends(path):
    model = load_model(path)
    for trouble in ("GPU_KERNEL_LIMIT", "GPU_REFUSES_LAUNCHES", "GPU_IS_FULL", "NONE"):
        os.environ[trouble] = "1"
        with farm.load("out") as loaded:
            answer = loaded(*model.sample_inputs)
            np.testing.assert_allclose(answer, model.reference_outputs[0], atol=1e-5)
            print(loaded.backend)
        del os.environ[trouble]


def test_a_bundle_falls_back_to_the_baseline_and_then_to_the_cpu(pocl, model, tmp_path):
    built = farm.build(model, "out", backend="opencl", bundle=True)
    watched = {"FARM_OPENCL_LIBRARY": opencl.watched_driver(tmp_path)}
    assert call_apart(print_backends, model, **watched).split() == ["cpu"] * 3 + ["opencl"]
    assert call_apart(print_backends, model, FARM_OPENCL_LIBRARY="absent.so").split() == ["cpu"] * 4
    assert "OpenCL on the CPU" in call_apart(print_open, built.library, **watched)
    assert "with any GPU" in call_apart(print_open, built.library, GPU_KERNEL_LIMIT="32", **watched)


def short_kernel():
    """The launcher, a program's text, and the samples and tensors to call it with."""
    import tvm

    from farm.backends.opencl import peak

    module, text = gpu_kernels.launcher(), peak.program(64).text().replace("< 256;", "< 1;")
    text = tvm.runtime.tensor(np.frombuffer(text.encode() + b"\0", "u1"))
    tensors = [tvm.runtime.tensor(np.ones(each.shape, "f")) for each in peak.PARAMETERS]
    return module, text, tvm.runtime.tensor(np.zeros(2)), tensors


def time_thousands():
    module, text, samples, tensors = short_kernel()
    for _ in range(20):
        program = module["farm_compile"](text)
        for _ in range(100):
            module["farm_call"](program, 2, samples, *tensors)
        module["farm_release"](program)
    assert samples.numpy().all()
    assert counter("live") == 3  # the context and its queues


def test_trials_leave_nothing_in_the_driver(tmp_path):
    call_apart(time_thousands, FARM_OPENCL_LIBRARY=opencl.watched_driver(tmp_path))


def print_launches_and_seconds():
    module, text, samples, tensors = short_kernel()
    module["farm_call"](module["farm_compile"](text), 1, samples, *tensors)
    print(counter("launches"), samples.numpy()[-1])


def test_a_mali_is_timed_in_bursts_and_a_clock_that_runs_backwards_is_not_believed(tmp_path):
    def timed(**gpu):
        driver = opencl.watched_driver(tmp_path)
        said = call_apart(print_launches_and_seconds, FARM_OPENCL_LIBRARY=driver, **gpu)
        return tuple(map(float, said.split()))

    assert timed(GPU_NAME="Mali-G78", GPU_TICK="512") == (1 + 2 + 2 * 256, pytest.approx(2e-9))
    launches, seconds = timed(GPU_NAME="QUALCOMM Adreno(TM)", GPU_TICK="-5")
    assert launches == 1 + 2 and 0 < seconds < 60


def look_up_out_of_range():
    with farm.load("out") as loaded:
        with pytest.raises(farm.FarmError, match="outside its 4 entries"):
            loaded([0, 4, 1])
        assert loaded([0, -1, 1]).tolist() == [[0, 1], [6, 7], [2, 3]]


def test_an_index_out_of_range_is_refused(pocl):
    text = "lookup (int64[3] ids) => (float[3,2] rows) { rows = Gather (table, ids) }"
    path = networks.save("m.onnx", text, {"table": np.arange(8, dtype="f").reshape(4, 2)})
    farm.build(path, "out", backend="opencl")
    call_apart(look_up_out_of_range)


def print_open(library):
    loaded, handle = c_interface.open_library(Path(library)), ctypes.c_void_p()
    status = loaded.farm_open(0, ctypes.byref(handle))
    print(status, (loaded.farm_error() if status else loaded.farm_target(handle)).decode())


def test_the_cpus_code_is_picked_before_that_for_another_gpu(model, tmp_path):
    cpu, loaded = local_class().target, load_model(str(model))
    targets = replace(cpu, gpu=Gpu("A", "", "1")), cpu
    variants = [Variant(lower(loaded, machine_for(t, 1)), {}, t, 1) for t in targets]
    build_library(variants, toolchain_for(cpu, Settings()), tmp_path / "mixed.so")
    driver = {"FARM_OPENCL_LIBRARY": opencl.watched_driver(tmp_path), "GPU_VERSION": ""}
    on_a, on_b = (call_apart(print_open, "mixed.so", **driver, GPU_NAME=name) for name in "AB")
    assert "with A" in on_a and on_b.startswith("0 ") and "with A" not in on_b


def test_the_code_for_this_gpu_is_picked_and_none_is_an_error(model, tmp_path):
    cpu, loaded = local_class().target, load_model(str(model))
    gpus = Gpu("A", "", "1"), Gpu("B", "", "1"), Gpu("B", "", "2"), Gpu()
    gpus += tuple(Gpu("Mali", f"OpenCL 3.0 v1.{each}-01eac0", "3.0") for each in ("r32p1", "r44p0"))
    targets = [replace(cpu, gpu=gpu) for gpu in gpus]
    variants = [Variant(lower(loaded, machine_for(t, 1)), {}, t, 1) for t in targets]
    build_library(variants, toolchain_for(cpu, Settings()), tmp_path / "all.so")

    def opened(library, **gpu):
        return call_apart(print_open, "all.so", FARM_OPENCL_LIBRARY=library, **gpu).strip()

    driver = opencl.watched_driver(tmp_path)
    assert opened(driver, GPU_NAME="B", GPU_VERSION="", GPU_DRIVER="2").endswith(
        "with B (driver 2)"
    )
    for release in ("r32p1", "r44p0"):
        version = f"OpenCL 3.0 v1.{release}-01eac0"
        picked = opened(driver, GPU_NAME="Mali", GPU_VERSION=version, GPU_DRIVER="3.0")
        assert picked.endswith(f"with Mali (driver {release})")
    assert opened(driver, GPU_NAME="B", GPU_DRIVER="3").endswith("with B (driver 1)")
    assert opened(driver, GPU_NAME="C").endswith("with any GPU")
    assert opened("absent.so") == "5 No OpenCL driver was found: absent.so doesn't load."
    assert opened("libm.so.6") == "5 No OpenCL driver was found: libm.so.6 lacks OpenCL 1.2."

"""farm_api.h, called in this process on a library with two shapes."""

import contextlib
import ctypes
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from farm.devices.local import local_class
from farm.errors import FarmError, InputError
from farm.ir.target import Target
from farm.networks.network import TensorSpec
from farm.runtime.c_interface import Tensor, check, open_library
from farm.runtime.embedded import HEADER
from farm.toolchains.zig import zig_toolchain
from tests.support import networks
from tests.support.farms import wait_for
from tests.support.libraries import build_at_shapes
from tests.support.tools import require

# It is large enough for its loops to be shared among threads.
NETWORK = """
g (float[1,8,34,width] image, int64[2] ids) => (float[1,16,32,w] features, float[2,4] rows) {
    features = Conv (image, filters)
    rows = Gather (table, ids)
}"""
SHAPES = [{"image": (1, 8, 34, width)} for width in (34, 66)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    source = networks.save(folder / "m.onnx", NETWORK, {"filters": (16, 8, 3, 3), "table": (9, 4)})
    models = build_at_shapes(source, SHAPES, local_class().target, folder / "libwide.so", "wide")
    return open_library(folder / "libwide.so"), models


@pytest.fixture
def library(built):
    return built[0]


@pytest.fixture
def model(built):
    return built[1][0]


@contextlib.contextmanager
def opened(library, threads=1):
    handle = ctypes.c_void_p()
    check(library, library.farm_open(threads, ctypes.byref(handle)))
    try:
        yield handle
    finally:
        library.farm_close(handle)


def run(library, handle, inputs, outputs):
    """Each is an array, or a Tensor. Returns what the library says of the outputs."""
    given, wanted = (
        (Tensor * len(items))(*(i if isinstance(i, Tensor) else Tensor.over(i) for i in items))
        for items in (inputs, outputs)
    )
    check(library, library.farm_run(handle, given, len(given), wanted, len(wanted)))
    return [tensor.spec for tensor in wanted]


def blank_outputs(model):
    return [np.full_like(array, np.nan) for array in model.reference_outputs]


def assert_right(library, handle, model, inputs=None, outputs=None):
    outputs = outputs or blank_outputs(model)
    run(library, handle, inputs or model.sample_inputs, outputs)
    for found, expected in zip(outputs, model.reference_outputs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def placed(array, offset):
    """A copy that starts `offset` bytes after a cache line does."""
    room = np.zeros(array.nbytes + 128, np.uint8)
    start = -room.ctypes.data % 64 + offset
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_it_describes_each_shape(built):
    library, models = built
    info = library.farm_info().contents
    assert (info.version, info.input_count, info.output_count, info.signature_count) == (1, 2, 2, 2)
    for signature, model in zip(info.signatures[:2], models, strict=True):
        tensors = [*signature.inputs[:2], *signature.outputs[:2]]
        assert [tensor.spec for tensor in tensors] == [*model.inputs, *model.outputs]
        arrays = [*model.sample_inputs, *model.reference_outputs]
        assert [tensor.bytes for tensor in tensors] == [array.nbytes for array in arrays]


def test_it_goes_by_the_shape_and_reports_that_of_each_output(built):
    library, (narrow, wide) = built
    with opened(library, 2) as handle:
        for model in (wide, narrow, wide):
            assert_right(library, handle, model)
        roomy = [np.zeros(1 << 20, np.uint8) for _ in range(2)]
        features, _ = run(library, handle, narrow.sample_inputs, roomy)
    assert features == TensorSpec("", (1, 16, 32, 32), "float32")
    assert not roomy[0][narrow.reference_outputs[0].nbytes :].any()


def test_bad_buffers_are_refused_and_nothing_is_written(library, model):
    (image, ids), (features, rows) = model.sample_inputs, blank_outputs(model)
    short, absent, deep = (Tensor.over(image) for _ in range(3))
    short.bytes, absent.data, deep.rank = image.nbytes - 1, None, 1000
    other = np.zeros((1, 8, 34, 50), "f")
    listed = "image=1x8x34x34 ids=2, or image=1x8x34x66 ids=2"
    with opened(library) as handle:
        for inputs, outputs, message in [
            ([image], [features, rows], "has 2 inputs and 2 outputs, not 1 and 2"),
            ([image, ids], [features], "has 2 inputs and 2 outputs, not 2 and 1"),
            ([image, ids.astype("i4")], [features, rows], "ids must be int64, not int32"),
            ([other, ids], [features, rows], f"for image=1x8x34x50 ids=2. It takes {listed}."),
            ([deep, ids], [features, rows], f"It takes {listed}."),
            ([short, ids], [features, rows], "image needs 36992 bytes, but its buffer has 36991"),
            ([absent, ids], [features, rows], "image needs 36992 bytes, but its buffer has 0"),
            ([image, ids], [features, rows[0]], "rows needs 32 bytes, but its buffer has 16"),
            ([image, ids], [features, features], "outputs features and rows overlap"),
        ]:
            with pytest.raises(InputError, match=message):
                run(library, handle, inputs, outputs)
        assert np.isnan(features).all() and np.isnan(rows).all()
        assert_right(library, handle, model)
    with pytest.raises(InputError, match="isn't open"):
        run(library, None, [image, ids], [features, rows])


def test_it_runs_again_after_a_kernel_refused_the_data(library, model):
    with opened(library, 2) as handle:
        with pytest.raises(FarmError, match="outside its 9 entries"):
            run(library, handle, [model.sample_inputs[0], np.array([0, 9])], blank_outputs(model))
        assert_right(library, handle, model)


@pytest.mark.parametrize("offset", [0, 8])
def test_buffers_may_be_unaligned_and_an_output_may_reuse_an_input(library, model, offset):
    image, ids = (placed(array, offset) for array in model.sample_inputs)
    features, rows = (placed(array, offset) for array in blank_outputs(model))
    with opened(library, 2) as handle:
        assert_right(library, handle, model, [image, ids], [features, rows])
        shared = features.reshape(-1)[: image.size].reshape(image.shape)
        shared[...] = image
        assert_right(library, handle, model, [shared, ids], [features, rows])


def test_the_thread_count_is_a_parameter(library, model, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "7")
    for asked, threads in [(1, 1), (3, 3), (0, 2)]:  # It was built for two.
        before = thread_ids()
        with opened(library, asked) as handle:
            assert_right(library, handle, model)
            workers = thread_ids() - before
            assert (library.farm_threads(handle), len(workers)) == (threads, threads - 1)
        wait_for(lambda workers=workers: not workers & thread_ids())
    for bad in (-1, 257):
        with pytest.raises(InputError, match=f"from 0 to 256, not {bad}"), opened(library, bad):
            pass


def test_many_callers_share_one_pool_and_keep_their_affinity(built):
    library, models = built
    cores = sorted(os.sched_getaffinity(0))

    def call(number):
        allowed = {cores[number % len(cores)]} if number % 3 else set(cores)
        os.sched_setaffinity(0, allowed)
        assert_right(library, handle, models[number % 2])
        assert os.sched_getaffinity(0) == allowed
        return threading.get_native_id()

    with opened(library, 2) as handle, ThreadPoolExecutor(6) as pool:
        before = thread_ids()
        callers = set(pool.map(call, range(60)))
        assert len(callers) > 1
        assert thread_ids() - before <= {thread.native_id for thread in threading.enumerate()}
    assert sorted(os.sched_getaffinity(0)) == cores


def test_models_on_one_library_open_run_and_close_at_once(built):
    library, models = built

    def use(number):
        with opened(library, 1 + number % 3) as handle:
            assert_right(library, handle, models[number % 2])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(40)))


def test_closing_gives_the_memory_back(library, model):
    def mapped_after(rounds):
        for _ in range(rounds):
            with opened(library, 2) as handle:
                run(library, handle, model.sample_inputs, outputs)
        return psutil.Process().memory_info().vms

    outputs = blank_outputs(model)
    settled = mapped_after(5)
    assert mapped_after(200) - settled < 200 * 4096


def test_idle_workers_sleep(library, model):
    before = thread_ids()
    with opened(library, 2) as handle:
        (worker,) = thread_ids() - before
        task = Path(f"/proc/self/task/{worker}")

        def nanoseconds_on_a_core():
            return time.clock_gettime_ns(~worker << 3 | 6)  # Linux's clock for that thread

        assert_right(library, handle, model)
        at_return = nanoseconds_on_a_core()
        wait_for(lambda: "State:\tS" in (task / "status").read_text(), seconds=10)
        asleep = nanoseconds_on_a_core()
        assert asleep - at_return < 10_000_000
        time.sleep(0.1)
        assert nanoseconds_on_a_core() == asleep
        assert_right(library, handle, model)


def test_two_libraries_keep_to_their_own_models(library, model):
    (cnn,) = build_at_shapes(
        networks.small_cnn("cnn.onnx"), [{}], local_class().target, Path("libcnn.so"), "cnn"
    )
    other = open_library(Path("libcnn.so"))
    with opened(library, 2) as first, opened(other, 2) as second:
        for _ in range(2):
            assert_right(library, first, model)
            assert_right(other, second, cnn)
    assert hasattr(other, "cnn_run") and not hasattr(other, "wide_run")


OPEN_AND_RUN = r"""
#include <stdio.h>
#include <stdlib.h>
#include "farm_api.h"

int main(void) {
  FarmTensor input = farm_info()->signatures[0].inputs[0];
  FarmTensor output = farm_info()->signatures[0].outputs[0];
  input.data = calloc(input.bytes, 1);
  output.data = malloc(output.bytes);
  FarmModel* model;
  FarmStatus status = farm_open(2, &model);
  if (status == FARM_OK) status = farm_run(model, &input, 1, &output, 1);
  puts(farm_error());
  return status;
}"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "emulator", "able", "older", "lacking"),
    [
        (Target("x86_64-unknown-linux-gnu", "haswell"), "x86_64", "Haswell", "Nehalem", "avx2"),
        (
            Target("aarch64-unknown-linux-gnu", "cortex-a76"),
            "aarch64",
            "max",
            "cortex-a53",
            "dotprod",
        ),
    ],
    ids=["x86_64", "aarch64"],
)
def test_an_older_cpu_gets_an_error(target, emulator, able, older, lacking):
    qemu = [require(f"qemu-{emulator}"), "-L", f"/usr/{emulator}-linux-gnu"]
    build_at_shapes(networks.small_cnn("cnn.onnx"), [{}], target, Path("libcnn.so"), "cnn")
    Path("main.c").write_text(OPEN_AND_RUN)
    toolchain = zig_toolchain(target)
    toolchain.compile_c(Path("main.c"), Path("main.o"), f"-I{HEADER.parent}")
    driver = [toolchain.cxx[0], "cc", *toolchain.cxx[2:], *toolchain.program_flags]
    toolchain.run([*driver, "main.o", "-L.", "-lcnn", "-Wl,-rpath,$ORIGIN", "-o", "main"], 600)

    def on(cpu):
        command = [*qemu, "-cpu", cpu, "./main"]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert on(able).returncode == 0
    refused = on(older)
    assert refused.returncode == 2, refused.stderr  # FARM_UNSUPPORTED_CPU
    assert refused.stdout.startswith("This CPU lacks") and f" {lacking}," in refused.stdout

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.frontend.loading import load_model
from farm.ir.target import Target
from farm.shipping import bundle
from farm.toolchains.zig import zig_toolchain
from tests.support import farms, networks
from tests.support.precision import save_samples
from tests.support.tools import require

# Two inputs and outputs, integers among them, a function of libm, and a name that C++ must escape.
# It is large enough to start the thread pool.
NETWORK = r"""
g (float[1,3,66,66] image, int64[4] ids) => (float[1,8,64,64] "a \"b\"", int64[4] twice) {
    c = Conv (image, w)
    p = Sigmoid (c)
    "a \"b\"" = Pow (p, p)
    twice = Add (ids, ids)
}"""
STRICT = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"


def run(*command, status=0, timeout=800, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("triple", "abi"),
    [
        ("aarch64-unknown-linux-android", "arm64-v8a"),
        ("armv7-unknown-linux-androideabi", "armeabi-v7a"),
    ],
)
def test_an_android_bundle_is_laid_out_as_jnilibs_and_holds_the_model_once(triple, abi):
    Path("built.so").write_text("model")
    model = load_model(str(networks.small_cnn("m.onnx")))
    for name in ("model", "ocr"):
        bundle.write_bundle(Path(name), Path("built.so"), model, Target(triple), name)
        files = [path for path in Path(name).rglob("*.so") if not path.is_symlink()]
        assert files == [Path(f"{name}/jniLibs/{abi}/lib{name}.so")]
        assert Path(name, "model.so").read_text() == "model"
        headers = {path.name for path in Path(name, "include").iterdir()}
        assert headers == {"farm_api.h", "farm_model.h", f"{name}_api.h"}
        assert Path(name, "licenses/apache-tvm/LICENSE").is_file()


@pytest.mark.slow
@pytest.mark.timeout(2400)  # A cold cache has Zig compile its C++ library.
@pytest.mark.parametrize("key", ["local", "arm64"])
def test_the_example_builds_and_runs_with_no_python(key):
    cmake = require("cmake")
    farms.write_settings(farms.HERE, farms.emulated_board())
    networks.save("m.onnx", NETWORK, {"w": (8, 3, 3, 3)})
    farm.build("m.onnx", "bundle", key=key, threads=2, bundle=True)

    if key == "local":  # the system's compiler
        environment, emulator = {"CXX": require("g++")}, []
    else:
        zig = zig_toolchain(Target("aarch64-unknown-linux-gnu"))
        environment = {"CXX": shlex.join([*zig.cxx, *zig.program_flags]), **dict(zig.environment)}
        emulator = [require("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"]
    options = {"cwd": "bundle", "env": {**os.environ, **environment}}
    run(cmake, "-S", "example", "-B", "build", "-DCMAKE_SYSTEM_NAME=Linux", STRICT, **options)
    run(cmake, "--build", "build", **options)

    # Moved, as to a device, and with no environment at all.
    shutil.move("bundle", "device")
    example = [*emulator, "build/example", "lib/libmodel.so", "example/data"]
    options = {"cwd": "device", "env": {}}
    printed = run(*example, **options)
    assert 'a "b": right' in printed
    assert "twice: right" in printed
    data = Path("device/example/data")
    expected = load_model("m.onnx").reference_outputs[0]
    np.testing.assert_allclose(np.fromfile(data / "output0.bin", "f"), expected.ravel(), atol=1e-5)

    (expected + 0.01).tofile(data / "expected0.bin")
    assert "WRONG" in run(*example, status=1, **options)
    assert "none.so" in run(*example[:-2], "lib/none.so", "example/data", status=1, **options)
    (data / "input1.bin").write_bytes(b"short")
    assert "32 bytes of ids" in run(*example, status=1, **options)


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_the_example_of_a_lowered_model_goes_by_the_tolerance():
    cmake, model = require("cmake"), networks.small_cnn("m.onnx")
    samples = save_samples(Path("samples"), (1, 3, 24, 24))
    built = farm.build(model, "bundle", bundle=True, precision="int8", calibrate=samples)
    assert built.precision == "int8"
    options = {"cwd": "bundle", "env": {**os.environ, "CXX": require("g++")}}
    run(cmake, "-S", "example", "-B", "build", **options)
    run(cmake, "--build", "build", **options)
    example, data = (
        ["build/example", "lib/libmodel.so", "example/data"],
        Path("bundle/example/data"),
    )
    assert "scores: right" in run(*example, **options)

    (data / "slack0.bin").unlink()
    (float32,) = load_model(str(model)).reference_outputs
    float32.tofile(data / "expected0.bin")
    assert "scores: right" in run(*example, **options)
    (float32 + 0.1 * float32.std()).tofile(data / "expected0.bin")
    assert "WRONG" in run(*example, status=1, **options)

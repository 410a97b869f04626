"""Programs that users write against bundles."""

import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import farm
from farm.frontend.loading import load_model
from farm.ir.target import Target
from farm.toolchains.zig import zig_toolchain
from tests.shipping.test_bundle import STRICT, run
from tests.support import farms, networks
from tests.support.tools import require

# A cold cache has to compile the agent, and Zig its C++ library.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

MANUAL = Path(farm.__file__).parents[1] / "docs" / "shipping.md"
CLASSIFIER = """
g (float[1,3,224,224] image) => (float[1,1000] scores) {
    features = Conv <strides = [4,4]> (image, filters)
    pooled = GlobalAveragePool (features)
    flat = Flatten (pooled)
    scores = Gemm <transB = 1> (flat, classes)
}"""
OCR = """
g (float[1,3,48,width] x) => (float[1,16,12,steps] letters) {
    features = Conv <strides = [4,4], pads = [1,1,1,1]> (x, filters)
    letters = Tanh (features)
}"""


def code_blocks(heading):
    section = MANUAL.read_text().split(f" {heading}\n")[1].split("\n##")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def last_value(model, shape):
    session = onnxruntime.InferenceSession(model)
    feed = {session.get_inputs()[0].name: np.full(shape, 0.5, "f")}
    return pytest.approx(session.run(None, feed)[0].ravel()[-1], abs=1e-5)


def test_the_manuals_program_runs_two_models_from_two_threads_on_an_emulated_board():
    require("cmake")
    farms.write_settings(farms.emulated_board(key="rpi5"))
    networks.save("classifier.onnx", CLASSIFIER, {"filters": (16, 3, 4, 4), "classes": (1000, 16)})
    networks.save("ocr.onnx", OCR, {"filters": (16, 3, 3, 3)})
    build_models, lists, program, build_and_run = code_blocks("Several models in one program")
    Path("CMakeLists.txt").write_text(lists)
    Path("main.cc").write_text(program)
    (compiler,) = re.findall(r"^export CXX=.*", MANUAL.read_text(), re.MULTILINE)
    script = [
        f'farm() {{ {shlex.quote(sys.executable)} -m farm "$@"; }}',
        compiler.replace("PATH_TO_FARM/.venv/bin", str(Path(sys.executable).parent)),
        build_models,
        build_and_run,
    ]
    zig_cache = dict(zig_toolchain(Target("aarch64-unknown-linux-gnu")).environment)
    environment = {**os.environ, **zig_cache, "CXXFLAGS": "-Wall -Wextra -Werror"}
    printed = run("bash", "-ec", "\n".join(script), env=environment, timeout=2000)

    found = re.findall(r"^(classifier|ocr at \d+): (-?[\d.]+)$", printed, re.MULTILINE)
    assert {title: float(value) for title, value in found} == {
        "classifier": last_value("classifier.onnx", (1, 3, 224, 224)),
        **{f"ocr at {w}": last_value("ocr.onnx", (1, 3, 48, w)) for w in (160, 320, 640)},
    }
    for name in ("classifier", "ocr"):
        library = f"{name}/lib/lib{name}.so"
        described = run(require("readelf"), "--dynamic", "--sections", library)
        assert f"soname: [lib{name}.so]" in described
        assert ".symtab" not in described and ".debug" not in described


def build_app(language, bundle, target, source):
    main = "main.c" if language == "C" else "main.cc"
    Path(main).write_text(source)
    Path("CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.16)\nproject(app {language})\n"
        f"add_subdirectory({bundle}/example model EXCLUDE_FROM_ALL)\n"
        f"add_executable(app {main})\ntarget_link_libraries(app PRIVATE {target})\n"
    )
    strict = STRICT, "-DCMAKE_C_FLAGS=-std=c99 -pedantic -Wall -Wextra -Werror"
    run(require("cmake"), "-S", ".", "-B", "build", *strict)
    run(require("cmake"), "--build", "build")


def test_a_project_in_plain_c_links_a_bundle():
    farm.build(networks.small_cnn("m.onnx"), "cnn", bundle=True, name="cnn")
    source = """
    #include <cnn_api.h>
    #include <stdio.h>
    int main(void) { return puts(cnn_info()->signatures[0].outputs[0].name) < 0; }
    """
    build_app("C", "cnn", "cnn", source)
    assert run("build/app") == "scores\n"


ON_THE_CLASS = r"""
#include <farm_model.h>
#include <fstream>

int main() {
  const farm::Model model("first/lib/libmodel.so");
  std::vector<float> input(3 * 24 * 24, 0.5f), output(10);
  model.Run({farm::Tensor(input, {1, 3, 24, 24})}, {farm::Tensor(output)});
  std::ofstream("y.bin", std::ios::binary).write(reinterpret_cast<char*>(output.data()), 40);
  return model.threads() != 2 || model.backend() != "cpu";
}"""


def test_a_bundle_with_no_name_is_the_target_farm_model():
    farm.build(networks.small_cnn("first.onnx"), "first", bundle=True, threads=2)
    build_app("CXX", "first", "farm::model", ON_THE_CLASS)
    run("build/app")
    model = load_model("first.onnx", inputs={"data": np.full((1, 3, 24, 24), 0.5, "f")})
    expected = model.reference_outputs[0].ravel()
    np.testing.assert_allclose(np.fromfile("y.bin", "f"), expected, atol=1e-5)

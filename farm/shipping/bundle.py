"""All that an app needs: the library under its name, headers, CMake targets and an example."""

import importlib.metadata
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from farm.agent.runtime import Progress, build_runtime, include_dirs
from farm.compiler import accuracy
from farm.compiler.embedded import string_literal
from farm.models.model import Array, Model, TensorSpec
from farm.precision.mixed import MixedModel
from farm.shipping.names import DEFAULT_NAME, write_headers
from farm.target import Target
from farm.toolchains import Toolchain
from farm.toolchains.elf import cpu_family

_EXAMPLE = Path(__file__).with_name("example")
_UNNAMED = Path(__file__).with_name("unnamed")
_ANDROID_ABIS = {"aarch64": "arm64-v8a", "armv7": "armeabi-v7a", "x86_64": "x86_64", "i686": "x86"}
_DLPACK_CODES = {"f": "kDLFloat", "i": "kDLInt", "u": "kDLUInt", "b": "kDLBool"}


def library_folder(target: Target) -> str:
    return f"jniLibs/{_ANDROID_ABIS[cpu_family(target)]}" if target.is_android else "lib"


def write_bundle(
    root: Path,
    library: Path,
    model: Model,
    toolchain: Toolchain,
    threads: int,
    name: str = DEFAULT_NAME,
    progress: Progress | None = None,
) -> None:
    """`library` must have been built under `name`, which gives it its SONAME and symbols."""
    target = toolchain.target
    (root / library_folder(target)).mkdir(parents=True)
    # Android installs only files that are named lib*.so.
    shutil.copy(library, root / library_folder(target) / f"lib{name}.so")
    write_headers(root / "include", name)
    _copy_licences(root / "licenses")
    _write_data(root / "example" / "data", model)
    shutil.copyfile(_EXAMPLE / "main.cc", root / "example" / "main.cc")

    # An app that uses the default name may well have a target of its own called "model".
    library_target = "farm::model" if name == DEFAULT_NAME else name
    example_target = "example" if name == DEFAULT_NAME else f"{name}_example"
    text = (_EXAMPLE / "CMakeLists.txt.in").read_text().replace("@NAME@", name)
    text = text.replace("@TARGET@", library_target).replace("@EXAMPLE@", example_target)
    (root / "example" / "CMakeLists.txt").write_text(text)
    if name == DEFAULT_NAME:
        _add_tvm_runtime(root, build_runtime(toolchain, progress), model, target, threads)


def _add_tvm_runtime(root: Path, runtime: Path, model: Model, target: Target, threads: int) -> None:
    """What only the bundle with the default name has: TVM's runtime, and the class `Model`."""
    shutil.copy(runtime, root / library_folder(target))
    _copy_headers(root / "include")
    example = root / "example"
    for source in ("model.h", "model.cc"):
        shutil.copyfile(_UNNAMED / source, example / source)
    (example / "model_info.h").write_text(_model_info(model, threads))
    with (example / "CMakeLists.txt").open("a") as lists:
        lists.write((_UNNAMED / "targets.cmake").read_text())


def _write_data(folder: Path, model: Model) -> None:
    folder.mkdir(parents=True)
    for index, array in enumerate(model.sample_inputs):
        array.tofile(folder / f"input{index}.bin")
    for index, (array, slack) in enumerate(_expected(model)):
        array.tofile(folder / f"expected{index}.bin")
        slack.astype(np.float32).tofile(folder / f"slack{index}.bin")
    tolerance = model.mix.tolerance if isinstance(model, MixedModel) else 0
    (folder / "tolerance.txt").write_text(f"{tolerance}\n")


def _expected(model: Model) -> list[tuple[Array, Array]]:
    """Each output for the sample, and how far from each of its values a right one may be."""
    if isinstance(model, MixedModel):
        return [(array, np.full(array.shape, slack)) for array, slack in model.example()]
    limits = accuracy.expected_of(model.sample, accuracy.model_limit(model))
    pairs = zip(model.reference_outputs, limits, strict=True)
    return [(array, right.slack_around(array)) for array, right in pairs]


def _copy_headers(destination: Path) -> None:
    """The runtime's own, without the compiler's, which lie beside them."""
    for folder in include_dirs():
        for part in ("dlpack", "tvm/ffi", "tvm/runtime", "tvm/support"):
            if (folder / part).is_dir():
                shutil.copytree(folder / part, destination / part, dirs_exist_ok=True)


def _copy_licences(destination: Path) -> None:
    for name in ("apache-tvm", "apache-tvm-ffi"):
        (destination / name).mkdir(parents=True)
        for file in importlib.metadata.files(name) or ():
            if file.parts[0].endswith(".dist-info") and file.name in ("LICENSE", "NOTICE"):
                shutil.copy(file.locate(), destination / name)


def _model_info(model: Model, threads: int) -> str:
    return (
        "// Written by farm build: the model's inputs and outputs, in order.\n"
        '#pragma once\n#include "model.h"\n\n'
        f"inline constexpr int kThreads = {threads};\n"
        f"inline const std::vector<TensorInfo> kInputs = {_tensor_list(model.inputs)};\n"
        f"inline const std::vector<TensorInfo> kOutputs = {_tensor_list(model.outputs)};\n"
    )


def _tensor_list(specs: Sequence[TensorSpec]) -> str:
    rows = []
    for spec in specs:
        dtype = np.dtype(spec.dtype)
        element = f"{{{_DLPACK_CODES[dtype.kind]}, {8 * dtype.itemsize}, 1}}"
        shape = ", ".join(map(str, spec.shape))
        rows.append(f"    {{{string_literal(spec.name)}, {element}, {{{shape}}}}},\n")
    return f"{{\n{''.join(rows)}}}"

"""All that an app needs beside model.so: TVM's runtime, its headers and an example."""

import importlib.metadata
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from farm.agent.runtime import include_dirs
from farm.compiler import accuracy
from farm.errors import InputError
from farm.models.model import Array, Model, TensorSpec
from farm.precision.mixed import MixedModel
from farm.target import Target
from farm.toolchains.elf import cpu_family

_EXAMPLE = Path(__file__).with_name("example")
_ANDROID_ABIS = {"aarch64": "arm64-v8a", "armv7": "armeabi-v7a", "x86_64": "x86_64", "i686": "x86"}
_DLPACK_CODES = {"f": "kDLFloat", "i": "kDLInt", "u": "kDLUInt", "b": "kDLBool"}


def library_folder(target: Target) -> str:
    return f"jniLibs/{_ANDROID_ABIS[cpu_family(target)]}" if target.is_android else "lib"


def write_bundle(library: Path, runtime: Path, model: Model, target: Target, threads: int) -> None:
    """Into the folder of `library`."""
    root = library.parent
    libraries = root / library_folder(target)
    libraries.mkdir(parents=True)
    shutil.copy(runtime, libraries)
    # Android installs only files that are named lib*.so.
    shutil.copy(library, libraries / "libmodel.so")
    _copy_headers(root / "include")
    _copy_licences(root / "licenses")

    example = root / "example"
    shutil.copytree(_EXAMPLE, example, copy_function=shutil.copyfile)
    (example / "model_info.h").write_text(_model_info(model, threads))
    (example / "data").mkdir()
    for index, array in enumerate(model.sample_inputs):
        array.tofile(example / "data" / f"input{index}.bin")
    for index, (array, slack) in enumerate(_expected(model)):
        array.tofile(example / "data" / f"expected{index}.bin")
        slack.astype(np.float32).tofile(example / "data" / f"slack{index}.bin")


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
    tolerance = model.mix.tolerance if isinstance(model, MixedModel) else 0
    return (
        "// Written by farm build: the model's inputs and outputs, in order.\n"
        '#pragma once\n#include "model.h"\n\n'
        f"inline constexpr int kThreads = {threads};\n"
        f"inline constexpr double kTolerance = {tolerance};  // 0 unless farm lowered precision\n"
        f"inline const std::vector<TensorInfo> kInputs = {_tensor_list(model.inputs)};\n"
        f"inline const std::vector<TensorInfo> kOutputs = {_tensor_list(model.outputs)};\n"
    )


def _tensor_list(specs: Sequence[TensorSpec]) -> str:
    rows = []
    for spec in specs:
        dtype = np.dtype(spec.dtype)
        if dtype.kind not in _DLPACK_CODES:
            raise InputError(f"The example can't handle {spec.dtype}. Build without --bundle.")
        element = f"{{{_DLPACK_CODES[dtype.kind]}, {8 * dtype.itemsize}, 1}}"
        shape = ", ".join(map(str, spec.shape))
        rows.append(f"    {{{_string_literal(spec.name)}, {element}, {{{shape}}}}},\n")
    return f"{{\n{''.join(rows)}}}"


def _string_literal(text: str) -> str:
    plain = (
        chr(b) if chr(b) not in '"\\?' and 32 <= b < 127 else f"\\{b:03o}" for b in text.encode()
    )
    return f'"{"".join(plain)}"'

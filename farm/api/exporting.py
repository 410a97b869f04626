"""Writes a quantised ONNX file for an NPU or for ONNX Runtime. It needs no device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from farm.errors import InputError
from farm.exporting.targets import target_named
from farm.frontend.loading import model_file
from farm.host import cores, files
from farm.planning import precision_options
from farm.planning.exports import calibration_folder, exporter_for
from farm.planning.loading import load
from farm.planning.options import DEFAULTS, ModelOptions, takes_model_options
from farm.precision.summary import Summary
from farm.report.words import plural
from farm.sources.locating import ModelSource


@dataclass(frozen=True)
class QuantisedFile(Summary):
    """What `export` wrote. Its quantisation error is simulated on the host's CPU."""

    model: str
    target: str
    path: Path
    file_bytes: int
    notices: tuple[str, ...]


@takes_model_options
def export(
    model: ModelSource, output: str | Path, *, target: str, **options: Unpack[ModelOptions]
) -> QuantisedFile:
    """Writes the model to `output` as the `target` takes it: "qnn", "vitis" or "onnxruntime"."""
    path = Path(output).expanduser()
    _check(model, path, target, options)
    loaded = load(model, options | {"precision": "int8"})
    exporter = exporter_for(loaded, target, options)
    with cores.working():
        exported = exporter.within(options["tolerance"])
    with files.staged(path.parent) as scratch:
        (scratch / path.name).write_bytes(exported.data)
    notices = (*loaded.notices, *exporter.samples.notices, *_remarks(target, exported.summary))
    return QuantisedFile(
        loaded.identity.name, target, path, len(exported.data), notices, **vars(exported.summary)
    )


def _check(model: ModelSource, path: Path, target: str, options: ModelOptions) -> None:
    """Finds mistakes before any work is done."""
    target_named(target)
    calibration_folder(target, options)
    if options["precision"] not in (None, "int8") or options["backend"] != DEFAULTS["backend"]:
        raise InputError("--for decides the file's form. Leave out --precision and --backend.")
    precision_options.check_options(options | {"precision": "int8"})
    if path.is_dir():
        raise InputError(f"--output is a file, like model.onnx, and {path} is a folder.")
    files.check_folder(path.parent)
    if path.exists() and path.samefile(model_file(model, options["random_weights"])):
        raise InputError(f"--output would replace the model itself, {path}. Give another name.")


def _remarks(target: str, summary: Summary) -> list[str]:
    found = []
    if summary.precision != "int8":
        found.append(
            f"No layer could be quantised within the tolerance of {summary.tolerance:g}, so the "
            f"file is in {summary.precision}. A higher --tolerance allows more."
        )
    elif target == "vitis" and summary.float_layers:
        found.append(
            f"The file keeps {plural(len(summary.float_layers), 'layer')} in float32, which Vitis "
            "AI runs on the CPU. A higher --tolerance moves more to the NPU."
        )
    if target == "vitis":
        found.append("This form is checked only on the CPU, and has met no real accelerator.")
    return found

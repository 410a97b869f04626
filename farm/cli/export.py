from pathlib import Path
from typing import Annotated, Literal

import typer

from farm.cli import options
from farm.cli.output import plain, print_notices, printable
from farm.cli.precision_view import print_precision
from farm.planning.options import DEFAULTS, ModelOptions


@options.with_model_flags
def command(
    model: options.ModelArgument,
    target: Annotated[
        Literal["qnn", "vitis", "onnxruntime"],
        typer.Option(
            "--for", case_sensitive=False, help="Qualcomm's NPU, AMD's, or ONNX Runtime on a CPU."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.onnx", help="The file to write.")
    ],
    model_options: ModelOptions = DEFAULTS,
    as_json: options.JsonOption = False,
    config: options.UnusedConfigOption = None,
) -> None:
    """Write a quantised ONNX file for an NPU or for ONNX Runtime."""
    from farm.api.exporting import export
    from farm.report.words import megabytes

    result = export(model, output, target=target, **model_options)
    print_notices(result.notices)
    if as_json:
        options.print_json(plain(result))
        return
    size = megabytes(result.file_bytes)
    print(printable(f"Wrote {result.model} for {result.target} to {result.path} ({size})."))
    print_precision(result)

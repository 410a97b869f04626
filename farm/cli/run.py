from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from farm.api.options import DEFAULTS, ModelOptions
from farm.cli import options
from farm.cli.output import plain, print_notices, printable
from farm.errors import InputError

if TYPE_CHECKING:
    from farm.api.running import RunResult
    from farm.shipping.pictures import ImageResult

_SHOWN_CLASSES = 10


@options.with_model_flags
def command(
    model: options.ModelArgument,
    key: options.KeyOption = None,
    image: Annotated[Path | None, typer.Option(help="A photo, or a folder of them.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="An .npy or .npz file, or a folder for results."),
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names, one a line.")
    ] = None,
    mean: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Default: 0.485,0.456,0.406.")
    ] = None,
    std: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Deviation. Default: 0.229,0.224,0.225.")
    ] = None,
    scale: Annotated[
        str | None,
        typer.Option(metavar="X", help="Input is (pixel * scale - mean) / std. Default: 1/255."),
    ] = None,
    channel_order: Annotated[
        Literal["rgb", "bgr"], typer.Option(case_sensitive=False, help="The model's order.")
    ] = "rgb",
    fit: Annotated[
        Literal["crop", "stretch"] | None,
        typer.Option(case_sensitive=False, help="Default: crop for a classifier, else stretch."),
    ] = None,
    device_class: options.ClassOption = None,
    threads: options.ThreadsOption = None,
    model_options: ModelOptions = DEFAULTS,
    untuned: Annotated[bool, typer.Option("--untuned", help="Use only default configs.")] = False,
    as_json: options.JsonOption = False,
    config: options.ConfigOption = None,
) -> None:
    """Run an image or arrays through a model on a device."""
    from farm.api.running import run
    from farm.models import flags
    from farm.shipping.images import Preprocessing

    preprocessing = Preprocessing(
        mean=None if mean is None else flags.parse_numbers("--mean", mean),
        std=None if std is None else flags.parse_numbers("--std", std),
        scale=None if scale is None else flags.parse_number("--scale", scale),
        channel_order=channel_order,
        fit=fit,
    )
    result = run(
        model,
        key=key,
        device_class=device_class,
        threads=threads,
        image=image,
        preprocessing=preprocessing,
        labels=labels,
        output=output,
        untuned=untuned,
        config=config,
        on_image=None if as_json else _show_image,
        **model_options,
    )
    if as_json:
        options.print_json({**plain(result), "outputs": _summaries(result)})
    else:
        _show(result)
    print_notices(result.notices)
    if failed := [each for each in result.images if each.error]:
        raise InputError(
            f"{len(failed)} of {len(result.images)} images have no result. {failed[0].error}"
        )


def _summaries(result: "RunResult") -> list[dict[str, object]]:
    return [
        {
            "name": name,
            "shape": list(array.shape),
            "dtype": array.dtype.name,
            "min": plain(float(array.min())) if array.size else None,
            "max": plain(float(array.max())) if array.size else None,
        }
        for name, array in result.outputs.items()
    ]


def _show_image(result: "ImageResult") -> None:
    print(printable(str(result.image)))
    for label in result.labels[:_SHOWN_CLASSES]:
        print(printable(f"  {label.probability:6.1%} {label.index:5}  {label.name or ''}".rstrip()))
    if written := [str(path) for path in (result.mask, result.blend, result.saved) if path]:
        print(printable(f"  Wrote {' and '.join(written)}"))
    if result.error:
        print(printable(f"  {result.error}"))


def _show(result: "RunResult") -> None:
    if not any(image.labels for image in result.images):
        for name, array in result.outputs.items():
            span = f", from {array.min():.4g} to {array.max():.4g}" if array.size else ""
            print(printable(f"{name}: {array.dtype} {list(array.shape)}{span}"))
    if result.saved:
        print(f"Wrote {result.saved}")
    device = f"{result.device} (emulated)" if result.emulated else result.device
    print(printable(f"Ran on {device}. Error against ONNX Runtime: {result.max_error:.1e}."))

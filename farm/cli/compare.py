from typing import Annotated

import typer

from farm.cli import options
from farm.cli.output import plain
from farm.planning.options import DEFAULTS, ModelOptions


@options.with_model_flags
def command(
    model: options.ModelArgument,
    key: options.KeyOption = None,
    device_class: Annotated[
        str | None, typer.Option("--class", help="Only this one of the key's device classes.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="10m", help="Time for all classes. Default: 4m for each.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="The most to try. Default: the device's cores.")
    ] = None,
    cpu_only: Annotated[bool, typer.Option("--cpu-only", help="Try no GPU and no NPU.")] = False,
    model_options: ModelOptions = DEFAULTS,
    as_json: options.JsonOption = False,
    config: options.ConfigOption = None,
) -> None:
    """Find the fastest way to run a model on each device class."""
    from rich.console import Console, Group

    from farm.api.comparing import compare
    from farm.cli import tune_display
    from farm.errors import FarmError
    from farm.report import terminal
    from farm.settings import parse_duration

    with tune_display.progress_display() as show:
        result = compare(
            model,
            key=key,
            device_class=device_class,
            time=None if time is None else parse_duration(time),
            threads=threads,
            cpu_only=cpu_only,
            config=config,
            on_progress=show,
            **model_options,
        )
    if as_json:
        options.print_json(plain(result))
    else:
        for number, each in enumerate(result.comparisons):
            Console().print(
                Group(*[""] * bool(number), *terminal.render_comparison(each)), crop=False
            )
    if result.errors:
        raise FarmError("\n".join(f"{name}: {error}" for name, error in result.errors.items()))

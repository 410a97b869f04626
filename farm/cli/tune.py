"""farm tune"""

from typing import Annotated

import typer

from farm.cli import options
from farm.planning.options import DEFAULTS, ModelOptions


@options.with_model_flags
def command(
    model: options.ModelArgument,
    key: Annotated[
        list[str] | None, typer.Option("--key", help="Tune for these devices. May be repeated.")
    ] = None,
    trials: Annotated[
        int | None, typer.Option("--trials", min=0, help="Most configs to try on a device class.")
    ] = None,
    time: Annotated[
        str | None, typer.Option("--time", metavar="10m", help="Time for the whole run.")
    ] = None,
    threads: options.ThreadsOption = None,
    model_options: ModelOptions = DEFAULTS,
    seed: Annotated[int | None, typer.Option("--seed", help="Seed of the search.")] = None,
    priority: Annotated[
        int, typer.Option("--priority", help="With the tracker: higher gets devices first.")
    ] = 1,
    wait: Annotated[
        str, typer.Option("--wait", metavar="TIME", help="How long to wait when no device is left.")
    ] = "2m",
    build_cluster: Annotated[
        str | None,
        typer.Option("--build-cluster", metavar="ADDRESS", help="Compile on this Dask cluster."),
    ] = None,
    config: options.ConfigOption = None,
    json: options.JsonOption = False,
) -> None:
    """Tune a model. Without --trials or --time, stop when gains dry up."""
    from dataclasses import asdict

    from farm.api.tuning import tune
    from farm.cli import tune_display
    from farm.errors import FarmError
    from farm.settings import parse_duration

    with tune_display.progress_display() as show:
        results = tune(
            model,
            keys=key or (),
            trials=trials,
            time=None if time is None else parse_duration(time),
            threads=threads,
            seed=seed,
            priority=priority,
            wait=parse_duration(wait),
            config=config,
            build_cluster=build_cluster,
            on_progress=show,
            **model_options,
        )
    if json:
        options.print_json({"results": [asdict(result) for result in results]})
    else:
        tune_display.print_summary(results)
    if errors := [result.error for result in results if result.error]:
        raise FarmError("\n".join(errors))

from pathlib import Path
from typing import Annotated

import typer

from farm.cli import options
from farm.cli.eval import progress_bar
from farm.cli.output import plain, print_notices, print_table, printable
from farm.planning.options import DEFAULTS, ModelOptions


def _limit(help_text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="X", help=help_text)
    return option


@options.with_model_flags
def command(
    model: options.ModelArgument,
    baseline: Annotated[
        str | None, typer.Option(metavar="OLD", help="The model that this one replaces.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--data", metavar="DIR", help="Samples, as for `farm eval`.")
    ] = None,
    annotations: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Their labels, if those are elsewhere.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names, one a line.")
    ] = None,
    max_latency_ms: Annotated[float | None, _limit("For the median pass.")] = None,
    max_memory_mb: Annotated[float | None, _limit("Up to the first answer.")] = None,
    min_accuracy: Annotated[float | None, _limit("On --data with labels, from 0 to 1.")] = None,
    max_growth: Annotated[
        float | None, _limit("Of latency, size and memory over the baseline's. Default: 0.1.")
    ] = None,
    max_accuracy_drop: Annotated[
        float | None, _limit("From the baseline's accuracy. Default: 0.01.")
    ] = None,
    max_change: Annotated[
        float | None, _limit("From the baseline's answers, if there are no labels. Default: 0.9.")
    ] = None,
    sustain: Annotated[
        str | None, typer.Option(metavar="60s", help="Also run this long without pause.")
    ] = None,
    key: options.KeyOption = None,
    device_class: options.ClassOption = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Check with no device, for a target of `farm build`."),
    ] = None,
    threads: options.ThreadsOption = None,
    model_options: ModelOptions = DEFAULTS,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the verdicts as Markdown.")
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write them as JUnit's XML.")
    ] = None,
    as_json: options.JsonOption = False,
    config: options.ConfigOption = None,
) -> None:
    """Hold a model to limits, and to the model that it replaces.

    --max-size-mb and --tolerance are limits here too. Exits 3 if a limit is missed.
    """
    from farm.api.gating import check
    from farm.report import verdicts
    from farm.settings.values import parse_duration

    with progress_bar() as on_progress:
        result = check(
            model,
            baseline=baseline,
            data=folder,
            annotations=annotations,
            labels=labels,
            max_latency_ms=max_latency_ms,
            max_memory_mb=max_memory_mb,
            min_accuracy=min_accuracy,
            max_growth=max_growth,
            max_accuracy_drop=max_accuracy_drop,
            max_change=max_change,
            sustain=None if sustain is None else parse_duration(sustain),
            key=key,
            device_class=device_class,
            target=target,
            threads=threads,
            markdown=markdown,
            junit=junit,
            config=config,
            on_progress=on_progress,
            **model_options,
        )
    if as_json:
        options.print_json(plain(result))
    else:
        print(printable(result.headline))
        if result.verdicts:
            print_table(verdicts.HEADINGS, map(verdicts.row, result.verdicts), text=(0, 1, 4))
        print(*map(printable, result.figures), sep="\n")
    print_notices(result.notices)
    raise typer.Exit(0 if result.passed else 3)

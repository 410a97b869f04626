import gc
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from farm.cli.options import JsonOption, UnusedConfigOption, print_json

_DATE = ["%Y-%m-%d"]


def command(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Show this model, with its tasks.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="Only devices of this key.")] = None,
    since: Annotated[
        datetime | None,
        typer.Option(formats=_DATE, metavar="YYYY-MM-DD", help="Only runs from this day on."),
    ] = None,
    until: Annotated[
        datetime | None,
        typer.Option(formats=_DATE, metavar="YYYY-MM-DD", help="Only runs up to this day's end."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with charts.", dir_okay=False)
    ] = None,
    autotvm: Annotated[
        bool, typer.Option("--autotvm", help="List all the best imported AutoTVM configs.")
    ] = False,
    regressions: Annotated[
        bool, typer.Option("--regressions", help="List all regressions. Exit 3 if one is open.")
    ] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: JsonOption = False,
    config: UnusedConfigOption = None,
) -> None:
    """Show results and history."""
    from farm.api.results import results
    from farm.errors import InputError
    from farm.report.series import Filter

    first, last = (day.date() if day else None for day in (since, until))
    filtered = Filter(model, key, first, last).description
    if as_csv and as_json:
        raise InputError("--csv and --json both print to standard output. Choose one.")
    if autotvm and regressions:
        raise InputError("--autotvm and --regressions are different lists. Choose one.")
    if autotvm and filtered:
        raise InputError("AutoTVM records belong to no model, key or run. Drop the filters.")
    gc.disable()  # A year of runs is many small objects, none of them garbage.
    report = results(model, key=key, since=first, until=last, html=html)
    for notice in report.notices:
        print(notice, file=sys.stderr)

    if as_json:
        print_json(report.to_json())
    elif as_csv:
        from farm.report import spreadsheet

        if autotvm:
            sys.stdout.write(spreadsheet.autotvm_csv(report.autotvm))
        elif regressions:
            sys.stdout.write(spreadsheet.regressions_csv(report.regressions))
        else:
            to_csv = spreadsheet.results_csv if model is None else spreadsheet.tasks_csv
            sys.stdout.write(to_csv(report.results))
    elif html:
        print(f"Wrote {html}")
    else:
        from rich.console import Console, Group

        from farm.report import terminal

        if autotvm:
            parts = terminal.render_autotvm(report.autotvm)
        elif regressions:
            parts = terminal.render_regressions(report, filtered)
        else:
            parts = terminal.render(report, filtered)
        Console().print(Group(*parts), crop=False)
    if regressions and report.open_regressions:
        raise typer.Exit(3)

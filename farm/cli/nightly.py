import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from farm.cli.options import ConfigOption, JsonOption, print_json


def command(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Leave libraries and reports here.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="HH:MM", help="End all jobs by this local time.")
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run only this job, like resnet50-int8.")
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the nightly jobs of the settings.

    Exits 1 if a job failed, else 3 if a model got slower or missed a limit.
    """
    from farm.nightly.jobs import Job
    from farm.nightly.night import run_night

    def announce(one: Job) -> None:
        sys.stderr.write(f"Starting {one.folder}{f' on {one.key}' if one.key else ''}\n")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    night = run_night(out, until, config, announce, job)
    if as_json:
        print_json(night.to_json())
    print(night.summary(), file=sys.stderr if as_json or night.exit_status else sys.stdout)
    for warning in night.warnings:
        print(f"farm: warning: {warning}", file=sys.stderr)
    raise typer.Exit(night.exit_status)

import typer

from farm.cli.options import ConfigOption, JsonOption, print_json
from farm.cli.output import printable


def command(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Stop the coordinator of this FARM_HOME, with its agents and tunnels."""
    from farm.api import fleet

    jobs = fleet.running_jobs()
    was_up = fleet.down()
    if as_json:
        print_json({"was_up": was_up, "jobs": jobs})
    elif not jobs:
        typer.echo("The farm is down." if was_up else "The farm was not up.")
    else:
        typer.echo("The coordinator is stopped, but tuning goes on and will start its own:")
        for job in jobs:
            typer.echo(printable(f"  {job['model']} on {job['key']}, in process {job['pid']}"))
        typer.echo("The devices are free once that ends. Ctrl-C ends it, and keeps its trials.")

"""The command line: parse, call the Python API, render."""

import importlib
import sys

import typer

from farm import disk
from farm.errors import FarmError

# Each is a module here with a function `command`, or a Typer `app` of subcommands. They import
# heavy things only when called, so that --help starts at once.
COMMANDS = (
    "tune",
    "tasks",
    "build",
    "run",
    "bench",
    "up",
    "down",
    "status",
    "doctor",
    "report",
    "db",
    "nightly",
    "accept",
)


def create_app() -> typer.Typer:
    app = typer.Typer(
        help="Tune ONNX models with Apache TVM on a farm of phones and boards.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in COMMANDS:
        module = importlib.import_module(f"farm.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(module.command)
    return app


def main() -> None:
    try:
        create_app()(prog_name="farm")
    except FarmError as error:
        print(f"farm: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"farm: {disk.explain(error)}", file=sys.stderr)
        sys.exit(1)

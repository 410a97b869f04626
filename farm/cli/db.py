import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from farm.cli.options import JsonOption, UnusedConfigOption, print_json

if TYPE_CHECKING:
    from farm.store.importing import FileResult

app = typer.Typer(help="Move and merge records.", no_args_is_help=True, rich_markup_mode=None)


@app.command("export")
def export(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write.")],
    best: Annotated[bool, typer.Option("--best", help="Only what a build would use.")] = False,
    format: Annotated[
        Literal["farm", "autotvm"],
        typer.Option(case_sensitive=False, help="autotvm: the imported AutoTVM records."),
    ] = "farm",
    as_json: JsonOption = False,
    config: UnusedConfigOption = None,
) -> None:
    """Write the records as JSON lines."""
    from farm.api.records import export_records

    result = export_records(output, best=best, format=format)
    for notice in result.notices:
        print(notice, file=sys.stderr)
    if as_json:
        print_json(vars(result))
    else:
        print(f"Wrote {result.records:,} records to {output}", file=sys.stderr)


@app.command("import")
def import_(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Exports, AutoTVM logs.")],
    as_json: JsonOption = False,
    config: UnusedConfigOption = None,
) -> None:
    """Merge records from other farms, and AutoTVM logs."""
    from farm.api.records import import_records

    _show_files(import_records(files), as_json, imported=True)


@app.command("check")
def check(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Verify these exports instead of the database."),
    ] = None,
    as_json: JsonOption = False,
    config: UnusedConfigOption = None,
) -> None:
    """Verify the database."""
    from farm.api.records import check_database, check_files
    from farm.errors import FarmError
    from farm.host import paths
    from farm.store.connection import RESCUE

    if files:
        _show_files(check_files(files), as_json, imported=False)
        return
    problems = check_database()
    if as_json:
        print_json({"database": str(paths.database()), "problems": problems})
    elif not problems:
        print(f"{paths.database()} is sound.")
    if problems:
        raise FarmError("\n".join([f"{paths.database()} is damaged:", *problems, RESCUE]))


def _show_files(results: "list[FileResult]", as_json: bool, imported: bool) -> None:
    from farm.report.words import plural, printable
    from farm.store.autotvm import NOTICE

    for result in results:
        complaints = [f"{result.file}: {problem}" for problem in result.problems]
        if unlisted := result.damaged - len(result.problems):
            complaints.append(f"{result.file}: and {plural(unlisted, 'more damaged line')}")
        if result.refusal:
            complaints.append(f"{result.file} {result.refusal}")
        for complaint in complaints:
            print(f"farm: {printable(complaint)}", file=sys.stderr)
        if not as_json and (result.records or not result.refusal):
            counts = [plural(result.records.total(), "record")]
            counts += [f"{result.added:,} new"] if imported else []
            counts += [f"{plural(result.damaged, 'damaged line')} left out"] * bool(result.damaged)
            print(printable(f"{result.file}: {', '.join(counts)}"))
    if any("autotvm" in result.records for result in results):
        print(NOTICE, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print_json({"files": list(map(vars, results))})
    if any(result.damaged or result.refusal for result in results):
        raise typer.Exit(2)

"""Moving and merging what farms have measured."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from farm.errors import FarmError, InputError
from farm.host import paths
from farm.report.words import plural
from farm.store import autotvm, checking, importing
from farm.store.database import open_store, read_store
from farm.store.exporting import Export
from farm.store.files import write_whole
from farm.store.importing import FileResult


@dataclass(frozen=True)
class ExportResult:
    """An export that was written.

    `damaged` counts the records that couldn't be read, and were left out.
    """

    file: str
    records: int
    notices: tuple[str, ...]
    damaged: int = 0


def export_records(
    output: str | Path, *, best: bool = False, format: Literal["farm", "autotvm"] = "farm"
) -> ExportResult:
    """Writes everything, or with `best` only what a build (or `apply_history_best`) would use."""
    if format not in ("farm", "autotvm"):
        raise InputError(f"format must be 'farm' or 'autotvm', not {format!r}.")
    notices: tuple[str, ...] = ()
    with read_store() as store, store.db.reading():
        export = Export(store.db)
        if format == "farm":
            lines = export.best_lines() if best else export.all_lines()
            header = [next(lines)]
        elif best:
            records = autotvm.best(store.db)
            header, lines = [], (record.line for record in records)
            if old := sum(record.old_form for record in records):
                notices = (
                    f"{old:,} of the records are in log version 0.1, which only TVM 0.6 and "
                    "earlier apply; later versions skip them.",
                )
        else:
            header, lines = [], export.autotvm_lines()
        # An empty file in place of a good one would be a loss.
        first = next(lines, None)
        if first is None:
            if export.damaged:
                raise FarmError(f"No record in {store.db.path} is readable. Restore a backup.")
            raise FarmError(_nothing_to_export(format))
        numbers = itertools.count()
        counted = (line for line, _ in zip(itertools.chain([first], lines), numbers, strict=False))
        write_whole(Path(output), (f"{line}\n" for line in itertools.chain(header, counted)))
    if damaged := export.damaged.total():
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in export.damaged.items())
        notices += (f"Left out {plural(damaged, 'damaged record')} ({kinds}).",)
    elif store.db.met_damage:
        notices += (f"{store.db.path} holds damaged text. Run `farm db check`.",)
    return ExportResult(str(output), next(numbers), notices, damaged)


def import_records(files: str | Path | Iterable[str | Path]) -> list[FileResult]:
    """Merges exports and AutoTVM logs. A damaged line or a refused file costs only itself."""
    files = [files] if isinstance(files, str | os.PathLike) else files
    with open_store() as store:
        return [importing.read_file(Path(file), store.db) for file in files]


def check_files(files: Sequence[Path]) -> list[FileResult]:
    """What `import_records` would say of the files, with nothing stored."""
    return [importing.read_file(Path(file), None) for file in files]


def check_database() -> list[str]:
    """The database's problems; none if it is sound."""
    with read_store() as store:
        return checking.find_problems(store.db)


def _nothing_to_export(format: str) -> str:
    if format == "farm":
        return f"{paths.database()} holds nothing to export. Run `farm tune`, or check FARM_HOME."
    return (
        "No AutoTVM records are stored, and farm's own configs can't be written as an AutoTVM "
        "log. Import a log first, or drop --format autotvm."
    )

"""Reads a table of samples and their classes, as spreadsheets and scripts save it."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from farm.errors import InputError
from farm.evaluation import listing
from farm.evaluation.listing import Names

Row = tuple[int, list[str]]  # with its line number
_SEPARATORS = ",;\t| "
_HEADINGS = ("label", "class", "category", "target", "labels", "class_id", "class_name", "y")
_LOOKED_AT = 200  # rows, to find the separator and the column of files


def read_table(path: Path, names: Names) -> dict[str, tuple[str, str]]:
    """For each sample, its class as it is written, and where."""
    text = listing.read_text(path)
    separator, column = _layout(text, path, names)
    rows = _rows(text, separator, path)
    start = next(n for n, (_, cells) in enumerate(rows) if _is_file(_cell(cells, column), names))
    headings = next((cells for _, cells in reversed(rows[:start]) if len(cells) > 1), [])
    wanted = _class_column(headings, rows[start:], column, path)
    written = {_cell(cells, wanted) for _, cells in rows[start:] if cells != headings}
    if (above := _cell(headings, wanted)) and (above in written or above.isdigit()):
        start -= 1  # That is no heading, but a sample that is missing.
    found: dict[str, tuple[str, str]] = {}
    for line, cells in rows[start:]:
        if cells == headings and found:  # as where two tables were joined
            continue
        place, label = f"Line {line} of {path}", _cell(cells, wanted)
        if not (label and _cell(cells, column)):
            raise InputError(f"{place} lacks a file or a class. Complete it, or remove it.")
        if len(cells) > max(len(headings), column + 1, wanted + 1) and any(cells[wanted + 1 :]):
            raise InputError(f"{place} has more cells than the others. Put its class in quotes.")
        sample = names.one(cells[column], place)
        if found.setdefault(sample, (label, place))[0].casefold() != label.casefold():
            raise InputError(f"{place} gives {sample} a second class. Keep one.")
    return found


def _layout(text: str, path: Path, names: Names) -> tuple[str, int]:
    """The separator and the column under which the most samples are named."""
    head, counts = "\n".join(text.split("\n", _LOOKED_AT)[:_LOOKED_AT]), {}
    for separator in _SEPARATORS:
        rows = [cells for _, cells in _rows(head, separator, path) if len(cells) > 1]
        for column in range(max(map(len, rows), default=0)):
            cells = {_cell(row, column) for row in rows}
            named = [cell for cell in cells if names.matches(cell)]
            # A bare number may be a file's name, but also a row's number or a class.
            counts[separator, column] = sum(map(listing.is_sample, named)), len(named)
    if not any(count for _, count in counts.values()):
        raise InputError(
            f"{path} names none of the samples in --data. It needs a row for each, with the "
            "file's name and its class."
        )
    return max(counts, key=counts.__getitem__)


def _rows(text: str, separator: str, path: Path) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"Can't read line {reader.line_num} of {path}: {error}.") from None
    return [
        (line, cells)
        for line, cells in rows
        if any(cells) and (not cells[0].startswith("#") or listing.is_sample(cells[0]))
    ]


def _class_column(headings: Sequence[str], rows: Sequence[Row], files: int, path: Path) -> int:
    filled = {at for _, cells in rows for at, cell in enumerate(cells) if cell} - {files}
    by_heading = {each.casefold().replace(" ", "_"): at for at, each in enumerate(headings)}
    named = [by_heading[each] for each in _HEADINGS if by_heading.get(each) in filled]
    if not filled:
        raise InputError(f"{path} has files, but no classes. Add a column of them.")
    if not named and len(filled) != 1:
        raise InputError(
            f"Can't tell which column of {path} has the classes. Give it the heading 'label'."
        )
    return named[0] if named else filled.pop()


def _is_file(cell: str, names: Names) -> bool:
    return listing.is_sample(cell) or bool(names.matches(cell))


def _cell(cells: Sequence[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""

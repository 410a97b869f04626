"""The files of --data, and which of them a label file means."""

import posixpath
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from farm.errors import InputError
from farm.evaluation.scores import Example, Metric
from farm.precision import folders
from farm.vision import labels

_MOST_FILES = 10_000_000
_MOST_TEXT_BYTES = 2**30


@dataclass(frozen=True)
class Labels:
    """The samples that have labels, each one's label, and what makes the metric for them.

    Samples are paths within --data, as text: a Path takes five times the memory.
    """

    source: str
    samples: Sequence[str]
    label_of: Callable[[int, Example], Any]
    metric: Callable[[], Metric]
    notices: Sequence[str] = ()


class Names:
    """Finds a file by its path, or by the end of it, in any letter case and with any ending."""

    def __init__(self, files: Iterable[str]) -> None:
        self._by_stem: dict[str, tuple[str, ...]] = {}
        for file in files:
            stem = _stem(fold(file))
            self._by_stem[stem] = (*self._by_stem.get(stem, ()), file)

    def matches(self, name: str) -> list[str]:
        """The files that fit the name best. It may be a path on another machine."""
        name = name.strip().replace("\\", "/")
        folded = fold(name)
        whole = self._by_stem.get(posixpath.basename(folded), ())
        found = self._by_stem.get(_stem(folded), ()) if is_sample(name) else whole

        def fit(file: str) -> tuple[int, bool, bool]:
            ours, theirs = (path.split("/")[-2::-1] for path in (fold(file), folded))
            shared = next(
                (n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b),
                min(len(ours), len(theirs)),
            )
            is_same = posixpath.basename(fold(file)) == posixpath.basename(folded)
            return shared, is_same, file == name

        best = max(map(fit, found), default=None)
        return [file for file in found if fit(file) == best]

    def one(self, name: str, place: str) -> str:
        found = self.matches(name)
        if not found:
            raise InputError(
                f"{place} names {name}, which is not in --data. Add it, or remove that."
            )
        if len(found) > 1:
            raise InputError(
                f"{place} names {name}, which could be {found[0]} or {found[1]}. Give its path."
            )
        return found[0]


class Listing:
    """What a folder holds, as paths within it."""

    def __init__(self, folder: Path, flag: str = "--data") -> None:
        self.folder, self.samples, self.others = folder, list[str](), list[str]()
        for count, file in enumerate(folders.walk(folder, flag)):
            if count == _MOST_FILES:
                raise InputError(f"{folder} has over {_MOST_FILES:,} files. Give a part of it.")
            kind = self.samples if folders.is_sample(file) else self.others
            kind.append(file.relative_to(folder).as_posix())

    def ending_in(self, *endings: str) -> list[str]:
        return [file for file in self.others if file.casefold().endswith(endings)]

    def only(self, *endings: str) -> Path | None:
        """The one label file of a kind, if there is any."""
        found = self.ending_in(*endings)
        if len(found) > 1:
            raise InputError(
                f"{self.folder} has several files that may hold labels, such as {found[0]} and "
                f"{found[1]}. Choose with --annotations."
            )
        return self.folder / found[0] if found else None

    @cached_property
    def has_photos(self) -> bool:
        return any(not folders.is_array(Path(file)) for file in self.samples)


def fold(name: str) -> str:
    """macOS and Windows differ in letter case, and in how they spell accents."""
    return unicodedata.normalize("NFC", name).casefold()


def is_sample(name: str) -> bool:
    return folders.is_sample(Path(name))


def read_text(path: Path) -> str:
    return labels.read_text(path, _MOST_TEXT_BYTES, "--annotations")


def left_out(samples: Sequence[str], labelled: Collection[str], source: object) -> list[str]:
    """A notice of the samples that have no label."""
    if not labelled:
        raise InputError(f"{source} has a label for none of the samples in --data.")
    rest = [sample for sample in samples if sample not in labelled]
    notice = f"{len(rest)} of {len(samples)} samples have no label in {source} and were left out"
    return [f"{notice}, such as {first}." for first in rest[:1]]


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]

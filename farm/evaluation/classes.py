"""A classifier's labels, from a table, folders or the samples themselves; top-1 and top-5."""

import contextlib
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from farm.errors import FarmError, InputError
from farm.evaluation import listing, scores, tables
from farm.evaluation.listing import Labels, Listing, Names
from farm.evaluation.scores import Example, Outputs, Score
from farm.networks.network import Array
from farm.vision import labels

_TOP = 5
_WORDNET_ID = r"n\d{8}"
_SAY_NAMES = "Give the model's class names with --labels FILE, one a line from class 0."


class UnknownClass(InputError):
    """A class's name doesn't tell its number."""


@dataclass(frozen=True)
class Classifier:
    """A model whose `output` has a score for each of `classes`."""

    output: int
    classes: int

    def rows(self, outputs: Outputs) -> Array:
        """NaN counts as the lowest score."""
        return np.asarray(np.fmax(outputs[self.output].reshape(-1, self.classes), -np.inf))

    def agreement(self, example: Example, ours: Outputs, exact: Outputs) -> float:
        return float(np.mean(self.rows(ours).argmax(1) == self.rows(exact).argmax(1)))

    def labels(self, data: Listing, table: Path | None, names: Sequence[str]) -> Labels | None:
        """Raises UnknownClass if the folders may be classes, but it can't tell which."""
        if table := table or data.only(".csv", ".tsv"):
            rows = tables.read_table(table, Names(data.samples))
            source, notices = str(table), listing.left_out(data.samples, rows, table)
            samples = [sample for sample in data.samples if sample in rows]
            written = [rows[sample][0] for sample in samples]
            places = dict(reversed(rows.values()))
        elif written := _folders(data, is_meant=bool(names)):
            source, notices, samples = "the folders' names", [], data.samples
            places = {name: f"The folder {name}" for name in written}
        else:
            return None
        try:
            numbers, remarks = class_numbers(places, self.classes, names)
        except UnknownClass as error:
            raise (InputError(str(error)) if table or names else error) from None
        found = np.array([numbers[name] for name in written], np.int32)
        return Labels(source, samples, lambda at, _: int(found[at]), self.metric, notices + remarks)

    def metric(self) -> "TopClasses":
        return TopClasses(self)


class TopClasses:
    """Top-1 and, with more than five classes, top-5. A label may have a class for each row."""

    notices = ()

    def __init__(self, task: Classifier) -> None:
        self._task, self._count = task, 0
        self._tops = (1, _TOP) if task.classes > _TOP else (1,)
        self._right = np.zeros((len(self._tops), 3), np.int64)  # ours, float32's, and both

    def add(self, example: Example, ours: Outputs, exact: Outputs) -> None:
        label, classes = np.ravel(example.label), self._task.classes
        rows = [self._task.rows(outputs)[: label.size] for outputs in (ours, exact)]
        is_class = label.dtype.kind in "biuf" and all(n in range(classes) for n in label.tolist())
        if not (is_class and 0 < label.size == len(rows[0])):
            raise InputError(
                f"The label in {example.file} is {np.array2string(label, threshold=4)}. "
                f"It must be the number of its class, from 0 to {classes - 1}."
            )
        self._count += label.size
        for at, top in enumerate(self._tops):
            a, b = (_is_among_best(each, label.astype(np.int64), top) for each in rows)
            self._right[at] += a.sum(), b.sum(), (a & b).sum()

    def scores(self) -> list[Score]:
        count = self._count
        return [
            Score(f"top-{top}", a / count, b / count, scores.share_interval(a - c, b - c, count))
            for top, (a, b, c) in zip(self._tops, self._right.tolist(), strict=True)
        ]


def _is_among_best(rows: Array, truth: Array, top: int) -> Array:
    """Ties go as in scikit-learn, whose functions give only sums and so no paired interval."""
    own = rows[range(len(rows)), truth, None]
    if top == 1:
        is_among = rows.argmax(1) == truth
    else:
        is_later = np.arange(rows.shape[1]) > truth[:, None]
        is_among = ((rows > own) | ((rows == own) & is_later)).sum(1) < top
    return np.asarray(is_among & (own[:, 0] > -np.inf))


def class_numbers(
    places: Mapping[str, str], classes: int, names: Sequence[str]
) -> tuple[dict[str, int], list[str]]:
    """The number of each class as it is written, with notices. `places` has where it is written."""
    by_name, distinct = numbers_by_name(names), set(map(plain, places))
    numbers = {name: number for name in places if (number := _number(name)) is not None}
    if len(numbers) == len(places) and not distinct <= by_name.keys():
        if numbers[last := max(numbers, key=numbers.__getitem__)] >= classes:
            raise UnknownClass(
                f"{places[last]} has the class {last}, and the model's are 0 to {classes - 1}. "
                f"Count them from 0, or use names. {_SAY_NAMES}"
            )
        return numbers, []
    if not names:
        is_imagenet = classes in (labels.IMAGENET_CLASSES, labels.IMAGENET_CLASSES + 1)
        with contextlib.suppress(FarmError):
            if is_imagenet and not all(re.fullmatch(_WORDNET_ID, name) for name in distinct):
                by_name = numbers_by_name(labels.imagenet_labels(classes))
        is_whole = len(distinct) in (classes, labels.IMAGENET_CLASSES * is_imagenet)
        if is_whole and not numbers and distinct.isdisjoint(by_name):
            return _in_sorted_order(places, classes)
    for name, place in sorted(places.items(), key=lambda each: each[0] in numbers):
        if len(by_name.get(plain(name), ())) != 1:
            trouble = f"the name of {'several' if plain(name) in by_name else 'none'} of"
            raise UnknownClass(
                f"{place} has the class {name!r}, which is "
                f"{trouble if by_name else 'not known to be one of'} the model's {classes}. "
                + ("Check --labels." if names else _SAY_NAMES)
            )
    return {name: by_name[plain(name)][0] for name in places}, []


def numbers_by_name(names: Sequence[str]) -> dict[str, list[int]]:
    """A line may list other names, and start with an id, as in "n01440764 tench, Tinca tinca"."""
    whole, others = dict[str, list[int]](), dict[str, list[int]]()
    for number, name in enumerate(names):
        whole.setdefault(plain(name), []).append(number)
        for other in set(map(plain, re.split(f",|(?<=^{_WORDNET_ID}) ", name))):
            others.setdefault(other, []).append(number)
    return others | whole


def plain(name: str) -> str:
    return " ".join(listing.fold(name).replace("_", " ").split())


def _number(text: str) -> int | None:
    """A spreadsheet may write 3 as 3.0 or 3,0, and NumPy as 3.0e+00."""
    if not re.fullmatch(r"\d+([.,]\d*)?([eE]\+\d\d)?", text):
        return None
    value = float(text.replace(",", "."))
    return int(value) if value.is_integer() else None


def _in_sorted_order(written: Collection[str], classes: int) -> tuple[dict[str, int], list[str]]:
    """As torchvision and Keras number them. Some of ImageNet's models have a background first."""
    order = sorted(set(map(str.casefold, written)))
    if len(order) > classes or order != list(dict.fromkeys(map(str.casefold, sorted(written)))):
        raise UnknownClass(
            f"The order of the classes in --data depends on their spelling. {_SAY_NAMES}"
        )
    numbers = {name: number for number, name in enumerate(order, classes - len(order))}
    notice = f"The classes were numbered in alphabetical order. If that is wrong: {_SAY_NAMES}"
    return {name: numbers[name.casefold()] for name in written}, [notice]


def _folders(data: Listing, is_meant: bool) -> list[str]:
    """Each sample's folder, at the first level at which they differ. Empty if they never do."""
    shared = posixpath.commonpath([posixpath.dirname(sample) for sample in data.samples])
    start, known = len(shared) + bool(shared), dict[str, str]()
    loose = [sample for sample in data.samples if "/" not in sample[start:]]
    if len(loose) == len(data.samples):
        return [posixpath.basename(shared)] * len(loose) if shared and is_meant else []
    if loose:
        raise (InputError if is_meant else UnknownClass)(
            f"{data.folder / loose[0]} is in no class's folder. Move it into one."
        )
    firsts = (sample[start:].partition("/")[0] for sample in data.samples)
    return [known.setdefault(name, name) for name in firsts]

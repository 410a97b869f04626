"""A segmentation model's labels, from a mask for each photo; mean IoU."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from farm.errors import InputError
from farm.evaluation import listing, scores
from farm.evaluation.listing import Labels, Listing, Names
from farm.evaluation.scores import GROUPS, Example, Outputs, Score
from farm.networks.network import Array
from farm.vision import images, masks
from farm.vision.photos import PhotoInput

VOID = 255  # the class of pixels that don't count
_FOLDERS = {"masks", "mask", "labels", "annotations", "segmentationclass"}
_ENDING = re.compile(r"[._-]mask(?=\.png$)", re.IGNORECASE)
_LOOKED_AT = 32  # masks, to see whether they are black and white


@dataclass(frozen=True)
class Segmenter:
    """A model whose `output` gives each pixel a class."""

    output: int
    layout: masks.MaskLayout
    photos: PhotoInput

    def classes_of(self, outputs: Outputs) -> Array:
        return masks.class_map(outputs[self.output], self.layout)

    def agreement(self, example: Example, ours: Outputs, exact: Outputs) -> float:
        return float(np.mean(self.classes_of(ours) == self.classes_of(exact)))

    def labels(self, data: Listing, folder: Path | None, names: Sequence[str]) -> Labels | None:
        held = Listing(folder, "--annotations") if folder else data
        files = [f for f in (*held.samples, *held.others) if f.casefold().endswith(".png")]
        files = [file for file in files if folder or _is_mask(file)]
        if not files and not folder:
            return None
        inside = {(held.folder / file).absolute() for file in files}
        samples = [each for each in data.samples if (data.folder / each).absolute() not in inside]
        known, found = Names(samples), dict[str, str]()
        for file in files:
            photo = known.one(_ENDING.sub("", file), f"The mask {held.folder / file}")
            if found.setdefault(photo, file) != file:
                raise InputError(f"{photo} has two masks, {found[photo]} and {file}. Keep one.")
        source = str(held.folder / posixpath.commonpath(files or [""]))
        notices = listing.left_out(samples, found, source)
        samples = [sample for sample in samples if sample in found]
        first = (_read(held.folder / file) for file in files[:_LOOKED_AT])
        is_white = self.layout.classes == 2 and not any((mask == 1).any() for mask in first)

        def label_of(at: int, example: Example) -> Array:
            return self._mask(held.folder / found[samples[at]], example, is_white)

        return Labels(source, samples, label_of, self.metric, notices)

    def metric(self) -> "MeanIou":
        return MeanIou(self)

    def _mask(self, file: Path, example: Example, is_white: bool) -> Array:
        """With `is_white`, the second of two classes is drawn as 255."""
        mask = _read(file)
        height, width = mask.shape
        if example.size and abs(example.size[0] * height / example.size[1] - width) > 1:
            raise InputError(
                f"{file} is {width}x{height}, and its photo is {example.size[0]}x{example.size[1]} "
                "when upright. Give it the photo's size."
            )
        if is_white and ((mask > 0) & (mask != VOID)).any():
            raise InputError(f"{file} has grey in it, and the first masks are black and white.")
        left, top, right, bottom = self.photos.frame((width, height))
        return (mask // VOID if is_white else mask)[top:bottom, left:right]


class MeanIou:
    """Intersection over union, over all pixels, as a mean of the classes that occur."""

    notices = ()

    def __init__(self, task: Segmenter) -> None:
        self._task, self._count = task, 0
        # For the library and float32, and each group: the pixels of each true and given class.
        self._pixels = [[Counter[tuple[int, int]]() for _ in range(GROUPS)] for _ in range(2)]

    def add(self, example: Example, ours: Outputs, exact: Outputs) -> None:
        truth, classes = np.squeeze(example.label), self._task.layout.classes or 2**16
        if truth.ndim != 2 or truth.dtype.kind not in "biu":
            raise InputError(f"The label in {example.file} must be a mask of class numbers.")
        counts = (truth != VOID) | (classes > VOID and self._task.layout.classes is not None)
        kept = truth[counts].astype(np.int64)
        if kept.size and not 0 <= kept.min() <= kept.max() < classes:
            raise InputError(
                f"The mask of {example.file} has classes from {kept.min()} to {kept.max()}. The "
                f"model's are 0 to {classes - 1}, and {VOID} is for pixels that don't count."
            )
        pairs = self._pairs(kept, counts, ours)
        self._pixels[0][self._count % GROUPS].update(pairs)
        pairs = pairs if exact is ours else self._pairs(kept, counts, exact)
        self._pixels[1][self._count % GROUPS].update(pairs)
        self._count += 1

    def scores(self) -> list[Score]:
        from sklearn.metrics import jaccard_score  # It takes a second to load.

        def value(groups: Sequence[Counter[tuple[int, int]]], without: int) -> float:
            pixels = sum((g for at, g in enumerate(groups) if at != without), Counter())
            if not pixels:
                return np.nan
            truth, given = np.array(list(pixels)).T
            weights = list(pixels.values())
            return float(jaccard_score(truth, given, average="macro", sample_weight=weights))

        return scores.jackknifed(
            ["mean IoU"],
            self._count,
            lambda without: np.array([[value(groups, without)] for groups in self._pixels]),
        )

    def _pairs(self, truth: Array, counts: Array, outputs: Outputs) -> dict[tuple[int, int], int]:
        given = Image.fromarray(self._task.classes_of(outputs).astype(np.int32))
        classes = np.asarray(given.resize(counts.shape[::-1], Image.Resampling.NEAREST))[counts]
        width = int(classes.max(initial=0)) + 1
        pixels = np.bincount(truth * width + classes)
        return {divmod(at, width): int(pixels[at]) for at in np.flatnonzero(pixels).tolist()}


def _is_mask(file: str) -> bool:
    return bool(_FOLDERS.intersection(file.casefold().split("/")[:-1]) or _ENDING.search(file))


def _read(file: Path) -> Array:
    """Each pixel's class: its number, its place in a palette or its colour in PASCAL VOC."""
    image = images.open_image(file)
    if len(image.getbands()) == 1:
        return np.asarray(image.convert("L") if image.mode == "1" else image)
    colours = np.asarray(image.convert("RGB"), np.int32)
    weights = np.array([1 << 16, 1 << 8, 1])
    present, places = np.unique(colours @ weights, return_inverse=True)
    numbers = {colour: at for at, colour in enumerate((masks.palette(256) @ weights).tolist())}
    is_grey = not (present % weights.sum()).any()
    if is_grey and not set(present.tolist()) <= numbers.keys():
        return colours[..., 0]
    if unknown := set(present.tolist()) - numbers.keys():
        raise InputError(
            f"{file} has the colour #{min(unknown):06x}, which is none of PASCAL VOC's. "
            "Save masks as grey or palette images of class numbers."
        )
    return np.array([numbers[colour] for colour in present.tolist()])[places].reshape(
        colours.shape[:2]
    )

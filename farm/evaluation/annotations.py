"""Reads a detector's labels: COCO's JSON, or YOLO's text files."""

import json
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from farm.errors import InputError
from farm.evaluation import classes, listing
from farm.evaluation.listing import Listing, Names
from farm.evaluation.scores import Example

Annotation = dict[str, Any]  # as in COCO: category_id, bbox (left, top, width, height), iscrowd
Numbering = Mapping[int, int] | None  # from a model's class to a category; None if they are equal
_NOT_LABELS = ("classes.txt", "labels.txt", "readme.txt", "train.txt", "val.txt", "test.txt")
_SLACK = 0.05  # by which a tool's rounding may leave a box outside the photo


@dataclass(frozen=True)
class Annotations:
    """`numberings` has, under a description, each way in which the model may count classes."""

    source: str
    samples: Sequence[str]
    boxes_of: Callable[[int, Example], list[Annotation]]
    numberings: Mapping[str, Numbering]
    notices: Sequence[str]


def read_coco(path: Path, data: Listing, names: Sequence[str]) -> Annotations:
    def slim(entry: dict[str, Any]) -> dict[str, Any]:
        entry.pop("segmentation", None)  # These are most of a file.
        return entry

    try:
        whole = json.loads(listing.read_text(path), object_hook=slim)
        photos = sorted(whole["images"], key=lambda photo: photo["id"])
        categories = {int(each["id"]): str(each["name"]) for each in whole["categories"]}
        boxes: dict[object, list[tuple[float, ...]]] = {photo["id"]: [] for photo in photos}
        for each in whole["annotations"]:
            category, box = int(each["category_id"]), np.array(each["bbox"], float).reshape(4)
            is_box = np.isfinite(box).all() and box[2:].min() >= 0
            if not is_box or each["image_id"] not in boxes or category not in categories:
                raise ValueError(f"annotation {each.get('id')} has a bad box, image or category")
            boxes[each["image_id"]].append((category, int(each.get("iscrowd") or 0), *box.tolist()))
        files = [str(photo["file_name"]) for photo in photos]
        sizes = [(int(p.get("width") or 0), int(p.get("height") or 0)) for p in photos]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not in COCO's format: {reason}.") from None
    known, held = Names(data.samples), [np.array(boxes[photo["id"]]) for photo in photos]
    samples = [known.one(file, str(path)) for file in files]
    if len(set(samples)) < len(samples) or len(boxes) < len(photos):
        raise InputError(f"{path} lists an image or an image's id twice. Keep one.")

    def boxes_of(at: int, example: Example) -> list[Annotation]:
        if all(sizes[at]) and sizes[at] != example.size:
            raise InputError(
                f"{path} gives {example.file} the size {sizes[at]}, and upright it is "
                f"{example.size}. Use the photos that were annotated."
            )
        return [
            {"category_id": int(category), "iscrowd": int(crowd), "bbox": box}
            for category, crowd, *box in held[at].tolist()
        ]

    notices = listing.left_out(data.samples, set(samples), path)
    return Annotations(str(path), samples, boxes_of, _numberings(categories, names, path), notices)


def read_yolo(held: Listing, data: Listing) -> Annotations | None:
    """A photo with no file has nothing in it. None if no photo has one."""
    known, found = Names(data.samples), dict[str, str]()
    files = [
        file
        for file in held.ending_in(".txt")
        if known.matches(file[:-4])
        or not posixpath.basename(file).casefold().startswith(_NOT_LABELS)
    ]
    if not any(known.matches(file[:-4]) for file in files):
        return None
    for file in files:
        # As Ultralytics has them: images/val/a.jpg and labels/val/a.txt, or val/images/a.jpg.
        name = "/".join("images" if part == "labels" else part for part in file[:-4].split("/"))
        photo = known.one(name, str(held.folder / file))
        if found.setdefault(photo, file) != file:
            raise InputError(f"{photo} has two label files, {found[photo]} and {file}. Keep one.")
        _yolo_rows(held.folder / file)  # A mistake is better told before the work.

    def boxes_of(at: int, example: Example) -> list[Annotation]:
        file, scale = found.get(data.samples[at]), np.tile(example.size or (1, 1), 2)
        return [
            {"category_id": number, "iscrowd": 0, "bbox": (box * scale).tolist()}
            for number, box in (_yolo_rows(held.folder / file) if file else ())
        ]

    bare = [sample for sample in data.samples if sample not in found]
    notices = [
        f"{len(bare)} of {len(data.samples)} photos have no label file, such as {first}. "
        "As in YOLO, they count as having nothing in them."
        for first in bare[:1]
    ]
    source = str(held.folder / posixpath.commonpath([posixpath.dirname(f) for f in files]))
    return Annotations(source, data.samples, boxes_of, {"": None}, notices)


def _yolo_rows(path: Path) -> list[tuple[int, Any]]:
    """Each class and its box: left, top, width and height, as shares of the photo."""
    rows = []
    for line, text in enumerate(listing.read_text(path).split("\n"), start=1):
        cells = text.partition("#")[0].replace(";", " ").split()
        if len(cells) in range(1, 5) or any(cell.endswith(",") for cell in cells):
            cells = " ".join(cells).replace(",", " ").split()
        if not cells:
            continue
        try:
            number, *values = (float(cell.replace(",", ".")) for cell in cells)
            points = np.reshape(values, (-1, 2))
            is_inside = len(points) > 1 and (np.abs(points - 0.5) <= 0.5 + _SLACK).all()
            if not (is_inside and number.is_integer() and 0 <= number < 2**16):
                raise ValueError
        except ValueError:
            raise InputError(
                f"Line {line} of {path} is {text.strip()[:60]!r}. It must have a class's number, "
                "and the box's centre, width and height as shares of the photo, from 0 to 1."
            ) from None
        if len(points) == 2:
            rows.append((int(number), np.r_[points[0] - points[1] / 2, points[1]]))
        else:  # an outline
            rows.append((int(number), np.r_[points.min(0), np.ptp(points, axis=0)]))
    return rows


def _numberings(
    categories: Mapping[int, str], names: Sequence[str], path: Path
) -> dict[str, Numbering]:
    """Models trained on one file differ: torchvision's give its ids, and YOLO's count from 0."""
    if names:
        ids = {classes.plain(name): number for number, name in categories.items()}
        if unknown := ids.keys() - set(map(classes.plain, names)):
            raise InputError(f"{path} has the category {min(unknown)!r}, which --labels lacks.")
        return {"": {at: ids.get(classes.plain(name), -1) for at, name in enumerate(names)}}
    if sorted(categories) == list(range(len(categories))):
        return {"": None}
    return {"their ids": None, "their order, from 0": dict(enumerate(sorted(categories)))}

"""Small models of each task, and their datasets."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from PIL import Image

from farm.evaluation.dataset import Dataset
from farm.vision.images import Preprocessing
from tests.support import networks

PLAIN_PIXELS = Preprocessing(pixels="0..1")
COLOURS = ("red", "lime", "blue")


def colour_classifier(path):
    """A photo's class is its strongest colour."""
    text = "g (float[1,3,8,8] x) => (float[1,3] y) { p = GlobalAveragePool (x) y = Flatten (p) }"
    return networks.save(path, text)


def colour_segmenter(path, classes=3):
    text = f"g (float[1,3,8,12] x) => (float[1,{classes},8,12] y) {{ y = Conv (x, w) }}"
    return networks.save(path, text, {"w": np.eye(classes, 3, dtype="f").reshape(-1, 3, 1, 1)})


def detector(path):
    """Its 20 boxes mean nothing."""
    text = "g (float[1,3,10,4] x) => (float[1,20,6] y) { y = Reshape (x, shape) }"
    return networks.save(path, text, {"shape": np.array([1, 20, 6])})


def write(path, content=""):
    """Text, bytes, JSON, an image, or for a photo's name a colour."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        content = json.dumps(content)
    if isinstance(content, np.ndarray):
        Image.fromarray(content.astype(np.uint8)).save(path)
    elif isinstance(content, Image.Image):
        content.save(path)
    elif path.suffix.lower() in (".png", ".jpg"):
        Image.new("RGB", (24, 16), content or "red").save(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def dataset(model, annotations=None, names=None, how=PLAIN_PIXELS):
    names = names and write("names.txt", "\n".join(names))
    return Dataset(Path("data"), model, [], how, annotations and Path(annotations), names)


def labels_of(found):
    return {each.file.name: each.label for each in map(found.example, range(len(found)))}


def coco_map(truth, detections):
    """pycocotools' mAP, and that at an IoU of 0.5."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with redirect_stdout(io.StringIO()):
        labels = COCO(str(truth))
        judge = COCOeval(labels, labels.loadRes(detections), "bbox")
        judge.evaluate()
        judge.accumulate()
        judge.summarize()
    return judge.stats[:2].tolist()

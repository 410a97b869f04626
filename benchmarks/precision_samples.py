"""Real inputs that packages ship: photos, and English from Python's own manual."""

import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image

from farm.sources import downloads

PHOTOS = (
    *("skimage/data/astronaut.png", "skimage/data/chelsea.png", "skimage/data/coffee.png"),
    *("skimage/data/rocket.jpg", "skimage/data/motorcycle_left.png"),
    *("sklearn/datasets/images/china.jpg", "sklearn/datasets/images/flower.jpg"),
)
# Unlike those in kind as well: grey, or from a telescope or a microscope.
OTHER_PHOTOS = tuple(
    f"skimage/data/{name}"
    for name in (
        *("camera.png", "coins.png", "brick.png", "grass.png", "clock_motion.png"),
        *("hubble_deep_field.jpg", "ihc.png", "retina.jpg"),
    )
)
VOCABULARY = "hf://sentence-transformers/all-MiniLM-L6-v2/vocab.txt"


def save_crops(folder: Path, photos: Sequence[str], count: int, seed: int) -> Path:
    """Random squares, of half a photo's shorter side or more."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.RandomState(seed)
    for number in range(count):
        package, _, name = photos[number % len(photos)].partition("/")
        found = importlib.util.find_spec(package)
        assert found and found.origin
        photo = Image.open(Path(found.origin).parent / name)
        side = int(min(photo.size) * random.uniform(0.5, 1))
        left, top = (random.randint(extent - side + 1) for extent in photo.size)
        square = photo.crop((left, top, left + side, top + side)).convert("RGB")
        square.resize((256, 256)).save(folder / f"{number:02}.png")
    return folder


def save_passages(folder: Path, tokens: int, count: int, seed: int) -> Path:
    """As BERT's inputs, padded from half their length or more. Rare words are left out."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = downloads.fetch_file(VOCABULARY).read_text(encoding="utf-8").split("\n")
    ids = {word: number for number, word in enumerate(lines)}
    words = re.findall(r"[a-z]+|[.,]", " ".join(topics.values()).lower())
    text, random = [ids[word] for word in words if word in ids], np.random.RandomState(seed)
    for number in range(count):
        start, length = random.randint(len(text) - tokens), random.randint(tokens // 2, tokens - 1)
        passage = np.zeros((1, tokens), np.int64)
        passage[0, : length + 2] = [ids["[CLS]"], *text[start : start + length], ids["[SEP]"]]
        np.savez(
            folder / f"{number:02}.npz",
            input_ids=passage,
            attention_mask=passage.clip(max=1),
            token_type_ids=0 * passage,
        )
    return folder

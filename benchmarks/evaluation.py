"""What `farm eval` costs on this machine as a device, beyond the model and decoding the photos.

The time runs from the first answers to the last; starting is given apart. Below float32, the
float32 pass on the host counts as the model's own time too. Memory is of the command's process.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil
from PIL import Image

import farm
from benchmarks.markdown import print_table
from benchmarks.precision_samples import PHOTOS, save_crops
from farm.evaluation.dataset import Dataset
from farm.frontend.loading import load_model
from farm.networks import reference

_TINY = "g (float[1,3,32,32] x) => (float[1,3] y) { p = GlobalAveragePool (x) y = Flatten (p) }"
_PIXELS = farm.Preprocessing(pixels="imagenet")
_DISTINCT, _TIMED = 48, 96


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evaluation", description=__doc__)
    parser.add_argument("--model", default="mobilenetv2")
    parser.add_argument("--precisions", nargs="*", default=["float32", "int8"])
    parser.add_argument("--photos", type=int, default=800, help="for the time")
    parser.add_argument("--most-photos", type=int, default=50_000, help="for the memory")
    given = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["FARM_HOME"] = str(folder / "home")
        crops = save_crops(folder / "crops", PHOTOS[-2:], _DISTINCT, 0)
        data = _dataset(folder / "data", crops, given.photos, (500, 375))  # ImageNet's usual size
        headings = "Precision", "Model, ms", "Float32, ms", "Decoding, ms", "eval, ms", "Ratio"
        rows = [_time(given.model, each, data, crops, folder) for each in given.precisions]
        print_table((*headings, "Start, s"), rows)

        tiny = folder / "tiny.onnx"
        onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]>{_TINY}'), tiny)
        rows, fresh = [], multiprocessing.get_context("spawn")
        for count in (500, given.most_photos) if given.most_photos else ():
            data = _dataset(folder / f"{count}-photos", crops, count, (32, 32))
            with ProcessPoolExecutor(1, fresh) as process:
                peak = process.submit(_peak_bytes, tiny, data).result()
            rows.append([f"{count:,}", f"{peak / 1e6:.0f}"])
        print_table(("Photos", "Memory, MB"), rows)


def _dataset(folder: Path, crops: Path, count: int, size: tuple[int, int]) -> Path:
    """In three classes. Most files are links to the first few."""
    photos, files = sorted(crops.iterdir()), [folder / f"{n % 3}/{n}.jpg" for n in range(count)]
    for number, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        if number < len(photos):
            Image.open(photos[number]).resize(size).save(file, quality=90)
        else:
            file.hardlink_to(files[number % len(photos)])
    return folder


def _time(source: str, precision: str, data: Path, crops: Path, folder: Path) -> list[str]:
    options: dict[str, Any] = {"threads": 1}
    if precision != "float32":
        options |= {"precision": precision, "calibrate": crops, "preprocessing": _PIXELS}
    library = farm.load(farm.build(source, folder / precision, **options).library.parent)
    model = load_model(source)
    dataset, session = Dataset(data, model, [], _PIXELS), reference.fastest_options(1)
    float32 = reference.Session(model.sample.network, session)
    own = _milliseconds(lambda _: library(*model.sample_inputs))
    exact = _milliseconds(lambda _: float32.run(model.sample.feed)) * (precision != "float32")
    decoding = _milliseconds(lambda at: dataset.example(at % len(dataset)))

    steps, started = list[tuple[int, float]](), time.perf_counter()
    farm.evaluate(
        source,
        data,
        on_progress=lambda done, _: steps.append((done, time.perf_counter())),
        **options | {"preprocessing": _PIXELS},
    )
    (first, begun), (last, ended) = steps[1], steps[-1]
    each = 1e3 * (ended - begun) / (last - first)
    figures = own, exact, decoding, each, each / (own + exact + decoding), begun - started
    return [precision, *(f"{figure:.2f}" for figure in figures)]


def _milliseconds(work: Callable[[int], object]) -> float:
    seconds = []
    for at in range(_TIMED):
        started = time.perf_counter()
        work(at)
        seconds.append(time.perf_counter() - started)
    return 1e3 * float(np.median(seconds))


def _peak_bytes(model: Path, data: Path) -> int:
    sizes, process = [], psutil.Process()
    farm.evaluate(
        model,
        data,
        preprocessing=_PIXELS,
        on_progress=lambda *_: sizes.append(process.memory_info().rss),
    )
    return int(max(sizes))


if __name__ == "__main__":
    main()

"""The quantised networks that are benchmarked, and the photos that calibrate them."""

import importlib.util
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from PIL import Image

from benchmarks import exporting
from farm.frontend import loading
from farm.networks.network import Array

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png")
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def crops(size: int, count: int, normalise: bool, seed: int = 0) -> Array:
    """A batch of random squares from scikit-image's photos, between 0 and 1 or as for ImageNet."""
    package = importlib.util.find_spec("skimage")
    assert package and package.origin
    random, batch = np.random.RandomState(seed), []
    for number in range(count):
        photo = Image.open(Path(package.origin).parent / "data" / PHOTOS[number % len(PHOTOS)])
        side = int(min(photo.size) * random.uniform(0.6, 1))
        left, top = (random.randint(extent - side + 1) for extent in photo.size)
        square = photo.convert("RGB").resize((size, size), box=(left, top, left + side, top + side))
        pixels = np.asarray(square, np.float32) / 255
        batch.append((pixels - _MEAN) / _DEVIATION if normalise else pixels)
    return np.ascontiguousarray(np.transpose(batch, (0, 3, 1, 2)))


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, name: str, batch: Array) -> None:
        self._feeds = ({name: image[None]} for image in batch)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def quantise(original: Path, batch: Array, path: Path, signed: bool = False) -> None:
    """With 7-bit weights, since ONNX Runtime's AVX2 kernels saturate with 8.

    On Arm, its fastest kernels are for `signed` activations.
    """
    model, folded = onnx.load(original), path.with_suffix(".float.onnx")
    (image,) = model.graph.input
    for axis, size in zip(image.type.tensor_type.shape.dim, batch[:1].shape, strict=True):
        axis.dim_value = size
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded)
    onnxruntime.InferenceSession(model.SerializeToString(), options)  # folds the batch norms
    quantization.quantize_static(
        folded,
        path,
        _Calibration(image.name, batch),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


def quantise_products(original: Path, path: Path) -> None:
    """As transformers are published: only products with weights, scaled at run time."""
    quantization.quantize_dynamic(original, path, ["MatMul"], per_channel=True, reduce_range=True)


def _classifier(name: str, size: int) -> Callable[[Path], None]:
    return lambda path: quantise(loading.model_file(name), crops(size, 20, normalise=True), path)


def _yolo(path: Path) -> None:
    photos = crops(640, 5, normalise=False)
    quantise(exporting.export("yolo11n", path.parent, photos), photos, path)


def _minilm(path: Path) -> None:
    shutil.copy(loading.model_file(MINILM), path)


MAKERS = {
    "resnet50.qdq": _classifier("resnet50", 224),
    "mobilenetv2.qdq": _classifier("mobilenetv2", 192),
    "yolo11n.qdq": _yolo,
    "minilm.quantized": _minilm,
}


def model_file(name: str, folder: Path) -> Path:
    """Made on first use."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        MAKERS[name](path)
    return path

"""The networks that are counted, in each precision."""

from pathlib import Path

from benchmarks import int8_models, subjects
from benchmarks.subjects import Subject
from farm.frontend.model import Model
from farm.precision.layers import find_layers
from farm.precision.recipe import Form, Recipe
from farm.precision.rewrite import rewritten

NETWORKS = ("resnet50", "mobilenetv2", "mobilenetv3", "vit_tiny", "yolo11n", "resnet18", "minilm")
PRECISIONS = ("float32", "float16", "int8")


def subject(network: str, precision: str, work: Path) -> Subject:
    """In int8 it is a quantised file. Each runtime makes its own float16 of the float32 file."""
    if precision != "int8" or network not in NETWORKS:
        return _in_float32(network, work)
    if network == "minilm":
        return subjects.subject(
            str(int8_models.model_file("minilm.quantized", work / "int8")), work
        )
    path = work / "int8" / f"{network}.signed.onnx"
    if not path.exists():
        path.parent.mkdir(exist_ok=True, parents=True)
        floats = _in_float32(network, work)
        if network == "vit_tiny":
            int8_models.quantise_products(floats.static_file(), path)
        else:
            (image,) = floats.sample().inputs.values()
            photos = int8_models.crops(image.shape[-1], 2, normalise=network != "yolo11n")
            int8_models.quantise(floats.original_file(), photos, path, signed=True)
    return subjects.subject(str(path), work)


def _in_float32(network: str, work: Path) -> Subject:
    if network != "mobilenetv2":
        return subjects.subject(network, work)
    folder = work.absolute() / "mobilenetv2.192"  # the size at which it is quantised elsewhere
    folder.mkdir(parents=True, exist_ok=True)
    return Subject(network, network, folder, {"data": (1, 3, 192, 192)})


def model(subject: Subject, precision: str) -> Model:
    return in_float16(subject.load()) if precision == "float16" else subject.load()


def in_float16(model: Model) -> Model:
    """Every layer that can take it does."""
    layers = (layer for layer in find_layers(model) if Form.FLOAT16 in layer.forms)
    return rewritten(model, Recipe({layer.output: Form.FLOAT16 for layer in layers}))

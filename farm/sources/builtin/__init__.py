"""The models that farm knows by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from safetensors.numpy import load_file

from farm.errors import DiskFull, FarmError
from farm.host import paths
from farm.sources import downloads
from farm.sources.builtin import minilm, mobilenet, resnet
from farm.sources.builtin.builder import GraphWriter

# Raise this when a change alters the generated files, so that cached ones aren't used.
_REVISION = 1
_IMAGE_SIZES = {"images": 1, "height": 224, "width": 224}


@dataclass(frozen=True)
class BuiltIn:
    """A model that farm knows by name.

    `pretrained` is the address of weights for `write`, or of a whole ONNX model.
    """

    write: Callable[[GraphWriter], onnx.ModelProto]
    pretrained: str | None = None
    takes_image: bool = True
    default_sizes: Mapping[str, int] = field(default_factory=lambda: _IMAGE_SIZES)


BUILT_INS = {
    "resnet50": BuiltIn(resnet.resnet50, "hf://timm/resnet50.a1_in1k/model.safetensors"),
    "resnet18": BuiltIn(resnet.resnet18, "hf://timm/resnet18.a1_in1k/model.safetensors"),
    "resnet50v2": BuiltIn(resnet.resnet50v2),
    "mobilenetv2": BuiltIn(mobilenet.mobilenetv2),
    "minilm": BuiltIn(
        minilm.minilm,
        "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
        takes_image=False,
        default_sizes={"batch_size": 1, "sequence_length": 128},
    ),
}


def built_in_file(name: str, random_weights: bool) -> Path:
    built_in = BUILT_INS[name]
    pretrained = None if random_weights else built_in.pretrained
    if pretrained and pretrained.endswith(".onnx"):
        return _fetch(downloads.fetch_model, pretrained)

    def fill(folder: Path) -> None:
        weights = load_file(_fetch(downloads.fetch_file, pretrained)) if pretrained else None
        model = built_in.write(GraphWriter(weights))
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString(deterministic=True))

    folder = paths.cache() / "models" / f"{name}-{_REVISION}{'' if pretrained else '-random'}"
    return downloads.fetched(folder / f"{name}.onnx", fill)


def _fetch(fetch: Callable[[str], Path], address: str) -> Path:
    try:
        return fetch(address)
    except DiskFull:
        raise
    except FarmError as error:
        raise FarmError(f"{error} To work offline, add --random-weights.") from None

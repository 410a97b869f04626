import numpy as np
import onnx
import pytest

from farm.errors import FarmError, InputError
from farm.frontend.loading import load_model, model_file
from farm.sources.builtin import BUILT_INS

# Stored selections are found by these digests on every farm, so they must never change by accident.
RANDOM = {
    "resnet50": ("9ba8419fe80f", 25_557_032),
    "resnet18": ("16e8a1f74e87", 11_689_512),
    "resnet50v2": ("78c7c5b25586", 25_549_486),
    "mobilenetv2": ("453c0cd5dd95", 3_504_872),
    "minilm": ("5a503f94c4ec", 22_565_376),
}
PRETRAINED = {"resnet18": "971efdb1ae73", "resnet50": "891434b62ce6", "minilm": "759c3cd2b7fe"}


@pytest.mark.parametrize("name", BUILT_INS)
def test_random_weights_are_the_same_everywhere_and_keep_a_sane_scale(name, tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))
    shapes = {"input_ids": (1, 16)} if name == "minilm" else {"data": (2, 3, 64, 96)}
    model = load_model(name.upper(), shapes, random_weights=True)
    path = model_file(name, random_weights=True)
    stored = onnx.load(path).graph.initializer
    path.unlink()
    learnt = [tensor for tensor in stored if tensor.name.endswith((".weight", ".bias"))]
    parameters = sum(np.prod(tensor.dims) for tensor in learnt)

    assert (model.identity.digest[:12], parameters) == RANDOM[name]
    assert model.identity.random_weights
    assert "random weights" in model.notices[-1]
    (output,) = model.reference_outputs
    assert output.shape == ((1, 16, 384) if name == "minilm" else (2, 1000))
    assert 0.3 < output.std() < 10
    first, second = output.reshape(-1, output.shape[-1])[:2]
    assert np.abs(first - second).max() > 0.01 * np.ptp(output), "the answer ignores the input"


def test_default_sizes():
    assert load_model("mobilenetv2").identity.shapes == "data=1x3x224x224"
    assert load_model("minilm", random_weights=True).outputs[0].shape == (1, 128, 384)


def test_a_built_in_model_keeps_its_channels():
    with pytest.raises(InputError, match="can't be 1x4x64x64"):
        load_model("mobilenetv2", {"data": (1, 4, 64, 64)})


@pytest.mark.slow
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_models_are_the_same_everywhere(name):
    try:
        model_file(name)
    except FarmError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    model = load_model(name)
    assert (model.identity.digest[:12], model.notices) == (PRETRAINED[name], ())

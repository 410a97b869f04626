"""Pretrained networks that farm has no name for, written as ONNX from their published weights."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper
from safetensors.numpy import load_file

from farm.sources import downloads
from farm.sources.builtin.builder import GraphWriter

MOBILENET = "hf://timm/mobilenetv2_100.ra_in1k/model.safetensors"
VIT = "hf://google/vit-base-patch16-224/model.safetensors"
_STRIDES = (1, 2, 2, 2, 1, 2, 1)
_PATCH, _WIDTH, _HEADS, _LAYERS = 16, 768, 12, 12


def mobilenetv2(size: int) -> onnx.ModelProto:
    stored = load_file(downloads.fetch_file(MOBILENET))
    net = GraphWriter(stored)
    limits = net.constant("zero", 0), net.constant("six", 6)

    def unit(x: str, name: str, norm: str, stride: int = 1, clips: bool = True) -> str:
        outputs, inputs, side, _ = stored[f"{name}.weight"].shape
        groups = outputs if inputs == 1 else 1
        x = net.conv(name, x, (inputs * groups, outputs), side, stride, groups)
        x = net.batch_norm(norm, x, outputs)
        return net.node("Clip", f"{name}.clip", x, *limits) if clips else x

    x = unit("data", "conv_stem", "bn1", stride=2)
    x = unit(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1")
    x = unit(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2", clips=False)
    blocks = {name.partition(".conv_pwl")[0] for name in stored if ".conv_pwl" in name}
    for name in sorted(blocks):
        stage, place = map(int, name.split(".")[1:])
        y = unit(x, f"{name}.conv_pw", f"{name}.bn1")
        y = unit(y, f"{name}.conv_dw", f"{name}.bn2", 1 if place else _STRIDES[stage])
        y = unit(y, f"{name}.conv_pwl", f"{name}.bn3", clips=False)
        x = net.node("Add", f"{name}.add", y, x) if place else y
    x = net.node("GlobalAveragePool", "pool", unit(x, "conv_head", "bn2"))
    head = (net.constant(name, stored[name]) for name in ("classifier.weight", "classifier.bias"))
    net.node("Gemm", "logits", net.node("Flatten", "flatten", x), *head, transB=1)
    return _finish(net, [1, 3, size, size], [1, 1000])


def vit(size: int) -> onnx.ModelProto:
    """ViT-B/16. Below 224 pixels it takes evenly spaced ones of its position embeddings."""
    stored, net = load_file(downloads.fetch_file(VIT)), GraphWriter()

    def weights(name: str) -> list[str]:
        return [net.constant(key, stored[key]) for key in (f"{name}.weight", f"{name}.bias")]

    def linear(name: str, x: str) -> str:
        matrix = net.constant(f"{name}.weight", stored[f"{name}.weight"].T)
        bias = net.constant(f"{name}.bias", stored[f"{name}.bias"])
        return net.node("Add", f"{name}.biased", net.node("MatMul", name, x, matrix), bias)

    def norm(name: str, x: str) -> str:
        return net.node("LayerNormalization", name, x, *weights(name), epsilon=1e-12)

    def reshape(x: str, *shape: int) -> str:
        return net.node("Reshape", f"{x}.reshaped", x, net.constant(f"{x}.shape", shape, "int64"))

    def transpose(x: str, *order: int) -> str:
        return net.node("Transpose", f"{x}.transposed", x, perm=order)

    def attention(name: str, x: str) -> str:
        query, key, value = (
            reshape(linear(f"{name}.attention.{role}", x), 1, -1, _HEADS, _WIDTH // _HEADS)
            for role in ("query", "key", "value")
        )
        pair = transpose(query, 0, 2, 1, 3), transpose(key, 0, 2, 3, 1)
        y = net.node("Mul", f"{name}.scaled", net.node("MatMul", f"{name}.scores", *pair), root)
        y = net.node("Softmax", f"{name}.softmax", y, axis=-1)
        y = net.node("MatMul", f"{name}.context", y, transpose(value, 0, 2, 1, 3))
        return linear(f"{name}.output.dense", reshape(transpose(y, 0, 2, 1, 3), 1, -1, _WIDTH))

    root = net.constant("root", 1 / math.sqrt(_WIDTH // _HEADS))
    patches = weights("vit.embeddings.patch_embeddings.projection")
    x = net.node("Conv", "patches", "data", *patches, strides=[_PATCH] * 2)
    token = net.constant("token", stored["vit.embeddings.cls_token"])
    x = net.node("Concat", "tokens", token, transpose(reshape(x, 1, _WIDTH, -1), 0, 2, 1), axis=1)
    steps = np.linspace(0, 13, size // _PATCH).round().astype(int)
    places = [0, *(1 + 14 * steps[:, None] + steps).ravel()]
    positions = net.constant("positions", stored["vit.embeddings.position_embeddings"][:, places])
    x = net.node("Add", "embeddings", x, positions)
    for name in (f"vit.encoder.layer.{index}" for index in range(_LAYERS)):
        y = attention(f"{name}.attention", norm(f"{name}.layernorm_before", x))
        x = net.node("Add", f"{name}.attended", y, x)
        y = linear(f"{name}.intermediate.dense", norm(f"{name}.layernorm_after", x))
        y = linear(f"{name}.output.dense", net.node("Gelu", f"{name}.gelu", y))
        x = net.node("Add", f"{name}.result", y, x)
    x = net.node("Gather", "first", norm("vit.layernorm", x), net.constant("0", 0, "int64"), axis=1)
    net.node("Gemm", "logits", x, *weights("classifier"), transB=1)
    return _finish(net, [1, 3, size, size], [1, 1000])


def perceptron(matrices: list[np.ndarray], biases: list[np.ndarray], rows: int) -> onnx.ModelProto:
    net, x = GraphWriter(), "data"
    for number, (matrix, bias) in enumerate(zip(matrices, biases, strict=True)):
        x = net.node("Relu", f"relu{number}", x) if number else x
        layer = net.constant(f"matrix{number}", matrix), net.constant(f"bias{number}", bias)
        x = net.node("Gemm", f"layer{number}", x, *layer)
    net.node("Identity", "logits", x)
    return _finish(net, [rows, len(matrices[0])], [rows, len(biases[-1])])


def _finish(net: GraphWriter, data: list[int], logits: list[int]) -> onnx.ModelProto:
    inputs = [helper.make_tensor_value_info("data", TensorProto.FLOAT, data)]
    model = net.finish(
        inputs, [helper.make_tensor_value_info("logits", TensorProto.FLOAT, logits)], 20
    )
    model.ir_version = 9
    return model


def model_file(name: str, size: int, folder: Path) -> Path:
    """Made on first use."""
    path = folder / f"{name}-{size}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save({"mobilenetv2": mobilenetv2, "vit": vit}[name](size), path)
    return path

"""MiniLM-L6, a six-layer BERT encoder, for when its published ONNX file is out of reach."""

import math

import onnx
from onnx import TensorProto, helper

from farm.sources.builtin.builder import GraphWriter

_LAYERS, _HEADS, _WIDTH, _FEED_FORWARD = 6, 12, 384, 1536
_VOCABULARY, _POSITIONS = 30522, 512


def minilm(net: GraphWriter) -> onnx.ModelProto:
    one = net.constant("one", 1)
    mask = net.node("Cast", "mask.float", "attention_mask", to=TensorProto.FLOAT)
    mask = net.node("Unsqueeze", "mask.heads", mask, net.constant("mask.axes", [1, 2], "int64"))
    mask = net.node("Sub", "mask.padding", one, mask)
    mask = net.node("Mul", "mask.bias", mask, net.constant("mask.penalty", -10000))

    x = _embeddings(net)
    for index in range(_LAYERS):
        name = f"layer.{index}"
        y = _attention(net, f"{name}.attention", x, mask)
        x = _layer_norm(net, f"{name}.norm1", net.node("Add", f"{name}.add1", y, x))
        y = _gelu(net, f"{name}.gelu", _linear(net, f"{name}.up", x, _WIDTH, _FEED_FORWARD), one)
        y = _linear(net, f"{name}.down", y, _FEED_FORWARD, _WIDTH)
        x = _layer_norm(net, f"{name}.norm2", net.node("Add", f"{name}.add2", y, x))
    output = net.node("Identity", "last_hidden_state", x)

    tokens = ["batch_size", "sequence_length"]
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, tokens)
        for name in ("input_ids", "attention_mask", "token_type_ids")
    ]
    hidden = helper.make_tensor_value_info(output, TensorProto.FLOAT, [*tokens, _WIDTH])
    return net.finish(inputs, [hidden], opset=17)


def _embeddings(net: GraphWriter) -> str:
    def table(name: str, rows: int) -> str:
        return net.weight(f"{name}.weight", (rows, _WIDTH), 0.05)

    length = net.node("Shape", "length", "input_ids", start=1)
    start = net.constant("start", [0], "int64")
    positions = net.node("Slice", "positions", table("positions", _POSITIONS), start, length)
    words = net.node("Gather", "words", table("words", _VOCABULARY), "input_ids")
    types = net.node("Gather", "types", table("types", 2), "token_type_ids")
    x = net.node("Add", "embeddings", net.node("Add", "typed_words", words, types), positions)
    return _layer_norm(net, "embeddings.norm", x)


def _attention(net: GraphWriter, name: str, x: str, mask: str) -> str:
    by_head = net.constant(f"{name}.by_head", [0, 0, _HEADS, _WIDTH // _HEADS], "int64")

    def project(role: str, order: list[int]) -> str:
        y = _linear(net, f"{name}.{role}", x, _WIDTH, _WIDTH)
        y = net.node("Reshape", f"{name}.{role}.split", y, by_head)
        return net.node("Transpose", f"{name}.{role}.heads", y, perm=order)

    query, key = project("query", [0, 2, 1, 3]), project("key", [0, 2, 3, 1])
    value = project("value", [0, 2, 1, 3])
    y = net.node("MatMul", f"{name}.scores", query, key)
    y = net.node(
        "Div", f"{name}.scaled", y, net.constant(f"{name}.root", math.sqrt(_WIDTH / _HEADS))
    )
    y = net.node("Softmax", f"{name}.softmax", net.node("Add", f"{name}.masked", y, mask), axis=-1)
    y = net.node("MatMul", f"{name}.context", y, value)
    y = net.node("Transpose", f"{name}.tokens", y, perm=[0, 2, 1, 3])
    y = net.node(
        "Reshape", f"{name}.join", y, net.constant(f"{name}.joined", [0, 0, _WIDTH], "int64")
    )
    return _linear(net, f"{name}.output", y, _WIDTH, _WIDTH)


def _linear(net: GraphWriter, name: str, x: str, width: int, out: int) -> str:
    weight = net.weight(f"{name}.weight", (width, out), math.sqrt(0.5 / width))
    product = net.node("MatMul", f"{name}.product", x, weight)
    return net.node("Add", name, net.weight(f"{name}.bias", (out,), 0.05), product)


def _gelu(net: GraphWriter, name: str, x: str, one: str) -> str:
    y = net.node("Div", f"{name}.scaled", x, net.constant(f"{name}.root", math.sqrt(2)))
    y = net.node("Add", f"{name}.gate", net.node("Erf", f"{name}.erf", y), one)
    y = net.node("Mul", f"{name}.gated", x, y)
    return net.node("Mul", name, y, net.constant(f"{name}.half", 0.5))


def _layer_norm(net: GraphWriter, name: str, x: str) -> str:
    scale = net.weight(f"{name}.weight", (_WIDTH,), 0.1, mean=1)
    bias = net.weight(f"{name}.bias", (_WIDTH,), 0.05)
    return net.node("LayerNormalization", name, x, scale, bias, epsilon=1e-12)

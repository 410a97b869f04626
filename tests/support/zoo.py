"""The onnx package's nine weightless zoo networks, given random weights."""

import math
from pathlib import Path

import onnx
from onnx import numpy_helper

from farm.sources.builtin.builder import random_array

NAMES = (
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
)


def write_zoo_network(name, folder):
    """Replaces each ConstantOfShape, which stands for a weight, and returns the file's path."""
    light = Path(onnx.__file__).parent / "backend/test/data/light" / f"light_{name}.onnx"
    model = onnx.load(light)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    stand_ins = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    layers = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    readers = {value: (node, place) for node in layers for place, value in enumerate(node.input)}

    # The smallest weights are still the trained ones, whose scales suit no random neighbours.
    trained = [tensor for tensor in graph.initializer if tensor.data_type == tensor.FLOAT]
    shapes = {tensor.name: tuple(tensor.dims) for tensor in trained}
    for tensor in trained:
        graph.initializer.remove(tensor)
    for node in stand_ins:
        shapes[node.output[0]] = tuple(numpy_helper.to_array(constants[node.input[0]]).tolist())

    for weight, shape in shapes.items():
        values = random_array(weight, shape, *_deviation_and_mean(weight, shape, readers))
        graph.initializer.append(numpy_helper.from_array(values, weight))
    del graph.node[:]
    graph.node.extend(layers)
    model.ir_version = 4  # from which an initializer needn't be an input

    path = Path(folder) / f"{name}.onnx"
    onnx.save(model, path)
    return path


def _deviation_and_mean(weight, shape, readers):
    """Scales that keep activations near 1, so that the last softmax is neither flat nor one-hot."""
    node, place = readers.get(weight, (onnx.NodeProto(), 0))
    if node.op_type == "Unsqueeze":
        node, place = readers[node.output[0]]
    if node.op_type == "Reshape":  # a classifier's matrix
        return math.sqrt(1 / shape[-1]), 0
    if node.op_type in ("Conv", "Gemm") and place == 1:
        return math.sqrt(1.7 / math.prod(shape[1:])), 0
    if node.op_type == "BatchNormalization" and place == 1:
        follower, _ = readers[node.output[0]]
        gain = {"Sum": 0.2, "Concat": 0.5}.get(follower.op_type, 1)
        return 0.1 * gain, gain
    if node.op_type == "Mul" or (node.op_type == "BatchNormalization" and place == 4):
        return 0.1, 1
    return 0.1, 0

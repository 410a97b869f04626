"""Random small graphs, compiled with default and other configs, against ONNX Runtime."""

import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.backends import space
from farm.compiler.interpret import check_import
from farm.compiler.lowering import lower
from farm.models.loading import load_model
from tests.support import quantised
from tests.support.kernels import compiled, host_machine
from tests.support.networks import save

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 17)


class Draft:
    """A chain of nodes on four-dimensional tensors, which may also read earlier results."""

    def __init__(self, draw):
        self.draw, self.lines, self.weights = draw, [], {}
        self.shapes = {"x": (draw.randint(1, 2), *(draw.choice(SIZES) for _ in range(3)))}
        self.last = "x"

    @property
    def shape(self):
        return self.shapes[self.last]

    def weight(self, value):
        """A tuple is a shape to fill, and a list holds integers."""
        name = f"w{len(self.weights)}"
        self.weights[name] = value if isinstance(value, tuple) else np.array(value)
        return name

    def add(self, op, *others, shape=None, **attributes):
        name = f"t{len(self.lines)}"
        listed = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        arguments = ", ".join([self.last, *others])
        self.lines.append(f"{name} = {op} {f'<{listed}>' if listed else ''} ({arguments})")
        self.shapes[name], self.last = tuple(shape or self.shape), name

    def resized(self, axis, size):
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def window(self, most_padding):
        """A window that fits, its attributes and the size of its result."""
        draw, sides = self.draw, self.shape[2:]
        window = [draw.randint(1, min(side, 4)) for side in sides]
        window = [3, 3] if min(sides) > 2 and draw.random() < 0.4 else window
        pads = [draw.randint(0, most_padding or side - 1) for side in window * 2]
        strides = draw.choice([[1, 1], [draw.randint(1, 3) for _ in sides]])
        size = [(sides[a] + pads[a] + pads[a + 2] - window[a]) // strides[a] + 1 for a in (0, 1)]
        return window, {"pads": pads, "strides": strides}, size


def conv(g):
    window, attributes, size = g.window(most_padding=g.draw.choice((0, 4)))
    batches, channels = g.shape[:2]
    groups = g.draw.choice([n for n in (1, 1, 2, channels) if channels % n == 0])
    filters = groups * g.draw.choice((1, 3) if groups > 2 else SIZES)
    weights = g.weight((filters, channels // groups, *window)), g.weight((filters,))
    g.add("Conv", *weights, shape=(batches, filters, *size), group=groups, **attributes)


def transposed_conv(g):
    window, strides, dilations = ([g.draw.randint(1, n) for _ in range(2)] for n in (3, 2, 2))
    size = [
        (g.shape[2 + a] - 1) * strides[a] + (window[a] - 1) * dilations[a] + 1 for a in range(2)
    ]
    weights = g.weight((g.shape[1], 5, *window))
    shape = (g.shape[0], 5, *size)
    g.add("ConvTranspose", weights, shape=shape, strides=strides, dilations=dilations)


def pool(g):
    window, attributes, size = g.window(most_padding=0)
    op = g.draw.choice(("MaxPool", "AveragePool"))
    g.add(op, shape=(*g.shape[:2], *size), kernel_shape=window, **attributes)


def product(g):
    columns = g.draw.choice(SIZES)
    batches = g.draw.choice([(), g.shape[1:2]])
    g.add("MatMul", g.weight((*batches, g.shape[3], columns)), shape=g.resized(3, columns))


def transpose(g):
    order = g.draw.sample(range(4), 4)
    g.add("Transpose", shape=[g.shape[axis] for axis in order], perm=order)


def reshape(g):
    batches, channels, height, width = g.shape
    shape = g.draw.choice([[batches, channels * height, 1, width], [1, width, batches, -1]])
    shape[3] = math.prod(g.shape) // math.prod(shape[:3])
    g.add("Reshape", g.weight(shape), shape=shape)


def cut(g):
    axis, step = g.draw.randrange(4), g.draw.choice((1, 2, -1))
    start, end = g.draw.randrange(g.shape[axis]), 10**6 * step
    size = len(range(g.shape[axis])[start:end:step])
    g.add("Slice", *(g.weight([n]) for n in (start, end, axis, step)), shape=g.resized(axis, size))


def pad(g):
    pads = [g.draw.choice((0, 0, 1, 2)) for _ in range(8)]
    shape = [size + pads[axis] + pads[axis + 4] for axis, size in enumerate(g.shape)]
    g.add("Pad", g.weight(pads), shape=shape)


def concat(g):
    axis = g.draw.randrange(4)
    other = g.draw.choice([name for name, shape in g.shapes.items() if shape == g.shape])
    g.add("Concat", other, shape=g.resized(axis, 2 * g.shape[axis]), axis=axis)


def binary(g):
    fitting = [
        name
        for name, shape in g.shapes.items()
        if all(size in (1, own) for size, own in zip(shape, g.shape, strict=True))
    ]
    shape = tuple(g.draw.choice((1, size)) for size in g.shape[g.draw.randrange(4) :])
    other = g.draw.choice(fitting) if g.draw.random() < 0.5 else g.weight(shape)
    g.add(g.draw.choice(("Add", "Sub", "Mul", "Max", "Min", "PRelu")), other)


def unary(g):
    g.add(g.draw.choice(("Relu", "Sigmoid", "Tanh", "Erf", "Abs", "HardSwish", "LeakyRelu", "Elu")))


def reduce(g):
    axis, op = g.draw.randrange(4), g.draw.choice(("ReduceMean", "ReduceMax", "ReduceMin"))
    g.add(op, shape=g.resized(axis, 1), axes=[axis])


def normalise(g):
    match g.draw.randrange(4):
        case 0:
            g.add("Softmax", axis=g.draw.randrange(4))
        case 1:
            g.add("LayerNormalization", g.weight(g.shape[3:]))
        case 2:
            g.add("InstanceNormalization", g.weight(g.shape[1:2]), g.weight(g.shape[1:2]))
        case 3:
            variance = g.weight(np.ones(g.shape[1], np.float32))
            g.add("BatchNormalization", *(g.weight(g.shape[1:2]) for _ in range(3)), variance)


LAYERS = (
    *(conv, conv, conv, transposed_conv, pool, product, transpose, reshape, cut, pad, concat),
    *(binary, binary, binary, unary, unary, reduce, normalise),
)


def in_bytes(draw, text, weights):
    """With or without a scale for each channel, signed or not, and in 7 bits or 8."""
    kinds = quantised.QuantType.QUInt8, quantised.QuantType.QInt8
    activations = draw.choice(kinds)
    return quantised.static(
        text,
        weights,
        activation_type=activations,
        weight_type=draw.choice((activations, kinds[1])),
        per_channel=draw.random() < 0.7,
        reduce_range=draw.random() < 0.5,
    )


FORMS = {
    "float32": lambda draw, text, weights: save("random.onnx", text, weights),
    "int8": in_bytes,
    "float16": lambda draw, text, weights: quantised.half(text, weights),
}


def check_graph(seed, form):
    draw = random.Random(seed)
    g = Draft(draw)
    for _ in range(draw.randint(2, 7)):
        draw.choice(LAYERS)(g)
    outputs = ", ".join(dict.fromkeys([g.last, draw.choice(list(g.shapes)[1:])]))
    text = f"g (float{list(g.shapes['x'])} x) => ({outputs}) {{ {' '.join(g.lines)} }}"
    model = load_model(FORMS[form](draw, text, g.weights))
    assert model.outputs[0].shape == g.shape
    program, threads = lower(model), draw.randint(1, 2)
    check_import(model, program)
    others = {
        task_id: draw.choice(space.configs(kernel.task, host_machine(threads)))
        for task_id, kernel in program.kernels.items()
    }
    for configs in ({}, others):
        problem = compiled(model, program, threads, configs).agreement().problem
        assert problem is None, (text, configs)


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_random_graphs_agree(seed):
    check_graph(seed, "float32")


@pytest.mark.parametrize("form", ["int8", "float16"])
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32))
def test_random_graphs_agree_in_narrow_types(seed, form):
    check_graph(seed, form)

"""Small models with what makes a file hard to write for an NPU, and ways to look at such a file."""

import numpy as np
import onnx
import onnxruntime

from farm.exporting.exporter import Exporter
from farm.frontend.loading import load_model
from farm.networks import reference
from farm.networks.network import network_of
from farm.precision import simulation
from farm.precision.samples import Samples
from farm.verify.quantisation_error import quantisation_error
from tests.support import networks, precision


def _number(value, dtype=np.float32):
    return np.array(value, dtype)


def uneven_cnn(path):
    """The stem's channels differ 16-fold in size, and one channel has a bias but no weights."""
    text = """
    uneven (float[1,3,14,14] data) => (float[1,10] scores) {
        [stem] stem = Conv <pads = [1,1,1,1]> (data, w1, b1)
        active = Relu (stem)
        pool = MaxPool <kernel_shape = [2,2], strides = [2,2]> (active)
        [wide] wide = Conv (pool, w2, b2)
        clipped = Clip (wide, zero, six)
        [depthwise] depthwise = Conv <pads = [1,1,1,1], group = 16> (clipped, w3)
        sum = Add (depthwise, clipped)
        joined = Relu (sum)
        both = Concat <axis = 1> (joined, clipped)
        mean = GlobalAveragePool (both)
        flat = Flatten (mean)
        [head] scores = Gemm <transB = 1> (flat, w4, b4)
    }"""
    random, sizes = np.random.default_rng(1), np.geomspace(1, 16, 16)
    stem = random.standard_normal((16, 3, 3, 3)) / 5 * sizes[:, None, None, None]
    wide = random.standard_normal((16, 16, 1, 1)) / 2 / sizes[:, None, None]
    wide[0] *= 1e-20
    weights = {"w1": np.float32(stem), "b1": (16,), "w2": np.float32(wide), "w3": (16, 1, 3, 3)}
    weights |= {"b2": np.ones(16, np.float32), "w4": (10, 32), "b4": (10,)}
    return networks.save(path, text, {**weights, "zero": _number(0), "six": _number(6)})


def detector(path):
    """A batch norm that can't be folded, swish, two ways to enlarge, and boxes beside scores."""
    text = """
    detector (float[1,4,8,8] data) => (float[1,8,256] found) {
        normal = BatchNormalization (data, scale, shift, shift, scale)
        stem = Conv <pads = [1,1,1,1]> (normal, w1)
        gate = Sigmoid (stem)
        active = Mul (stem, gate)
        left, right = Split <axis = 1> (active)
        resized = Resize <mode = "nearest", nearest_mode = "floor",
            coordinate_transformation_mode = "asymmetric"> (left, , twice)
        spread = ConvTranspose <strides = [2,2]> (right, w2, b2)
        leaky = LeakyRelu (spread)
        sum = Add (resized, leaky)
        offsets = Conv (sum, w3)
        boxes = Mul (offsets, stride)
        logits = Conv (sum, w3)
        scores = Sigmoid (logits)
        both = Concat <axis = 1> (boxes, scores)
        found = Reshape (both, rows)
    }"""
    weights = {"w1": (16, 4, 3, 3), "w2": (8, 8, 2, 2), "b2": (8,), "w3": (4, 8, 1, 1)}
    weights |= {"scale": _number([1, 2, 3, 4]), "shift": (4,), "twice": _number([1, 1, 2, 2])}
    weights |= {"stride": _number(32), "rows": _number([1, 8, 256], np.int64)}
    return networks.save(path, text, weights)


def transformer(path):
    """Embeddings, attention with the usual huge mask, a layer norm, and GELU written with Erf."""
    text = """
    encoder (int64[1,8] ids, int64[1,8] mask) => (float[1,8,32] hidden) {
        embedded = Gather (table, ids)
        x = LayerNormalization (embedded, gain, bias)
        [query] product = MatMul (x, w1)
        query = Add (bias, product)
        [key] key = MatMul (x, w2)
        turned = Transpose <perm = [0,2,1]> (key)
        [scores] scores = MatMul (query, turned)
        scaled = Div (scores, depth)
        kept = Cast <to = 1> (mask)
        hides = Sub (one, kept)
        penalty = Mul (hides, lowest)
        masked = Add (scaled, penalty)
        shares = Softmax (masked)
        [context] context = MatMul (shares, x)
        [dense] dense = MatMul (context, w1)
        divided = Div (dense, root)
        erf = Erf (divided)
        total = Add (erf, one)
        double = Mul (dense, total)
        hidden = Mul (double, half)
    }"""
    weights = {"table": (50, 32), "gain": np.ones(32, np.float32), "bias": np.full(32, 0.1, "f")}
    numbers = {"depth": 32**0.5, "one": 1, "lowest": -3.4e38, "root": 2**0.5, "half": 0.5}
    weights |= {name: _number(value) for name, value in numbers.items()}
    return networks.save(path, text, {**weights, "w1": (32, 32), "w2": (32, 32)})


def assorted(path):
    """The other operators that a target lists."""
    text = """
    assorted (float[1,8,8,8] data) => (float[1,8,8,8] out) {
        stem = Conv (data, w1)
        active = HardSwish (stem)
        mean = ReduceMean <axes = [2,3]> (active)
        squeezed = Conv (mean, w2)
        gate = HardSigmoid (squeezed)
        widened = Expand (gate, full)
        gated = Mul (active, widened)
        padded = Pad (gated, pads)
        smooth = AveragePool <kernel_shape = [3,3]> (padded)
        deep = SpaceToDepth <blocksize = 2> (smooth)
        mixed = Conv (deep, w3)
        part = Slice (mixed, start, end, axis)
        bent = Tanh (part)
        limited = Clip (bent, least, most)
        out = DepthToSpace <blocksize = 2> (limited)
    }"""
    weights = {"w1": (8, 8, 1, 1), "w2": (8, 8, 1, 1), "w3": (40, 32, 1, 1)}
    sizes = {"full": [1, 8, 8, 8], "pads": [0, 0, 1, 1] * 2, "start": [4], "end": [36], "axis": [1]}
    weights |= {name: _number(value, np.int64) for name, value in sizes.items()}
    return networks.save(path, text, {**weights, "least": _number(-0.2), "most": _number(0.2)})


MODELS = {
    "uneven": uneven_cnn,
    "detector": detector,
    "transformer": transformer,
    "assorted": assorted,
}


def feeds(model, count, seed, shortest=3):
    if model.inputs[0].dtype == "float32":
        return precision.feeds(model, count, seed)
    random = np.random.default_rng(seed)
    masks = (np.arange(8)[None] < length for length in random.integers(shortest, 9, count))
    return [{"ids": random.integers(50, size=(1, 8)), "mask": np.int64(mask)} for mask in masks]


def exporter_of(model, target, **how):
    named = [(f"{number}.npz", feed) for number, feed in enumerate(feeds(model, 32, 0, **how))]
    return Exporter(model, target, Samples(dict(named[::2]), dict(named[1::2]), "digest"))


def loaded(name, folder):
    return load_model(str(MODELS[name](folder / f"{name}.onnx")))


def on_cpu(data, inputs, is_optimised=False):
    options = reference.fastest_options(1) if is_optimised else reference.plain_options()
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    return [session.run(None, feed) for feed in inputs]


def unseen_error(model, data, run=on_cpu, count=16):
    inputs = feeds(model, count, seed=1)
    return quantisation_error(run(data, inputs), simulation.answers_of(model, inputs))


class File:
    def __init__(self, data):
        network = network_of(onnx.load_from_string(data))
        self.nodes, self.weights = list(network.proto.graph.node), network.weights
        self.makers = {name: node for node in self.nodes for name in node.output}

    def of_type(self, *operators):
        return [node for node in self.nodes if node.op_type in operators]

    def reader(self, name):
        (only,) = (node for node in self.nodes if name in node.input)
        return only

    def grid(self, node):
        """The scale and the zero point of a QuantizeLinear or DequantizeLinear."""
        assert node.op_type.endswith("uantizeLinear")
        return self.weights[node.input[1]], self.weights[node.input[2]]

"""Writes ONNX graphs layer by layer, with stored or random weights."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from farm.errors import FarmError
from farm.networks.network import Array
from farm.networks.writer import Builder


class GraphWriter:
    """An ONNX graph being written. Each method adds a layer and returns its output's name.

    Weights have PyTorch's names. The file's bytes are the model's digest, so nothing here may
    depend on the machine or on a library's version.
    """

    def __init__(self, stored: Mapping[str, Array] | None = None) -> None:
        self._stored, self._new = stored, Builder()

    def node(self, operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        return self._new.add(operator, *inputs, output=name, name=name, **attributes)

    def constant(self, name: str, value: Any, dtype: str = "float32") -> str:
        return self._new.constant(name, np.asarray(value, dtype))

    def weight(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0) -> str:
        """`deviation` and `mean` are those of random weights."""
        if self._stored is None:
            return self.constant(name, random_array(name, shape, deviation, mean))
        if name not in self._stored or self._stored[name].shape != shape:
            raise FarmError(
                f"The downloaded weights have no {name} of shape {shape}. "
                "Delete the downloads folder of FARM_CACHE and try again."
            )
        return self.constant(name, self._stored[name])

    def conv(
        self,
        name: str,
        x: str,
        channels: tuple[int, int],
        size: int,
        stride: int = 1,
        groups: int = 1,
    ) -> str:
        """`channels` is (in, out). Random weights keep the scale of rectified activations."""
        shape = (channels[1], channels[0] // groups, size, size)
        weight = self.weight(f"{name}.weight", shape, math.sqrt(2 / math.prod(shape[1:])))
        geometry = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return self.node("Conv", name, x, weight, group=groups, **geometry)

    def batch_norm(self, name: str, x: str, channels: int, gain: float = 1) -> str:
        """A small `gain` at the end of a residual branch keeps a random network's sums bounded."""
        return self.node(
            "BatchNormalization",
            name,
            x,
            self.weight(f"{name}.weight", (channels,), 0.1 * gain, mean=gain),
            self.weight(f"{name}.bias", (channels,), 0.1 * gain),
            self.weight(f"{name}.running_mean", (channels,), 0.1),
            self.weight(f"{name}.running_var", (channels,), 0.1, mean=1),
            epsilon=1e-5,
        )

    def classifier(
        self, x: str, channels: int, opset: int, batch: int | str = 1
    ) -> onnx.ModelProto:
        """Ends a network from an image called "data" to ImageNet's 1,000 logits."""
        x = self.node("Flatten", "flatten", self.node("GlobalAveragePool", "pool", x))
        weight = self.weight("fc.weight", (1000, channels), math.sqrt(1 / channels))
        self.node("Gemm", "logits", x, weight, self.weight("fc.bias", (1000,), 0.1), transB=1)
        image = helper.make_tensor_value_info("data", TensorProto.FLOAT, [batch, 3, 224, 224])
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [batch, 1000])
        return self.finish([image], [logits], opset)

    def finish(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
        opset: int,
    ) -> onnx.ModelProto:
        weights = [numpy_helper.from_array(a, name) for name, a in self._new.weights.items()]
        graph = helper.make_graph(self._new.nodes, "main", inputs, outputs, weights)
        opsets = [helper.make_opsetid("", opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8, producer_name="farm")


def random_array(seed: str, shape: tuple[int, ...], deviation: float, mean: float = 0) -> Array:
    """Uniform values, the same everywhere: RandomState's stream is frozen, and no libm is used."""
    random = np.random.RandomState(zlib.crc32(seed.encode()))
    values = random.randint(-(2**15), 2**15, shape, np.int16).astype(np.float32)
    values *= np.float32(deviation * math.sqrt(3) / 2**15)
    values += np.float32(mean)
    return values

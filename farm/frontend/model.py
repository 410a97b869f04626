"""A model that is ready to compile."""

from dataclasses import dataclass, field

import onnx

from farm.networks.network import Array, TensorSpec
from farm.records import ModelIdentity
from farm.verify.samples import Sample
from farm.verify.tolerance import Tolerance

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class Model:
    """A cleaned-up graph with static shapes, and the original model's answer to sample inputs.

    `graph` is at opset 17 or later and in topological order. Its initializers and Constant nodes
    have moved to `weights`, every node has the name of one in the user's file, and `tensors`
    describes every value whose shape is static.
    The inputs and outputs keep the original's order.
    `folded` has the user's nodes that are gone, each with the node that took it over.
    """

    identity: ModelIdentity
    graph: onnx.ModelProto
    weights: dict[str, Array]
    tensors: dict[str, TensorSpec]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    sample: Sample
    notices: tuple[str, ...] = ()
    folded: dict[str, str] = field(default_factory=dict)
    pixels: str | None = None  # the name of how it wants photos prepared, where farm knows that

    @property
    def samples(self) -> tuple[Sample, ...]:
        """All that it is checked on."""
        return (self.sample, *self.sample.variations)

    @property
    def tolerance(self) -> Tolerance | None:
        """Only a model whose precision farm has lowered has one."""
        return None

    @property
    def has_float16_products(self) -> bool:
        products = (node for node in self.graph.graph.node if node.op_type in _PRODUCTS)
        results = (self.tensors.get(node.output[0]) for node in products)
        return any(result and result.dtype == "float16" for result in results)

    @property
    def sample_inputs(self) -> tuple[Array, ...]:
        return self.sample.inputs

    @property
    def reference_outputs(self) -> tuple[Array, ...]:
        return self.sample.outputs


def share_weights(model: Model, other: Model) -> None:
    """Replaces each of `model`'s arrays that `other` has too, to free the copy."""
    pairs = (
        (model.weights, other.weights),
        (model.sample.network.weights, other.sample.network.weights),
    )
    for own, theirs in pairs:
        for name in own.keys() & theirs.keys():
            a, b = own[name], theirs[name]
            if (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes():
                own[name] = b

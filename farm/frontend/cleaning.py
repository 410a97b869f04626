"""Folds constants with ONNX Runtime, and batch norms too unless that changes the answer."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx
import onnxruntime

from farm.errors import InputError
from farm.host import disk
from farm.networks import decompositions, halves, opsets, reference
from farm.networks.network import Array, Network, nested_nodes
from farm.networks.origins import node_label
from farm.networks.writer import decompose
from farm.sources import reading
from farm.verify import ties
from farm.verify.compare import agrees

# These passes move, add or drop quantisation, and so change what is rounded.
_REQUANTISING = (
    "DoubleQDQPairsRemover",
    "WeightBiasQuantization",
    "QDQPropagationTransformer",
    "ReluQuantRewrite",
    "ClipQuantRewrite",
    "WhereDummyDq",
)
# These wrap a product in reshapes, or pad a max pool with another value than the model's.
_UNHELPFUL = ("MatMulAddFusion", "Pad_Fusion")
# These reorder arithmetic, which can change a sensitive model's answer.
_ROUNDING = (
    "ConvBNFusion",
    "ConvAddFusion",
    "ConvMulFusion",
    "MatMul_BatchNormalization_Fusion",
    "DivMulFusion",
    "GeluFusionL1",
    "LayerNormFusionL1",
    "CastElimination",
    "TransposeOptimizer",
)
# This can copy a quantiser to before a transpose, where it rounds what other nodes read too.
_MOVING_QUANTISERS = ("TransposeOptimizer",)
_TOLERANCE = 3e-5  # of an output's range: leaves most of the model's error limit to the kernels
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


def refuse_random_operators(network: Network) -> None:
    nodes = nested_nodes(network.proto.graph)
    random = [node_label(node) for node in nodes if node.op_type.startswith(_RANDOM_OPERATORS)]
    if random:
        raise InputError(
            f"The model draws random numbers, in {', '.join(random)}, so its answers can't be "
            "checked. Export it with the random numbers as an input."
        )


def clean(network: Network, inputs: Mapping[str, Array], expected: Sequence[Array]) -> Network:
    """A simpler network of standard operators, which should answer `inputs` with `expected`."""
    converted = decompose(opsets.for_compiler(network), decompositions.BEFORE_RUNTIME)
    in_half = halves.half_tensors(converted)
    if not in_half or not halves.can_widen(converted):
        return _folded(converted, inputs, expected)
    wide, inputs = halves.widen(converted), {n: halves.wide_array(a) for n, a in inputs.items()}
    expected = reference.Session(wide).run(inputs)
    known = {name for node in converted.proto.graph.node for name in node.output} | set(inputs)
    return halves.narrow(_folded(wide, inputs, expected), in_half, known)


def _folded(network: Network, inputs: Mapping[str, Array], expected: Sequence[Array]) -> Network:
    cleaned = _optimised(network, inputs, expected)
    # ONNX Runtime decomposes operators that it has no kernel for only after it has folded.
    if any(_is_foldable(node, cleaned) for node in cleaned.proto.graph.node):
        return _optimised(cleaned, inputs, expected)
    return cleaned


def _optimised(network: Network, inputs: Mapping[str, Array], expected: Sequence[Array]) -> Network:
    """With only the careful passes, if the others change the answer."""
    always = (*_REQUANTISING, *_UNHELPFUL)
    with disk.scratch(prefix="farm-model-") as folder:
        path = folder / "clean.onnx"
        actual = reference.Session(network, _options(path), always).run(inputs)
        is_same = all(map(partial(agrees, limit=_TOLERANCE), actual, expected))
        if not is_same:
            # Ties make most quantised networks differ. They are checked later, layer by layer.
            suspects = _MOVING_QUANTISERS if ties.quantisers(network) else _ROUNDING
            reference.Session(network, _options(path), (*always, *suspects))
        return _read_back(path)


def _is_foldable(node: onnx.NodeProto, network: Network) -> bool:
    if node.op_type == "DequantizeLinear":  # The compiler wants the quantised values.
        return False
    return node.op_type == "Shape" or all(name in network.weights for name in node.input if name)


def _options(path: Path) -> object:
    options = reference.plain_options()
    # Higher levels emit operators that only ONNX Runtime has.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, "clean.data")
    return options


def _read_back(path: Path) -> Network:
    network = reading.take_weights(onnx.load(path, load_external_data=False), path)
    opsets.drop_unused_domains(network.proto)
    opsets.name_nodes(network.proto.graph.node)
    return network

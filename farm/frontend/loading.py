"""From what the user typed to a model that is ready to compile."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from farm.errors import InputError
from farm.frontend import folding
from farm.frontend.exporter import to_onnx
from farm.frontend.importer import Importer, Refused
from farm.frontend.model import Model
from farm.frontend.refusal import refusal
from farm.frontend.typed_model import TypedModel
from farm.networks import cutting, opsets, origins, qdq
from farm.networks import shapes as shaping
from farm.networks.network import Array, Network, TensorSpec, nested_nodes, with_nodes
from farm.networks.shapes import DeclaredInput, Shape
from farm.records import ModelIdentity
from farm.sources import locating
from farm.sources.locating import ModelSource
from farm.verify import original, samples

_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


def model_file(source: ModelSource, random_weights: bool = False) -> Path:
    """The ONNX file, fetched or generated into the cache if need be."""
    return locating.locate(source, random_weights).path


def load_model(
    source: ModelSource,
    shapes: Mapping[str, Shape] | None = None,
    inputs: Mapping[str, Array] | None = None,
    random_weights: bool = False,
    outputs: Sequence[str] | None = None,
) -> Model:
    """`inputs` is real data in place of random samples. Its shapes count as given."""
    found = locating.locate(source, random_weights)
    network, digest = found.read()
    outputs = [outputs] if isinstance(outputs, str) else list(dict.fromkeys(outputs or ()))
    network = cutting.cut_at(network, outputs) if outputs else network
    declared = shaping.declared_inputs(network)
    if found.resizable:
        declared = [_with_open_size(image) for image in declared]
    data = _named(inputs or {}, declared)
    given = _given_shapes(shapes or {}, data, declared)
    specs, notices = shaping.choose_shapes(declared, given, found.default_sizes)
    if found.random_weights:
        notices.append(f"{found.name} has random weights: its speed is real, its answers are not.")

    written = shaping.with_inputs(network, specs)
    inlined = opsets.for_runtime(written)
    _refuse_random_operators(inlined)
    network = qdq.standardise(inlined)
    sample = samples.first_sample(network, specs, data)
    if notice := original.check(found, written, inlined, sample, is_cut=bool(outputs)):
        notices.append(notice)
    if not sample.is_finite:
        notices.append("The model gives NaN or infinity on sample data. --input gives real data.")
    network, typed = _imported(found.name, sample, written)
    shapes_text = ",".join(f"{spec.name}={shaping.format_shape(spec.shape)}" for spec in specs)
    shapes_text += f" -> {','.join(outputs)}" * bool(outputs)
    return Model(
        identity=ModelIdentity(found.name, digest, shapes_text, found.random_weights),
        graph=network.proto,
        weights=network.weights,
        typed=typed,
        inputs=specs,
        outputs=tuple(
            TensorSpec(value.name, array.shape, array.dtype.name)
            for value, array in zip(network.proto.graph.output, sample.outputs, strict=True)
        ),
        sample=sample,
        pixels="imagenet" if found.resizable else None,  # the built-in models of images
        notices=tuple(notices),
        own_nodes=written.proto.graph,
    )


def _imported(name: str, sample: samples.Sample, written: Network) -> tuple[Network, TypedModel]:
    """The typed graph after the passes that hold for every target, also as ONNX."""
    network = opsets.at_least(sample.network, opsets.COMPILER_OPSET)
    outputs = [value.name for value in network.proto.graph.output]
    nodes = cutting.depth_first(network.proto.graph.node, outputs)
    network = Network(with_nodes(network.proto, nodes), network.weights)
    origins.restore_names(network.proto.graph, written.proto.graph)
    try:
        typed = Importer(network).model(outputs)
    except Refused as refused:
        raise InputError(refusal(name, sample.network.proto.graph, *refused.args)) from None
    return to_onnx(folding.fold(typed), network)


def _refuse_random_operators(network: Network) -> None:
    nodes = nested_nodes(network.proto.graph)
    random = [origins.node_label(n) for n in nodes if n.op_type.startswith(_RANDOM_OPERATORS)]
    if random:
        raise InputError(
            f"The model draws random numbers, in {', '.join(random)}, so its answers can't be "
            "checked. Export it with the random numbers as an input."
        )


def _with_open_size(image: DeclaredInput) -> DeclaredInput:
    batch, channels, *_ = image.axes or ()
    axes = (batch if isinstance(batch, str) else "images", channels, "height", "width")
    return dataclasses.replace(image, axes=axes)


def _named(data: Mapping[str, Array], declared: Sequence[DeclaredInput]) -> dict[str, Array]:
    """Data with no name is for the only input."""
    if "" in data and (len(declared) != 1 or len(data) != 1):
        names = ", ".join(each.name for each in declared)
        raise InputError(f"The model's inputs are {names}. Name each: --input NAME=FILE.npy")
    named = {name or declared[0].name: np.asarray(array) for name, array in data.items()}
    shaping.check_names("--input", named, declared)
    return named


def _given_shapes(
    shapes: Mapping[str, Shape], data: Mapping[str, Array], declared: Sequence[DeclaredInput]
) -> dict[str, Shape]:
    shaping.check_names("--shape", shapes, declared)
    given = {name: tuple(shape) for name, shape in shapes.items()}
    for name, array in data.items():
        if given.setdefault(name, array.shape) != array.shape:
            raise InputError(
                f"--shape says that {name!r} is {shaping.format_shape(given[name])}, but its data "
                f"is {shaping.format_shape(array.shape)}. Change one of them."
            )
    return given

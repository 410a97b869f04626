"""Runs a model, or a part of one, in ONNX Runtime on many samples."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx

from farm.errors import InputError
from farm.frontend.exporter import Exporter
from farm.frontend.model import Model
from farm.host import cores
from farm.networks import opsets, reference
from farm.networks.network import Array, Network, TensorSpec, copy_of, reads
from farm.networks.writer import value_info
from farm.precision.layers import Layer
from farm.precision.recipe import Recipe
from farm.precision.rewrite import in_forms, rewritten
from farm.precision.samples import Feed, Samples

_MOST_THREADS = 8  # each holds a sample's tensors


@dataclass(frozen=True, eq=False)
class Piece:
    """One layer, or the nodes between two. `alive` are the tensors that are needed after it."""

    layer: Layer | None
    nodes: tuple[onnx.NodeProto, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    alive: frozenset[str]


class Described(Protocol):
    """A network's tensors of fixed shape, and the types of all of them."""

    @property
    def tensors(self) -> Mapping[str, TensorSpec]: ...

    @property
    def dtypes(self) -> Mapping[str, np.dtype]: ...


class Stage:
    """A piece that is ready to run, with its layer in the recipe's form."""

    def __init__(self, model: Model, piece: Piece, recipe: Recipe | None = None) -> None:
        self.piece = piece
        typed = in_forms(model, [piece.layer], recipe) if piece.layer and recipe else model.typed
        new = Exporter(typed, model.network, piece.nodes, piece.inputs, piece.outputs).new
        ports = ([port(name, model) for name in names] for names in (piece.inputs, piece.outputs))
        self._session = session(new.network(model.graph, *ports))

    def run(self, before: Feed) -> Feed:
        """Takes the tensors that are alive before the piece, and gives those alive after it."""
        piece = self.piece
        results = self._session.run({name: before[name] for name in piece.inputs})
        kept = {name: array for name, array in before.items() if name in piece.alive}
        return kept | dict(zip(piece.outputs, results, strict=True))


def port(name: str, model: Described) -> onnx.ValueInfoProto:
    """Where the data decides a tensor's shape only its type is known, and a sequence has none."""
    if spec := model.tensors.get(name):
        return value_info(name, spec.dtype, spec.shape)
    dtype = model.dtypes.get(name)
    return onnx.ValueInfoProto(name=name) if dtype is None else value_info(name, dtype)


def stages(model: Model, layers: Sequence[Layer]) -> list[Stage]:
    """The float model, cut before and after each layer."""
    by_output = {layer.output: layer for layer in layers}
    groups: list[list[onnx.NodeProto]] = [[]]
    for node in model.graph.graph.node:
        if node.output[0] in by_output:
            groups += [[node], []]
        else:
            groups[-1].append(node)
    alive, found = frozenset(spec.name for spec in model.outputs), []
    for nodes in filter(None, reversed(groups)):
        made = {name for node in nodes for name in node.output}
        read = {name for node in nodes for name in reads(node) if name}
        inputs, outputs = sorted(read - made - model.weights.keys()), sorted(made & alive)
        if outputs:
            layer = by_output.get(nodes[0].output[0])
            piece = Piece(layer, tuple(nodes), tuple(inputs), tuple(outputs), alive)
            found.append(Stage(model, piece))
            alive = (alive - made).union(inputs)
    return found[::-1]


def answers(model: Model, recipe: Recipe, feeds: Sequence[Feed]) -> list[tuple[Array, ...]]:
    """The whole model's outputs for each feed."""
    return answers_of(rewritten(model, recipe), feeds)


def float_answers(model: Model, samples: Samples) -> list[tuple[Array, ...]]:
    """For the judging samples. A real one on which the model gives NaN is refused."""
    found = answers_of(model, list(samples.judging.values()))
    for name, outputs in zip(samples.judging, found, strict=True):
        if samples.digest and any(np.isnan(output).any() for output in outputs):
            raise InputError(f"The model gives NaN for {name}, even in float32. Remove it.")
    return found


def answers_of(model: Model, feeds: Sequence[Feed]) -> list[tuple[Array, ...]]:
    with threads() as pool:
        return list(pool.map(session(model.network).run, feeds))


def session(network: Network) -> reference.Session:
    """Unoptimised, as ONNX Runtime's own integer kernels saturate on AVX2."""
    proto = copy_of(network.proto)
    opsets.name_nodes(proto.graph.node)  # ONNX Runtime needs a unique name for each.
    return reference.Session(Network(proto, network.weights), reference.plain_options())


def threads() -> ThreadPoolExecutor:
    """A thread takes whole samples, so that results don't depend on how many there are."""
    return ThreadPoolExecutor(min(cores.available(), _MOST_THREADS))

"""Samples: inputs of several kinds, each with the answer of the user's own graph."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from farm.errors import InputError
from farm.models import exact, inputs, reference
from farm.models.model import TensorSpec
from farm.models.network import Array, Network, network_of

GIVEN, RANDOM = "the given", "random"


@dataclass(frozen=True)
class Sample:
    """The inputs of `network`, in its order, and ONNX Runtime's outputs for them."""

    network: Network
    kind: str
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]

    @property
    def feed(self) -> dict[str, Array]:
        names = (value.name for value in self.network.proto.graph.input)
        return dict(zip(names, self.inputs, strict=True))

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in self.outputs)

    def exact_tensors(self) -> Iterator[tuple[str, exact.Exact]]:
        """Made-up inputs are disturbed too: nobody needs the model to be stable on them."""
        return exact.evaluate(self.network, self.feed, disturb_inputs=self.kind != GIVEN)

    @cached_property
    def exact_outputs(self) -> list[exact.Exact | None]:
        """None for an output that can't be worked out in float64."""
        names = [value.name for value in self.network.proto.graph.output]
        found = {name: tensor for name, tensor in self.exact_tensors() if name in names}
        return [found.get(name) for name in names]

    def variations(self) -> list["Sample"]:
        """Those of the other kinds of input on which the model gives numbers."""
        session, found = reference.Session(self.network, reference.plain_options()), []
        for kind in inputs.VARIATIONS:
            if kind == self.kind or not (varied := inputs.vary(self.feed, kind)):
                continue
            feed = {**self.feed, **varied}
            with contextlib.suppress(InputError):
                found.append(Sample(self.network, kind, tuple(feed.values()), session.run(feed)))
        return [sample for sample in found if sample.is_finite]


def first_sample(
    network: Network, specs: Sequence[TensorSpec], given: Mapping[str, Array]
) -> Sample:
    """The given data, and random data for the other inputs."""
    session = reference.Session(network, reference.plain_options())
    for positive in (False, True):
        feed = inputs.sample_inputs(network, specs, given, positive)
        sample = Sample(
            network, GIVEN if given else RANDOM, tuple(feed.values()), session.run(feed)
        )
        if sample.is_finite:
            break
    return sample


def node_sample(serialised: bytes, arrays: Sequence[Array]) -> Sample:
    """For a small model that farm has made itself, and made-up inputs."""
    network = network_of(onnx.load_from_string(serialised))
    feed = dict(zip((value.name for value in network.proto.graph.input), arrays, strict=True))
    outputs = reference.Session(network, reference.plain_options()).run(feed)
    return Sample(network, RANDOM, tuple(arrays), outputs)

"""Samples: inputs of several kinds, each with the answer of the user's own graph."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from farm.errors import InputError
from farm.networks import discontinuities, halves, reference
from farm.networks.network import Array, Network, TensorSpec, nested_nodes, network_of
from farm.verify import exact, inputs, products, ties

GIVEN, RANDOM, ALTERED = "the given", "random", "altered"
_SEEDS, _SHAKEN_RUNS = 6, 2


@dataclass(frozen=True)
class Sample:
    """The inputs of `network`, in its order, and ONNX Runtime's outputs for them.

    A variation knows the model's `first` sample, from which it was made.
    """

    network: Network
    kind: str
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    first: "Sample | None" = None

    @property
    def feed(self) -> dict[str, Array]:
        names = (value.name for value in self.network.proto.graph.input)
        return dict(zip(names, self.inputs, strict=True))

    @property
    def is_made_up(self) -> bool:
        return self.kind != GIVEN

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in self.outputs)

    def exact_tensors(self) -> Iterator[tuple[str, exact.Exact]]:
        """Made-up inputs are disturbed too: nobody needs the model to be stable on them."""
        return exact.evaluate(self.network, self.feed, disturb_inputs=self.is_made_up)

    @cached_property
    def exact_outputs(self) -> list[exact.Exact | None]:
        """None for an output that can't be worked out in float64."""
        names = [value.name for value in self.network.proto.graph.output]
        found = {name: tensor for name, tensor in self.exact_tensors() if name in names}
        return [found.get(name) for name in names]

    @cached_property
    def is_quantised(self) -> bool:
        return bool(ties.quantisers(self.network))

    @cached_property
    def is_spread(self) -> list[bool]:
        """For each output, whether one changed code can show anywhere in it."""
        spread = ties.spread_tensors(self.network)
        return [value.name in spread for value in self.network.proto.graph.output]

    def pushed_outputs(self, count: int) -> list[tuple[Array, ...]]:
        """From the first `count` runs in which near ties go other ways."""
        if missing := range(len(self._pushed), count):
            self._pushed.extend(ties.pushed_runs(self.network, self.feed, self.is_made_up, missing))
        return self._pushed[:count]

    @cached_property
    def _pushed(self) -> list[tuple[Array, ...]]:
        return []

    @cached_property
    def variations(self) -> list["Sample"]:
        """Those of the other kinds of input on which the model gives numbers.

        If there is none, it is this one with altered inputs: a single call shows no stale memory.
        """
        session = reference.Session(self.network, reference.plain_options())
        kinds = (kind for kind in inputs.VARIATIONS if kind != self.kind)
        varied = (self._with(inputs.vary(self.feed, kind), kind, session) for kind in kinds)
        found = [sample for sample in varied if sample and sample._is_usable()]
        return found or self._altered(session)

    @cached_property
    def milder(self) -> "Sample | None":
        """Of a variation: the same with its floats four times nearer to the first sample's."""
        if self.first is None:
            return None
        floats = {
            name: np.asarray(0.75 * start + 0.25 * self.feed[name], start.dtype)
            for name, start in self.first.feed.items()
            if start.dtype.kind == "f"
        }
        session = reference.Session(self.network, reference.plain_options())
        sample = self._with(floats, self.kind, session)
        return sample if sample and sample._is_usable() else None

    def _with(
        self, changed: Mapping[str, Array], kind: str, session: reference.Session
    ) -> "Sample | None":
        """None if nothing is changed, or if the model fails on these inputs."""
        if changed:
            feed, first = {**self.feed, **changed}, self.first or self
            with contextlib.suppress(InputError):
                return Sample(self.network, kind, tuple(feed.values()), session.run(feed), first)
        return None

    def _is_usable(self) -> bool:
        return self.is_finite and not self._overflows() and not any(self.has_close_calls)

    def _altered(self, session: reference.Session) -> list["Sample"]:
        """One at most: the first that is as usable as this and, if any has, has another answer."""
        found: list[Sample] = []
        for changed in inputs.alterations(self.feed):
            sample = self._with(changed, ALTERED, session)
            if not sample or not (sample._is_usable() or not self._is_usable()):
                continue
            # Other sizes may be past the bounds that the compiler found for them.
            if any(a.shape != b.shape for a, b in zip(sample.outputs, self.outputs, strict=True)):
                continue
            if not all(map(np.array_equal, sample.outputs, self.outputs)):
                return [sample]
            found = found or [sample]
        return found

    @cached_property
    def shaken_outputs(self) -> list[tuple[Array, ...]]:
        """From inputs with errors as small as rounding's, if the model ranks, picks or branches."""
        nodes = nested_nodes(self.network.proto.graph)
        if not any(node.op_type in discontinuities.DECISIONS for node in nodes):
            return []
        random = np.random.default_rng(0)
        session = reference.Session(self.network, reference.plain_options())

        def shaken(array: Array) -> Array:
            if array.dtype.kind != "f":
                return array
            size = exact.push_size(array.dtype) * np.abs(array).max(initial=0)
            return np.asarray(array + size * random.standard_normal(array.shape), array.dtype)

        feeds = ({n: shaken(a) for n, a in self.feed.items()} for _ in range(_SHAKEN_RUNS))
        return list(map(session.run, feeds))

    @property
    def has_close_calls(self) -> list[bool]:
        """For each output, whether such errors change a decision that shows in it.

        No bound on single values can allow for that, since it moves whole rows.
        """
        return [
            any(_differs_by_a_step(shaken[number], output) for shaken in self.shaken_outputs)
            for number, output in enumerate(self.outputs)
        ]

    def _overflows(self) -> bool:
        """ONNX Runtime passes float16 tensors on in float32, which hides that."""
        if not (in_half := sorted(halves.half_tensors(self.network) - set(self.network.weights))):
            return False
        tensors = reference.run_tensors(self.network, self.feed, in_half)
        return not all(np.isfinite(array).all() for array in tensors.values())


def first_sample(
    network: Network, specs: Sequence[TensorSpec], given: Mapping[str, Array]
) -> Sample:
    """The given data, and random data for the other inputs."""
    network = products.without_saturation(network)
    session = reference.Session(network, reference.plain_options())
    kind = GIVEN if given else RANDOM
    for seed in range(_SEEDS):
        # Noise between 0 and 1 is less likely to make many scores saturate, and so tie.
        for positive in (True,) if seed % 2 else (False, True):
            feed = inputs.sample_inputs(network, specs, given, positive, seed)
            sample = Sample(network, kind, tuple(feed.values()), session.run(feed))
            if sample.is_finite:
                break
        if given or not any(sample.has_close_calls):
            break
    return sample


def _differs_by_a_step(actual: Array, expected: Array) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return not np.array_equal(actual, expected)
    return not np.allclose(actual, expected, 0, 0.02 * np.abs(expected).max(initial=0), True)


def node_sample(serialised: bytes, arrays: Sequence[Array]) -> Sample:
    """For a small model that farm has made itself, and made-up inputs."""
    network = products.without_saturation(network_of(onnx.load_from_string(serialised)))
    feed = dict(zip((value.name for value in network.proto.graph.input), arrays, strict=True))
    outputs = reference.Session(network, reference.plain_options()).run(feed)
    return Sample(network, RANDOM, tuple(arrays), outputs)

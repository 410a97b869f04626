"""A model in a mix of precisions, and whether a library of it is right."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from farm.errors import InputError
from farm.frontend.model import Model
from farm.networks.network import Array
from farm.precision import overflow, samples, simulation
from farm.precision.findings import findings_of
from farm.precision.layers import Layer, find_layers, shape_of
from farm.precision.noise import Answers, Parts, noise, top1_agreement
from farm.precision.parts import find_parts
from farm.precision.recipe import Form, Grid, Recipe
from farm.precision.rewrite import rewritten
from farm.precision.samples import Feed
from farm.records import Mix, ModelIdentity
from farm.verify import accuracy
from farm.verify.samples import GIVEN

Run = Callable[[Sequence[Array]], Sequence[Array]]
# A slow device runs only as many samples as fit in this time.
_SECONDS, _FEWEST_RUNS = 20.0, 2
# A tie that goes the other way changes later roundings, and so may draw all the noise afresh.
_REDRAWN = 2
OVERFLOWED = "overflowed float16"  # in the text of a library's error


@dataclass(frozen=True, eq=False)
class Evidence:
    """Samples, with ONNX Runtime's answers in float32 and in the mix."""

    feeds: Sequence[Feed]
    expected: Answers
    simulated: Answers
    parts: Parts

    @property
    def noise(self) -> float:
        return noise(self.simulated, self.expected, self.parts)


@dataclass(frozen=True)
class Verdict(accuracy.Agreement):
    """A mixed model's `error` is against ONNX Runtime's answers in the same mix.

    `noise` and `top1_agreement` are None unless the judging samples were run.
    """

    noise: float | None = None
    top1_agreement: float | None = None


@dataclass(frozen=True, kw_only=True)
class MixedModel(Model):
    """Its samples are those of `original`. `evidence` is None where only the mix was kept."""

    original: Model
    mix: Mix
    recipe: Recipe
    evidence: Evidence | None

    @property
    def sample_inputs(self) -> tuple[Array, ...]:
        return tuple(self._feed[spec.name] for spec in self.inputs)

    @cached_property
    def _feed(self) -> Feed:
        """Made-up input may be far larger than the real samples, for which float16 was chosen."""
        layers = find_layers(self.original)
        halved = [each for each in layers if self.recipe.forms.get(each.output) is Form.FLOAT16]
        if not halved or self.mix.samples is None or self.sample.kind == GIVEN:
            return self.sample.feed
        return overflow.fitting_feed(self.original, halved, findings_of(self.mix).input_ranges)

    @cached_property
    def made_up(self) -> Evidence:
        """Its first feed has the `sample_inputs`."""
        feeds = list(samples.made_up(self.original, self._feed).judging.values())
        expected = simulation.answers(self.original, Recipe(), feeds)
        simulated = simulation.answers_of(self, feeds)
        return Evidence(feeds, expected, simulated, find_parts(self.original, feeds))

    def example(self) -> Iterator[tuple[Array, float]]:
        """Each output for the model's own sample, and the distance that is no noise yet."""
        for simulated, exact in zip(
            self.made_up.simulated[0], self.made_up.expected[0], strict=True
        ):
            with np.errstate(all="ignore"):
                gaps = np.nan_to_num(
                    np.subtract(simulated, exact, dtype=np.float64), posinf=0, neginf=0
                )
            yield (
                simulated,
                _REDRAWN * float(np.linalg.norm(gaps.ravel())) / max(gaps.size, 1) ** 0.5,
            )


def mixed_model(model: Model, mix: Mix, evidence: Evidence | None = None) -> Model:
    """The model itself if the mix leaves all of it in float32."""
    recipe = recipe_of(model, mix)
    if not recipe.forms:
        return model
    lowered = rewritten(model, recipe)
    parts = {field.name: getattr(lowered, field.name) for field in fields(Model)}
    return MixedModel(**parts, original=model, mix=mix, recipe=recipe, evidence=evidence)


def recipe_of(model: Model, mix: Mix) -> Recipe:
    try:
        recipe = Recipe.from_text(mix.recipe)
        _check_fit(model, recipe)
    except ValueError as error:
        raise InputError(
            f"The stored calibration of {model.identity.name} can't be used: {error}. "
            "Run `farm tune` with --calibrate to make another."
        ) from None
    return recipe


def has_grid(model: Model, layer: Layer, grids: Mapping[str, Grid]) -> bool:
    grid = grids.get(layer.source)
    return grid is not None and grid.scales.size == shape_of(layer.source, model)[layer.axis]


def library_identity(model: Model) -> ModelIdentity:
    """Tells libraries apart in the cache: two calibrations give the same tasks."""
    if not isinstance(model, MixedModel):
        return model.identity
    digest = hashlib.sha256(f"{model.identity.digest} {model.mix.recipe}".encode()).hexdigest()
    return replace(model.identity, digest=digest)


def check_model(model: Model, run: Run) -> Verdict:
    """A mixed model is held to its tolerance, and any other to float32's limits."""
    if not isinstance(model, MixedModel):
        agreement = accuracy.check_model(model, run)
        return Verdict(agreement.error, agreement.problem)
    evidence = model.evidence or model.made_up
    answers = _answers(model, run, evidence.feeds)
    overflowed = [number for number, answer in answers.items() if answer is None]
    if overflowed and model.evidence and model.mix.samples:
        return Verdict(1.0, f"{OVERFLOWED} on one of the samples")
    if 0 in overflowed and model.sample.kind == GIVEN:
        return Verdict(1.0, f"{OVERFLOWED} on the given input")
    if len(overflowed) == len(answers):
        return Verdict(1.0, f"{OVERFLOWED} on every made-up input")
    # To refuse a made-up input that is too large is right, so only the answers are judged.
    ran = {number: answer for number, answer in answers.items() if answer is not None}
    actual = list(ran.values())
    expected, simulated = (
        [each[n] for n in ran] for each in (evidence.expected, evidence.simulated)
    )
    parts = [evidence.parts[number] for number in ran] if evidence.parts else []
    if [array.shape for array in actual[0]] != [array.shape for array in expected[0]]:
        return Verdict(1.0, "gives outputs of the wrong shapes")
    pairs = (
        pair for a, b in zip(actual, simulated, strict=True) for pair in zip(a, b, strict=True)
    )
    error = min(max(accuracy.relative_error(*pair) for pair in pairs), 1.0)
    if model.evidence is None:
        # The calibration needn't suit such data, so the tolerance alone would be too strict.
        limit = max(model.mix.tolerance, _REDRAWN * noise(simulated, expected, parts))
        found = noise(actual, simulated, parts)
        problem = f"differs from its simulation by a noise of {found:.2g}, on made-up input"
        return Verdict(error, None if found <= limit else problem)

    found = noise(actual, expected, parts)
    if len(ran) < len(evidence.feeds) and math.isfinite(found):
        # The samples that were left out are taken to stray from the simulation as these did.
        found = _scaled(evidence.noise, found, noise(simulated, expected, parts))
    tolerance = model.mix.tolerance
    problem = f"has a noise of {found:.3g}, which is over the tolerance of {tolerance:g}"
    filled = [ran.get(number, answer) for number, answer in enumerate(evidence.simulated)]
    top1 = top1_agreement(filled, evidence.expected)
    return Verdict(error, None if found <= tolerance else problem, found, top1)


def _answers(model: Model, run: Run, feeds: Sequence[Feed]) -> dict[int, Sequence[Array] | None]:
    """By the feed's number. None stands for an overflow of float16."""
    deadline, answers = time.monotonic() + _SECONDS, dict[int, Sequence[Array] | None]()
    for number, feed in enumerate(feeds):
        if len(answers) >= _FEWEST_RUNS and time.monotonic() > deadline:
            break
        try:
            answers[number] = run([feed[spec.name] for spec in model.inputs])
        except Exception as error:  # Each way to run a library has errors of its own type.
            if OVERFLOWED not in str(error):
                raise
            answers[number] = None
    return answers


def _scaled(whole: float, found: float, simulated: float) -> float:
    return whole * found / simulated if simulated else max(whole, found)


def _check_fit(model: Model, recipe: Recipe) -> None:
    """A recipe may come from another farm's export."""
    layers = {layer.output: layer for layer in find_layers(model)}
    pools = {node.output[0] for node in model.graph.graph.node if node.op_type == "MaxPool"}
    for name, form in recipe.forms.items():
        if name in pools and form is Form.INT8:
            gridded, axis = name, 1
        elif name in layers and form in layers[name].forms:
            gridded, axis = layers[name].source, layers[name].axis
        else:
            raise ValueError(f"the model has no layer {name!r} that can take {form}")
        grid = recipe.grids.get(gridded)
        channels = shape_of(gridded, model)[axis]
        if form is not Form.FLOAT16 and (grid is None or grid.scales.size != channels):
            raise ValueError(f"it has no scales for the {channels} channels of {gridded!r}")

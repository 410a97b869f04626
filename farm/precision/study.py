"""What samples tell about a model's precision, on the host and for any device."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from farm.errors import InputError
from farm.models.model import Model
from farm.precision import calibration, harm, rewrite, simulation
from farm.precision.choice import ByForm
from farm.precision.layers import Layer, find_layers, pools_of_codes
from farm.precision.noise import Answers, noise
from farm.precision.recipe import Form, Forms, Grid, Recipe
from farm.precision.samples import Samples

_HARM_WORK = 6e11  # multiply-adds for measuring harms: about 20 s of one core
_HARM_SAMPLES = (2, 64)


class Study:
    """`layers` have only the forms, down to `precision`, that can hold their values.

    Long work calls `checkpoint` often, which may raise to stop it. The grids of `lender`, a study
    at another shape, are kept, so that both round their weights alike and can share them.
    """

    def __init__(
        self,
        model: Model,
        precision: str,
        samples: Samples,
        checkpoint: Callable[[], None] = lambda: None,
        lender: "Study | None" = None,
    ) -> None:
        self.model, self.precision, self.samples = model, precision, samples
        self._judging, self._checkpoint = list(samples.judging.values()), checkpoint
        self.expected = simulation.answers(model, Recipe(), self._judging)
        for name, outputs in zip(samples.judging, self.expected, strict=True):
            if samples.digest and any(np.isnan(output).any() for output in outputs):
                raise InputError(f"The model gives NaN for {name}, even in float32. Remove it.")
        self._answers: dict[str, Answers] = {Recipe().to_text(): self.expected}

        found = find_layers(model)
        # Whether a value overflows is no matter of fitting, so every sample has a say in it.
        feeds = [*samples.calibrating.values(), *(self._judging if precision == "float16" else ())]
        spreads = calibration.observe(model, simulation.stages(model, found), feeds)
        allowed = {Form.FLOAT16} if precision == "float16" else set(Form)
        if any(Form.WEIGHTS4 in layer.forms for layer in found) and not rewrite.has_blocks(model):
            allowed.discard(Form.WEIGHTS4)
        layers = []
        for layer in found:
            spread = spreads.get(layer.output)
            safe = calibration.safe_forms(model, layer, spread) if spread else layer.forms
            layers.append(replace(layer, forms=tuple(form for form in safe if form in allowed)))
        self._grids: dict[str, Grid] = calibration.make_grids(model, layers, spreads)
        for name, lent in lender._grids.items() if lender else ():
            if name in self._grids and lent.scales.shape == self._grids[name].scales.shape:
                self._grids[name] = lent
        self.layers: list[Layer] = [
            layer for layer in layers if layer.is_product or layer.source in self._grids
        ]

    def recipe(self, forms: Forms) -> Recipe:
        """With the pools that these forms let work on codes, and only the grids that they need."""
        lowered = (layer for layer in self.layers if layer.output in forms)
        needed = {layer.source for layer in lowered if forms[layer.output] is not Form.FLOAT16}
        pools = dict.fromkeys(pools_of_codes(self.model, forms), Form.INT8)
        return Recipe({**forms, **pools}, {name: self._grids[name] for name in needed})

    def answers(self, recipe: Recipe) -> Answers:
        key = recipe.to_text()
        if key not in self._answers:
            self._checkpoint()
            self._answers[key] = simulation.answers(self.model, recipe, self._judging)
        return self._answers[key]

    def noise(self, forms: Forms) -> float:
        return noise(self.answers(self.recipe(forms)), self.expected)

    @functools.cached_property
    def harms(self) -> ByForm:
        """On as many samples as the model's size allows."""
        layers = [layer for layer in self.layers if layer.forms]
        work = len(layers) * sum(layer.work for layer in self.layers) / 2
        count = int(np.clip(_HARM_WORK / max(work, 1), *_HARM_SAMPLES))
        stages = simulation.stages(self.model, layers)
        feeds, expected = self._judging[:count], self.expected[:count]
        return harm.measure_harms(
            self.model, stages, self._grids, feeds, expected, self._checkpoint
        )

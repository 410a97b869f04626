"""A study with no samples, which works from the calibration that was stored with another mix."""

import math
from dataclasses import replace

from farm.frontend.model import Model
from farm.precision import choice, mixed
from farm.precision.choice import ByForm, Sizes, Times
from farm.precision.layers import find_layers
from farm.precision.recipe import Form, Forms, Recipe
from farm.precision.stored_calibration import calibration_of
from farm.precision.study import BaseStudy
from farm.records import Mix

FLOAT16_EXCESS = 3.0  # how many times sums in float16 multiply the simulated error
_CAUTION = 2.0  # multiplies any harm beyond the amount that was measured
# For a form, another that is at least as accurate.
_FINER = {Form.INT7: Form.INT8, Form.WEIGHTS4: Form.WEIGHTS8}


class BorrowedStudy(BaseStudy):
    """Estimates the quantisation error by scaling the lender's measured error with the harms.

    If the lender stored no harms, each layer must be at least as accurate as in the lender's mix,
    and the lender's error is reported.
    """

    def __init__(self, model: Model, lender: Mix) -> None:
        self._lender, self._found = lender, calibration_of(lender)
        if self._found.harms:
            options = {layer: tuple(harms) for layer, harms in self._found.harms.items()}
            grids = self._found.grids
        else:
            recipe = mixed.recipe_of(model, lender)
            options = {layer: (f, _FINER.get(f, f)) for layer, f in recipe.forms.items()}
            grids = recipe.grids
        layers = []
        for layer in find_layers(model):
            offered = (form for form in layer.forms if form in options.get(layer.output, ()))
            is_ready = layer.is_table or mixed.has_grid(model, layer, grids)
            usable = (form for form in offered if is_ready or form is Form.FLOAT16)
            layers.append(replace(layer, forms=tuple(usable)))
        super().__init__(model, model.identity.allowed_precision, layers, grids)

    @property
    def harms(self) -> ByForm:
        return {
            layer: {f: h * FLOAT16_EXCESS**2 if f is Form.FLOAT16 else h for f, h in each.items()}
            for layer, each in self._found.harms.items()
        }

    def choose(self, times: Times, tolerance: float, sizes: Sizes) -> Forms:
        if self._found.harms:
            return super().choose(times, tolerance, sizes)
        is_within = self._lender.noise <= tolerance
        return choice.best_within(times, sizes, {}, math.inf) if is_within else {}

    def own_error(self, forms: Forms) -> float:
        found, harm = self._found, choice.total_harm(forms, self.harms)
        if not found.harms:
            return self._lender.noise if forms else 0.0
        rate = found.noise**2 / found.harm if found.harm else 0.0
        beyond = max(harm - found.harm, 0)
        return math.sqrt(rate * (harm - beyond) + max(rate, _CAUTION) * beyond)

    def judged(self, recipe: Recipe, tolerance: float, is_lent: bool) -> tuple[Mix, None]:
        """The error is infinite for a recipe that comes from another calibration."""
        text, forms = recipe.to_text(), self.possible(recipe.forms)
        error = self.own_error(forms) if self.recipe(forms).to_text() == text else math.inf
        samples, calibration = self._lender.samples, self._lender.calibration
        return Mix(text, tolerance, error, None, samples, 0, calibration=calibration), None

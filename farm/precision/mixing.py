"""From a study and the layers' times to a mix, with what the user should know of it."""

import math
from dataclasses import replace

from farm.frontend.model import Model
from farm.ir.machine import Machine
from farm.precision import choice
from farm.precision.borrowing import FLOAT16_EXCESS
from farm.precision.choice import Times
from farm.precision.layers import find_layers
from farm.precision.mixed import mixed_model
from farm.precision.recipe import Form, Forms, Recipe
from farm.precision.study import BaseStudy
from farm.records import Mix

_OFFERED_HARMS = (1 / 16, 1 / 4, 1)  # of the fastest forms' harm


def choose_mix(
    study: BaseStudy, times: Times, tolerance: float, excess: float = 1.0, is_lent: bool = True
) -> tuple[Mix, Model]:
    """`excess` is by how many times a device's noise was found to exceed the simulated one."""
    forms = study.choose(times, tolerance / excess)
    mix, model = judged_mix(study, study.recipe(forms), tolerance, is_lent)
    if forms:
        return mix, model
    why = _why_float32(study, times, tolerance, excess)
    return replace(mix, remark=f"{why} {mix.remark}".strip()), model


def choose_blind(
    study: BaseStudy, times: Times, tolerance: float, machine: Machine
) -> tuple[Mix, Model]:
    """For where no device tells what its float16 sums add to the noise. It isn't stored."""
    is_noisier = study.precision == "float16" and sums_in_float16(machine)
    return choose_mix(study, times, tolerance, FLOAT16_EXCESS if is_noisier else 1.0, is_lent=False)


def sums_in_float16(machine: Machine) -> bool:
    return machine.gpu.half if machine.gpu else "fullfp16" in machine.features


def can_be_lowered(model: Model) -> bool:
    """To the precision that it allows. It can't if the file itself has lowered all that can be."""
    form = Form(model.identity.allowed_precision)
    return any(form in layer.forms for layer in find_layers(model))


def judged_mix(
    study: BaseStudy, recipe: Recipe, tolerance: float, is_lent: bool = True
) -> tuple[Mix, Model]:
    """The recipe needn't be the study's own, nor within the tolerance."""
    mix, evidence = study.judged(recipe, tolerance, is_lent)
    return mix, mixed_model(study.model, mix, evidence)


def in_float32(mix: Mix, remark: str = "") -> Mix:
    """What is stored where float32 has won, so that builds needn't ask for samples again."""
    top1 = None if mix.top1_agreement is None else 1.0
    return replace(mix, recipe=Recipe().to_text(), noise=0.0, top1_agreement=top1, remark=remark)


def _why_float32(study: BaseStudy, times: Times, tolerance: float, excess: float) -> str:
    stays = "so the model stays in float32."
    if not any(layer.forms for layer in study.layers):
        return f"No float32 convolution or matrix product can take {study.precision}, {stays}"
    fastest = choice.fastest(times)
    if not fastest:
        return f"No layer is faster in {study.precision} on this device class, {stays}"
    harm = choice.total_harm(fastest, study.harms)
    offers: dict[str, Forms] = {}
    for share in _OFFERED_HARMS:
        forms = choice.fastest_within(times, study.harms, share * harm)
        needed = excess * study.noise(forms) / choice.AIM
        if forms and math.isfinite(needed):
            offers.setdefault(_rounded_up(max(needed, tolerance)), forms)
    gains = [
        f"--tolerance {needed} would save about {1 - times.of(forms) / times.of({}):.0%}"
        for needed, forms in offers.items()
    ]
    buys = f" Of the time of its layers, {'; '.join(gains)}." if gains else ""
    return f"Nothing faster is within the tolerance of {tolerance:g}, {stays}{buys}"


def _rounded_up(value: float) -> str:
    """To two figures."""
    unit = 10 ** (math.floor(math.log10(value)) - 1) if value else 1
    return f"{math.ceil(value / unit) * unit:.2g}"

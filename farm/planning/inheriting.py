"""What a retrained model takes over from a tuned model that has the same tasks."""

from collections.abc import Iterable, Sequence

from farm.frontend.lowering import lower
from farm.frontend.model import Model
from farm.ir.machine import Machine
from farm.ir.program import Program
from farm.precision import mixing
from farm.precision.mixing import Mixer
from farm.precision.recipe import Recipe
from farm.precision.stored_calibration import calibration_of
from farm.records import Mix, Selection

_MOST_TRIED = 6  # Each try lowers the model.


def plan(
    model: Model, machine: Machine, usual: Program, others: Sequence[Selection]
) -> tuple[Program, Selection] | None:
    """The first of `others` whose alternatives give this model the same tasks, with the program."""
    precision = model.identity.allowed_precision

    def unlikeness(other: Selection) -> tuple[bool, bool]:
        is_unrelated = usual.kernels.keys().isdisjoint(other.configs)
        return is_unrelated, other.model.allowed_precision != precision

    for other in sorted(others, key=unlikeness)[:_MOST_TRIED]:
        is_usual = other.choices == usual.choices
        program = usual if is_usual else lower(model, machine, other.choices)
        if covers(other, program):
            return program, other
    return None


def mix(
    mixer: Mixer, machine: Machine, tolerance: float, others: Iterable[Selection]
) -> tuple[Mix, Model] | None:
    """Another model's precisions with this one's calibration, if that is within the tolerance."""
    study, limits = mixer.study(), mixer.limits
    for other in others:
        theirs = other.mix if other.model.allowed_precision == study.precision else None
        if not theirs or theirs.tolerance != tolerance:
            continue
        try:
            forms = Recipe.from_text(theirs.recipe).forms
        except ValueError:  # It may come from an import.
            continue
        recipe = study.recipe(study.possible(forms))
        asked = calibration_of(theirs).limits
        is_allowed = asked == limits or (not asked and limits.allow(mixer.model, forms))
        if recipe.forms == forms and is_allowed:
            ours, model = mixing.judged_mix(study, recipe, tolerance, is_lent=False)
            if covers(other, lower(model, machine, other.choices)):
                is_within = mixing.blind_error(study, ours, machine) <= tolerance
                return (
                    (mixing.like(ours, theirs, limits, ours.remark), model) if is_within else None
                )
    return None


def covers(selection: Selection | None, program: Program) -> bool:
    return selection is not None and selection.configs.keys() == program.kernels.keys()

"""The table of which layers hurt a mix, for the commands and the report."""

from collections.abc import Sequence

from farm.records.layer_choices import LayerChoice
from farm.report import words

TITLE = "Which layers hurt"
HEADINGS = ("Layer", "Form", "Error", "Saves, ms", "Why in float")
MEANING = (
    "Error is the quantisation error if only that layer is lowered; the squares roughly add up. "
    "Saves is the time that lowering it saves, with ~ for an estimate."
)
FIGURES = (2, 3)  # the columns that are numbers
_SHOWN_AT_ONCE = 10


def first_and_rest(layers: Sequence[LayerChoice]) -> tuple[list[LayerChoice], list[LayerChoice]]:
    """The most harmful come first."""
    ranked = sorted(layers, key=lambda layer: (-(layer.noise or 0), not layer.reason))
    return ranked[:_SHOWN_AT_ONCE], ranked[_SHOWN_AT_ONCE:]


def shortlist(layers: Sequence[LayerChoice]) -> list[LayerChoice]:
    """Empty where no layer's error was measured, and all were lowered."""
    telling = [layer for layer in layers if layer.noise is not None or layer.reason]
    return first_and_rest(telling)[0]


def cells(layer: LayerChoice) -> tuple[str, ...]:
    saved = (
        "-" if layer.saved_ms is None else f"{'' if layer.is_timed else '~'}{layer.saved_ms:.2g}"
    )
    return layer.name, layer.form, words.two_digits(layer.noise), saved, layer.reason

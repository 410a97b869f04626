"""What a mix stores of each layer, so that a user can see which ones hurt."""

import json
import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from farm.records import Mix


@dataclass(frozen=True)
class LayerChoice:
    """A layer's `form`, and what lowering it costs and gains.

    `name` is the framework's, and `node` the ONNX node's. `noise` and `saved_ms` are those of the
    form `lowered`, which is its own unless it computes in float32. `noise` is the quantisation
    error if only this layer is lowered, and None where that wasn't needed. `saved_ms` is an
    estimate unless it `is_timed`. `reason` says why the layer stayed in float, if it did.
    """

    name: str
    node: str
    form: str
    lowered: str | None = None
    noise: float | None = None
    saved_ms: float | None = None
    is_timed: bool = False
    reason: str = ""


def to_text(layers: Iterable[LayerChoice]) -> str:
    return json.dumps(list(map(astuple, layers)))


def layers_of(mix: Mix | None) -> tuple[LayerChoice, ...]:
    """Empty for an older mix, and for a damaged list: nothing is built from it."""
    try:
        return tuple(_layer(*row) for row in json.loads(mix.layers if mix else ""))
    except (ValueError, TypeError, OverflowError, RecursionError):
        return ()


def _layer(
    name: str,
    node: str,
    form: str,
    lowered: str | None,
    noise: float | None,
    saved_ms: float | None,
    is_timed: bool,
    reason: str,
) -> LayerChoice:
    texts, numbers = (name, node, form, lowered or "", reason), (noise or 0, saved_ms or 0)
    if not all(type(text) is str for text in texts) or not all(map(math.isfinite, numbers)):
        raise ValueError("the layer is damaged")
    return LayerChoice(name, node, form, lowered, noise, saved_ms, bool(is_timed), reason)

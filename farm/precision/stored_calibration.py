"""The calibration that is stored with a mix, so that any kind of CPU can do without the samples."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from farm.errors import InputError
from farm.precision.choice import ByForm
from farm.precision.limits import Limits
from farm.precision.recipe import ActivationGrid, Form, Recipe
from farm.records import Mix


@dataclass(frozen=True, eq=False)
class StoredCalibration:
    """`input_ranges` has each input's least and greatest value in the samples.

    `limits` are those under which the mix was chosen.

    The last four are empty unless the mix is lent. `harms` has every form that a layer can take,
    and `grids` their scales. Forms whose harms add up to `harm` had the quantisation error `noise`.
    """

    preprocessing: Mapping[str, Any] | None = None
    input_ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    limits: Limits = field(default=Limits(), kw_only=True)
    grids: Mapping[str, ActivationGrid] = field(default_factory=dict)
    harms: ByForm = field(default_factory=dict)
    harm: float = 0.0
    noise: float = 0.0

    def to_text(self) -> str:
        grids = Recipe({}, self.grids).to_text()
        return json.dumps(
            {**vars(self), "grids": grids, "limits": asdict(self.limits)}, sort_keys=True
        )


def calibration_of(mix: Mix) -> StoredCalibration:
    """Empty for a mix that has none. It is validated, since it may come from an import."""
    if not mix.calibration:
        return StoredCalibration()
    try:
        stored = json.loads(mix.calibration)
        return StoredCalibration(
            stored["preprocessing"] and _preprocessing(stored["preprocessing"]),
            {
                name: [float(low), float(high)]
                for name, (low, high) in stored["input_ranges"].items()
            },
            Recipe.from_text(stored["grids"]).grids,
            {
                layer: {Form(form): _size(harm) for form, harm in harms.items()}
                for layer, harms in stored["harms"].items()
            },
            _size(stored["harm"]),
            _size(stored["noise"]),
            limits=_limits(**stored.get("limits", {})),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"The stored calibration is damaged ({error!r}). "
            "Run `farm tune` with --calibrate to make another."
        ) from None


def _preprocessing(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "pixels": stored["pixels"] and str(stored["pixels"]),
        "scale": float(stored["scale"]),
        **{name: list(map(float, stored[name])) for name in ("mean", "std")},
        **{name: str(stored[name]) for name in ("channel_order", "fit")},
    }


def _limits(keep_float: Sequence[str] = (), max_size_mb: float | None = None) -> Limits:
    return Limits(tuple(map(str, keep_float)), max_size_mb and _size(max_size_mb))


def _size(value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{value} is out of range")
    return value

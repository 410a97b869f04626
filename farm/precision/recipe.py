"""A recipe: everything needed to lower a float model's precision without the samples."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]


class Form(StrEnum):
    """How one layer computes."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    INT16 = "int16"  # only in a file for an NPU
    INT8 = "int8"
    INT7 = "int8, 7-bit weights"
    WEIGHTS8 = "8-bit weights"
    WEIGHTS4 = "4-bit weights"
    STORED8 = "float32, 8-bit storage"

    @property
    def is_integer(self) -> bool:
        """Whether the layer reads 8-bit activations."""
        return self in (Form.INT8, Form.INT7)


Forms = Mapping[str, Form]  # by the layer's output; a layer that is left out stays float32


@dataclass(frozen=True, eq=False)
class ActivationGrid:
    """How a tensor is quantised to uint8: a value is (quantised - zero_point) * channel's scale.

    `means` are the channels' means. With them, a layer's bias corrects for its rounded weights.
    """

    scales: Vector
    zero_point: int
    means: Vector


@dataclass(frozen=True, eq=False)
class Recipe:
    """Each layer's form, and the grid of each tensor that is quantised."""

    forms: Forms = field(default_factory=dict)
    grids: Mapping[str, ActivationGrid] = field(default_factory=dict)

    def to_text(self) -> str:
        """JSON, the same for equal recipes."""
        grids = {
            name: [_encoded(grid.scales), grid.zero_point, _encoded(grid.means)]
            for name, grid in self.grids.items()
        }
        return json.dumps({"forms": dict(self.forms), "grids": grids}, sort_keys=True)

    @staticmethod
    def from_text(text: str) -> "Recipe":
        """Raises ValueError for anything that `to_text` didn't write."""
        try:
            stored = json.loads(text)
            forms = {name: Form(form) for name, form in stored["forms"].items()}
            grids = {
                name: ActivationGrid(_decoded(scales), zero_point, _decoded(means))
                for name, (scales, zero_point, means) in stored["grids"].items()
            }
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"it is not a recipe ({error!r})") from None
        for name, grid in grids.items():
            is_sound = (grid.scales > 0).all() and np.isfinite([grid.scales, grid.means]).all()
            if not is_sound or grid.zero_point not in range(256):
                raise ValueError(f"the calibration of {name!r} is out of range")
        return Recipe(forms, grids)


def _encoded(vector: Vector) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _decoded(text: str) -> Vector:
    return np.frombuffer(base64.b64decode(text, validate=True), "<f4")

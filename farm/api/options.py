"""The keywords that say how to read a model, which every function that takes one shares.

A new option goes into `ModelOptions` and `DEFAULTS`, gets its flag in `farm.cli.options`, and is
used in `farm.api.loading`. A field of the same name in `NightlyJob` gives it to nightly jobs.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypedDict, TypeVar

from farm.errors import InputError
from farm.ir.target import BACKEND_NAMES, DEFAULT_BACKEND

if TYPE_CHECKING:
    from farm.networks.network import Array
    from farm.vision.images import Preprocessing

P = ParamSpec("P")
R = TypeVar("R")


class ModelOptions(TypedDict, total=False):
    """How to read a model. Within an API function every key is present."""

    shapes: Mapping[str, tuple[int, ...] | Sequence[tuple[int, ...]]] | None
    inputs: Mapping[str, "Array"] | None
    outputs: Sequence[str] | None
    random_weights: bool
    precision: str | None
    calibrate: str | Path | None
    tolerance: float | None
    preprocessing: "Preprocessing | None"
    backend: str


DEFAULTS = ModelOptions(
    shapes=None,
    inputs=None,
    outputs=None,
    random_weights=False,
    precision=None,
    calibrate=None,
    tolerance=None,
    preprocessing=None,
    backend=DEFAULT_BACKEND,
)


def takes_model_options(function: Callable[P, R]) -> Callable[P, R]:
    """Makes `**options` act like named keywords: listed by help(), with defaults, and no others."""
    declared = inspect.signature(function)
    *own, rest = declared.parameters.values()
    shared = [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=dict(DEFAULTS)[name], annotation=kind)
        for name, kind in ModelOptions.__annotations__.items()
    ]
    signature = declared.replace(parameters=[*own, *shared])

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        if (backend := bound.arguments["backend"]) not in BACKEND_NAMES:
            raise InputError(f"--backend is one of {', '.join(BACKEND_NAMES)}, not {backend!r}.")
        return function(*bound.args, **bound.kwargs)

    call.__signature__ = signature  # type: ignore[attr-defined]
    return call

"""What results and manifests say of a library's precision. It loads nothing heavy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from farm.ir.target import DEFAULT_BACKEND
from farm.records.layer_choices import LayerChoice


@dataclass(frozen=True, kw_only=True)
class Summary:
    """`precision` is the lowest that any layer uses. `noise` is the quantisation error.

    That is 0 unless farm lowered the precision, and an estimate if `judged_samples` is 0. The rest
    is empty unless farm could choose. `work_shares` has each form's share of the multiply-adds, and
    `float_layers` names the products left above `precision`. `input_ranges` has each input's least
    and greatest value in the samples, and `preprocessing` says how photos became those.
    `layer_choices` has each layer's form, harm and gain.
    """

    precision: str | None = None
    backend: str = DEFAULT_BACKEND
    noise: float | None = None
    library_bytes: int | None = None
    tolerance: float | None = None
    top1_agreement: float | None = None
    judged_samples: int = 0
    work_shares: Mapping[str, float] = field(default_factory=dict)
    float_layers: tuple[str, ...] = ()
    input_ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    preprocessing: Mapping[str, Any] | None = None
    layer_choices: tuple[LayerChoice, ...] = ()

"""What results and manifests say of a library's precision. It loads nothing heavy."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Summary:
    """`precision` is the lowest that any layer uses, and `noise` is 0 unless farm lowered it.

    The rest is empty unless farm could choose. `work_shares` has each form's share of the
    multiply-adds, and `float_layers` names the products that were left above `precision`.
    """

    precision: str | None = None
    backend: str = "cpu"
    noise: float | None = None
    library_bytes: int | None = None
    tolerance: float | None = None
    top1_agreement: float | None = None
    judged_samples: int = 0
    work_shares: Mapping[str, float] = field(default_factory=dict)
    float_layers: tuple[str, ...] = ()

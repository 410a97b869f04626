"""Whether a command can go by a stored mix, or must choose one. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from farm.errors import InputError
from farm.precision.recipe import Recipe
from farm.records import Mix

DEFAULT_TOLERANCES = {"float16": 0.01, "int8": 0.05}
_GIVE = "Give --calibrate with a folder of real inputs: 32 or more photos, or .npy or .npz files."


@dataclass(frozen=True)
class Request:
    """What the user asked for. `samples` is the digest of those given, if any."""

    precision: str
    tolerance: float | None = None
    samples: str | None = None


@dataclass(frozen=True)
class Decision:
    """`kept` is None where a mix must be chosen, within `tolerance`."""

    tolerance: float
    kept: Mix | None = None
    notices: tuple[str, ...] = ()


def decide(request: Request, own: Mix | None, stored: Sequence[Mix], is_tuning: bool) -> Decision:
    """`own` is that of the scope's selection, and `stored` are those of any scope, newest first.

    Tuning chooses anew whenever it has samples, since the timings may have changed.
    """
    is_made_up = request.precision == "float16" and request.samples is None
    candidates = [mix for mix in (own, *([] if is_made_up else stored)) if mix]
    tolerance = request.tolerance
    if tolerance is None:
        inherits = candidates and request.samples is None
        tolerance = candidates[0].tolerance if inherits else DEFAULT_TOLERANCES[request.precision]
    fitting = [mix for mix in candidates if mix.noise <= tolerance]
    if request.samples or (is_made_up and not any(mix.samples for mix in fitting)):
        is_same = own and (own.samples, own.tolerance) == (request.samples, tolerance)
        return Decision(tolerance, own if is_same and not is_tuning else None)

    if not candidates:
        raise InputError(
            f"--precision {request.precision} needs a calibration, and none is stored for these "
            f"weights and shapes. {_GIVE}"
        )
    if not fitting:
        raise InputError(
            f"The stored calibration has a noise of {min(mix.noise for mix in candidates):.2g}, "
            f"which is over --tolerance {tolerance:g}. {_GIVE}"
        )
    if is_tuning or fitting[0] is not own:  # That float32 won once, or elsewhere, says little.
        fitting.sort(key=lambda mix: mix.recipe == Recipe().to_text())
    kept = fitting[0]
    remarks = {
        "Using the layers' precisions from another selection of this model.": kept is not own,
        f"The precisions were chosen for a tolerance of {kept.tolerance:g}.": (
            kept.tolerance < tolerance
        ),
    }
    again = "`farm tune` with --calibrate chooses them anew."
    notices = tuple(f"{remark} {again}" for remark, applies in remarks.items() if applies)
    return Decision(tolerance, replace(kept, tolerance=min(kept.tolerance, tolerance)), notices)

"""Whether a command can reuse a stored mix, or must choose one. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from farm.errors import InputError
from farm.precision.recipe import Recipe
from farm.precision.stored_calibration import calibration_of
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
    """`kept` is the stored mix to reuse, or None if one must be chosen within `tolerance`.

    With several shapes, `shared` is the mix of the first, for the later ones.
    """

    tolerance: float
    kept: Mix | None = None
    notices: tuple[str, ...] = ()
    shared: Mix | None = None


def decide(
    request: Request, own: Mix | None, alike: Sequence[Mix], stored: Sequence[Mix], is_tuning: bool
) -> Decision:
    """`own` is the mix stored for this scope, and `alike` those for the same kind of CPU.

    `stored` are those of any scope, newest first, of which only the calibration is used. Tuning
    chooses anew whenever it has samples, since the timings may have changed.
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
        if own and is_same and own.judged and not is_tuning:
            return Decision(tolerance, own)
        return Decision(tolerance, notices=_why_anew(request, tolerance, candidates))

    if not candidates:
        raise InputError(
            f"--precision {request.precision} needs a calibration, and none is stored for these "
            f"weights and shapes. {_GIVE}"
        )
    if not fitting:
        least = min(mix.noise for mix in candidates)
        raise InputError(
            f"The stored calibration has a quantisation error of {least:.2g}, "
            f"which is over --tolerance {tolerance:g}. {_GIVE}"
        )
    if fitting[0] is own and not is_tuning:
        kept = own
    else:  # That float32 won in another run or scope is no reason to stay in it.
        lowered = [mix for mix in fitting if mix in (own, *alike) and not is_float32(mix)]
        if not lowered and not is_made_up and lender(stored):
            return Decision(tolerance)
        kept = next(iter(lowered), fitting[0])
    remarks = {
        "The layers' precisions are those of another thread count or device class.": kept != own,
        f"The precisions were chosen for a tolerance of {kept.tolerance:g}.": (
            kept.tolerance < tolerance
        ),
    }
    again = "`farm tune` with --calibrate chooses them anew."
    notices = tuple(f"{remark} {again}" for remark, applies in remarks.items() if applies)
    return Decision(tolerance, replace(kept, tolerance=min(kept.tolerance, tolerance)), notices)


def lender(stored: Sequence[Mix]) -> Mix | None:
    """The newest mix whose calibration lets another kind of CPU choose its own."""
    return next((mix for mix in stored if not is_float32(mix) or calibration_of(mix).harms), None)


def is_float32(mix: Mix) -> bool:
    return mix.recipe == Recipe().to_text()


def _why_anew(request: Request, tolerance: float, earlier: Sequence[Mix]) -> tuple[str, ...]:
    """Nothing if there is no earlier mix, or if it had the same samples and tolerance."""
    if not earlier or (earlier[0].samples, earlier[0].tolerance) == (request.samples, tolerance):
        return ()
    why = (
        "These samples, as they are prepared, are not those of the stored calibration"
        if request.samples not in (None, earlier[0].samples)
        else f"The stored calibration is for a tolerance of {earlier[0].tolerance:g}"
    )
    return (f"{why}, so the layers' precisions were chosen anew.",)

"""The table that sets a model's precisions, back ends and thread counts side by side."""

from collections.abc import Sequence

from farm.report import words
from farm.report.results import Result

ERROR = "Quantisation error"
HEADINGS = ("Precision", "Back end", "Threads", "ms", ERROR, "Size", "Memory", "Start, ms")
RUNS_DIFFER = (
    "Each row's ms comes from a run of its own, and a device's speed varies between runs, so don't "
    "divide one by another. A speed is compared only where both were timed in turn."
)
ERROR_MEANS = (
    "Quantisation error is the RMS difference from the float32 output, divided by that "
    "output's standard deviation. The tolerance is the most that was allowed."
)
# Layers whose sum is within this fraction of the model's latency add up to it.
_ADDS_UP = 0.1


def beside(result: Result, results: Sequence[Result]) -> list[Result]:
    """The model's results on the same class, this one among them."""
    place = result.digest, result.shapes, result.device_class
    return [other for other in results if (other.digest, other.shapes, other.device_class) == place]


def cells(result: Result) -> tuple[str, ...]:
    stayed = "" if result.precision == result.allowed_precision else f", stayed {result.precision}"
    return (
        result.allowed_precision + stayed,
        result.backend,
        str(result.threads),
        words.figure(result.latency_ms),
        words.two_digits(result.noise)
        + (f" (tolerance {result.tolerance:g})" if result.tolerance else ""),
        words.megabytes(result.library_bytes),
        words.megabytes(result.peak_memory_bytes),
        words.figure(result.load_ms),
    )


def remarks(result: Result) -> str:
    """What a reader needs beside the row's figures."""
    shares = (result.work_shares or {}).items()
    work = ", ".join(f"{part:.1%} in {form}" for form, part in shares if round(part, 3))
    said = (
        "Its timing was disturbed." if result.disturbed else "",
        _against_float32(result),
        work and f"Work: {work}.",
        layers_gap(result),
    )
    return " ".join(filter(None, said))


def layers_gap(result: Result) -> str:
    """A remark if the layers' times don't add up to the model's, and otherwise empty."""
    layers, model = result.layers_ms, result.latency_ms
    if not layers or not model or abs(layers / model - 1) <= _ADDS_UP:
        return ""
    return (
        f"The layers add up to {words.figure(layers)} ms, not to the model's "
        f"{words.figure(model)} ms; they were timed apart from it."
    )


def _against_float32(result: Result) -> str:
    own, float32 = result.latency_ms, result.float32_latency_ms
    if not own or result.precision == "float32" or result.allowed_precision == "float32":
        return ""
    if not float32:
        return "No timing in turn with float32 is stored."
    verdict = "Ties with" if "float32" in result.ties else f"{float32 / own:.2f} times as fast as"
    return f"{verdict} float32, which took {words.figure(float32)} ms in turn with it."

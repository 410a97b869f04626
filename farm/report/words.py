"""How figures and findings are put, the same in the terminal, the page and the webhook."""

import math
from collections.abc import Mapping
from typing import Any

from farm.records import RunStatus
from farm.report.results import Regression, Result

EMPTY = "Nothing is tuned yet. Run `farm tune resnet50` or `farm tune MODEL.onnx`."
NO_MATCH = "No run matches. Widen the filters, or run `farm report` without them."
_MISSING = "-"
_LONGEST_ERROR = 300


def figure(value: float | None) -> str:
    """Three significant digits, with no exponent."""
    if not value:
        return _MISSING
    return f"{value:.{min(6, max(0, 2 - math.floor(math.log10(value))))}f}"


def change(fraction: float | None) -> str:
    return _MISSING if fraction is None else f"{fraction:+.1%}"


def share(fraction: float | None) -> str:
    return _MISSING if fraction is None else f"{fraction:.1%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return _MISSING
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min" if seconds >= 90 else f"{seconds:.0f} s"


def degrees(celsius: float | None) -> str:
    return _MISSING if celsius is None else f"{celsius:.0f} °C"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def failures(by_kind: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in by_kind.items())


def regression(found: Regression) -> str:
    slowdown = found.latency_ms / found.baseline_ms - 1
    cause = (
        f"What changed with it: {'; '.join(found.changes)}."
        if found.changes
        else "Nothing else is known to have changed."
    )
    return (
        f"{slowdown:.0%} slower than on earlier nights "
        f"({figure(found.baseline_ms)} ms to {figure(found.latency_ms)} ms). {cause}"
    )


def trouble(result: Result) -> list[str]:
    """What someone should act on."""
    found = []
    if result.regression:
        found.append(f"Regression: {regression(result.regression)}")
    if result.status == RunStatus.FAILED:
        error = " ".join((result.error or "no reason was recorded").split())
        ellipsis = "..." if len(error) > _LONGEST_ERROR else ""
        found.append(f"The last run failed: {error[:_LONGEST_ERROR]}{ellipsis}")
    return found


def caveats(result: Result) -> list[str]:
    """What limits the meaning of the figures."""
    applies = {
        "still running": result.status == RunStatus.RUNNING,
        "last run interrupted": result.status == RunStatus.INTERRUPTED,
        "emulated: says nothing about speed": result.emulated,
        "random weights": result.random_weights,
        "imported, unchecked here": result.latency_ms is not None and not result.checked,
    }
    return [caveat for caveat, holds in applies.items() if holds]


def titles(results: tuple[Result, ...]) -> list[str]:
    """Each model's name and precision, with its shapes or digest to tell it from a namesake."""
    found = []
    for result in results:
        name = result.model, result.allowed_precision
        namesakes = [other for other in results if (other.model, other.allowed_precision) == name]
        title = " ".join(name).removesuffix(" float32")
        if any(other.shapes != result.shapes for other in namesakes):
            title += f" {result.shapes}"
        place = (result.shapes, result.device_class, result.threads)
        if (
            sum((other.shapes, other.device_class, other.threads) == place for other in namesakes)
            > 1
        ):
            title += f" #{result.digest[-6:]}"
        found.append(title)
    return found


def workload(parts: list[Any]) -> str:
    return " ".join(map(nested, parts))


def nested(value: Any) -> str:
    """An AutoTVM workload or knob value, briefly."""
    match value:
        case ["TENSOR", shape, *_]:
            return nested(shape)
        case [*items] if items and all(type(item) is int for item in items):
            return "x".join(map(str, items))
        case [*items]:
            return f"({' '.join(map(nested, items))})"
        case dict():
            return " ".join(f"{name}={nested(item)}" for name, item in value.items())
    return str(value)


def printable(text: str) -> str:
    """Text from a device or another farm, unable to steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)

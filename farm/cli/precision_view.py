"""What the commands say of a library's precision."""

from collections.abc import Mapping
from typing import Any

from farm.cli.output import printable
from farm.precision.summary import Summary


def precision_lines(summary: Summary) -> list[tuple[str, str]]:
    """Headings and texts. There are none unless farm could choose the precision."""
    if summary.tolerance is None:
        return []
    basis = f"on {summary.judged_samples} samples" if summary.judged_samples else "by estimate"
    quality = f"quantisation error {summary.noise:.2g} {basis}"
    quality += f", within the tolerance of {summary.tolerance:g}"
    if summary.top1_agreement is not None:
        quality += f"; the same top-1 as float32 on {summary.top1_agreement:.0%}"
    shares = sorted(summary.work_shares.items(), key=lambda share: -share[1])
    work = "; ".join(f"{share:.1%} in {form}" for form, share in shares)
    names = {layer.node: layer.name for layer in summary.layer_choices}
    floats = ", ".join(names.get(node, node) for node in summary.float_layers)
    floats = "all layers" if summary.precision == "float32" else floats
    ranges = [f"{name} from {a:.4g} to {b:.4g}" for name, (a, b) in summary.input_ranges.items()]
    lines = [
        ("quality", quality),
        ("samples", "; ".join(ranges)),
        ("pixels", _pixel_flags(summary.preprocessing or {})),
        ("work", work),
        ("in float", floats or "no layers"),
    ]
    return [(heading, text) for heading, text in lines if text]


def layer_lines(summary: Summary) -> list[str]:
    """A table of the layers that hurt most."""
    from farm.report import harms

    layers = harms.shortlist(summary.layer_choices)
    rows = [harms.HEADINGS, *map(harms.cells, layers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    title = f"{harms.TITLE} ({len(layers)} of {len(summary.layer_choices)}; --json has all):"
    return [title, *table] if layers else []


def _pixel_flags(preprocessing: Mapping[str, Any]) -> str:
    """The options that prepare photos in the same way."""
    left_out = ("scale", "mean", "std") if preprocessing.get("pixels") else ("pixels",)
    return " ".join(
        f"--{name.replace('_', '-')} {_flag_value(value)}"
        for name, value in preprocessing.items()
        if name not in left_out
    )


def _flag_value(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_flag_value, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def print_precision(summary: Summary) -> None:
    for heading, text in precision_lines(summary):
        print(printable(f"{heading.capitalize()}: {text}."))
    for line in layer_lines(summary):
        print(printable(line))

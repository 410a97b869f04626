"""What the commands say of a library's precision."""

from farm.precision.summary import Summary


def precision_lines(summary: Summary) -> list[tuple[str, str]]:
    """Headings and texts. There are none unless farm could choose the precision."""
    if summary.tolerance is None:
        return []
    noise = f"{summary.noise:.2g} on {summary.judged_samples} samples"
    noise += f", within the tolerance of {summary.tolerance:g}"
    if summary.top1_agreement is not None:
        noise += f"; the same top-1 as float32 on {summary.top1_agreement:.0%}"
    shares = sorted(summary.work_shares.items(), key=lambda share: -share[1])
    work = "; ".join(f"{share:.1%} in {form}" for form, share in shares)
    floats = "all layers" if summary.precision == "float32" else ", ".join(summary.float_layers)
    lines = [("noise", noise), ("work", work), ("in float", floats or "no layers")]
    return [(heading, text) for heading, text in lines if text]


def print_precision(summary: Summary) -> None:
    from farm.cli.output import printable

    for heading, text in precision_lines(summary):
        print(printable(f"{heading.capitalize()}: {text}."))

"""A GPU's peak kernel. Stored timings of it are compared across releases, so it must not change."""

from farm.backends.opencl.source import GpuProgram, literal
from farm.backends.signature import Parameter

_ITEMS, _CHAINS, _LANES, _STEPS = 2**15, 5, 8, 256
FLOPS = 2 * _ITEMS * _CHAINS * _LANES * _STEPS
PARAMETERS = (
    Parameter((_CHAINS * _LANES,), "float32", "input"),
    Parameter((_ITEMS * 4,), "float32", "output"),
)


def program(largest_group: int) -> GpuProgram:
    peak = GpuProgram()
    source = peak.buffer("float32", _CHAINS * _LANES, "input")
    result, f = peak.buffer("float32", _ITEMS * 4, "output"), peak.kernel()
    (item,) = f.grid((_ITEMS,), (min(64, largest_group),))
    # It differs between work items, or one of them could do the work of all.
    growth = f.let(f"{literal(1e-12)} * ({item} + 1)", "float")
    starts = (f.load_vector(source, chain * _LANES, _LANES, "float") for chain in range(_CHAINS))
    sums = [f.variable(f"float{_LANES}", start) for start in starts]
    with f.loop(_STEPS, unroll=4):
        f.add(" ".join(f"{each} += {each} * {growth};" for each in sums))
    f.store_quad(result, f"4 * {item}", " + ".join(f"{each}.lo + {each}.hi" for each in sums))
    return peak

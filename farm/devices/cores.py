"""A device's online cores, and which of them are the fast ones."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farm.devices.arm_cores import CORE_TYPES, UNKNOWN, CoreType, Size, known_features
from farm.devices.facts import CPU_FOLDER, EFFICIENCY_CORES, Facts
from farm.settings.values import parse_cpus


@dataclass(frozen=True)
class Core:
    """One online core.

    `part` is the raw identity. `is_sibling` marks a physical core's second hardware thread.
    """

    index: int
    part: str
    name: str
    type: CoreType
    features: frozenset[str]
    max_khz: int
    is_sibling: bool

    @property
    def speed(self) -> tuple[bool, int, Size]:
        """For ordering. A little core is the slower one even at a higher clock."""
        return self.type.size > Size.LITTLE, self.max_khz, self.type.size


def online_cores(facts: Facts) -> list[Core]:
    listed, _ = _parse_cpuinfo(facts.cpuinfo)
    return _cores(facts, cpu_list(facts, f"{CPU_FOLDER}/online") or tuple(listed) or (0,))


def described_cores(facts: Facts) -> list[Core]:
    """The Arm cores, online or not, that cpuinfo gives a part of their own."""
    listed, _ = _parse_cpuinfo(facts.cpuinfo)
    return _cores(facts, [index for index, fields in listed.items() if "CPU part" in fields])


def fastest_first(cores: Sequence[Core]) -> list[Core]:
    # With nothing else to go by, later cores are the faster ones on nearly all chips.
    first_of_part = {core.part: core.index for core in reversed(cores)}
    return sorted(cores, key=lambda core: (core.speed, first_of_part[core.part]), reverse=True)


def fast_cores(cores: Sequence[Core]) -> list[Core]:
    """Those outside the slowest cluster, or all where there is one cluster."""
    ordered = fastest_first(cores)
    slowest = ordered[-1]
    fast = [core for core in ordered if (core.part, core.speed) != (slowest.part, slowest.speed)]
    return fast or ordered


def cpu_list(facts: Facts, path: str) -> tuple[int, ...]:
    """The cores that a sysfs file names, as `0-2,4` or as `0 1 2 4`."""
    try:
        return parse_cpus(",".join(facts.sysfs.get(path, "").split()))
    except ValueError:
        return ()


def _parse_cpuinfo(text: str) -> tuple[dict[int, dict[str, str]], dict[str, str]]:
    """Each core's fields, and each field's last value: old kernels print most only once."""
    cores: dict[int, dict[str, str]] = {}
    shared: dict[str, str] = {}
    current: dict[str, str] = {}
    for line in text.splitlines():
        name, _, value = (part.strip() for part in line.partition(":"))
        if name == "processor" and value.isdigit():
            current = cores[int(value)] = {}
        else:
            current[name] = shared[name] = value
    return cores, shared


def _cores(facts: Facts, indices: Sequence[int]) -> list[Core]:
    listed, shared = _parse_cpuinfo(facts.cpuinfo)
    own = {index: _parse_cpuinfo(text)[1] for index, text in facts.cpuinfo_by_core.items()}
    return [
        _core(index, {**shared, **listed.get(index, {}), **own.get(index, {})}, facts)
        for index in indices
    ]


def _core(index: int, fields: Mapping[str, str], facts: Facts) -> Core:
    folder = f"{CPU_FOLDER}/cpu{index}"
    is_sibling = index in cpu_list(facts, f"{folder}/topology/thread_siblings_list")[1:]
    if "vendor_id" in fields:
        # x86 cores of one kind differ in their top clocks, so clocks don't mark clusters.
        is_small = index in cpu_list(facts, EFFICIENCY_CORES)
        part = ":".join(fields.get(name, "") for name in ("vendor_id", "cpu family", "model"))
        kind = CoreType("generic", Size.LITTLE if is_small else Size.BIG, 0)
        name = " ".join(re.sub(r"\((R|TM)\)", "", fields.get("model name", "x86")).split())
        flags = frozenset(fields.get("flags", "").split())
        return Core(index, part, name, kind, flags, 0, is_sibling)
    numbers = (_hexadecimal(fields.get("CPU implementer")), _hexadecimal(fields.get("CPU part")))
    part = f"{numbers[0]:02x}:{numbers[1]:03x}"
    kind = CORE_TYPES.get(numbers, UNKNOWN)
    clock = facts.sysfs.get(f"{folder}/cpufreq/cpuinfo_max_freq", "")
    name = f"CPU {part}" if kind.mcpu == "generic" else kind.mcpu
    features = frozenset(fields.get("Features", "").split())
    features |= known_features(*numbers, _hexadecimal(fields.get("CPU variant")))
    return Core(index, part, name, kind, features, int(clock) if clock.isdigit() else 0, is_sibling)


def _hexadecimal(text: str | None) -> int:
    return int(text, 16) if text and re.fullmatch(r"0x[0-9a-fA-F]+", text) else 0

"""Raw text from a device: the shell commands that print it, and its parsing."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from farm.errors import FarmError

CPU_FOLDER = "/sys/devices/system/cpu"
EFFICIENCY_CORES = "/sys/devices/cpu_atom/cpus"
SME_VECTOR_BYTES = "/proc/sys/abi/sme_default_vector_length"
SYSFS_FILES = (
    f"{CPU_FOLDER}/online",
    f"{CPU_FOLDER}/present",
    f"{CPU_FOLDER}/cpu[0-9]*/cpufreq/related_cpus",
    f"{CPU_FOLDER}/cpu[0-9]*/cpufreq/cpuinfo_max_freq",
    f"{CPU_FOLDER}/cpu[0-9]*/topology/thread_siblings_list",
    EFFICIENCY_CORES,
    SME_VECTOR_BYTES,
)


@dataclass(frozen=True)
class Facts:
    """What a device says of its processor and system.

    `machine` is `uname -m`. `bits` is the userland's, which may be 32 on a 64-bit kernel.

    `cpuinfo_by_core` is the file as read on each core, for kernels that describe only the reader's.
    """

    cpuinfo: str
    sysfs: Mapping[str, str] = field(default_factory=dict)
    properties: Mapping[str, str] = field(default_factory=dict)
    machine: str = ""
    bits: int | None = None
    musl: bool = False
    release: str = ""
    cpuinfo_by_core: Mapping[int, str] = field(default_factory=dict)


def print_files(patterns: Iterable[str]) -> str:
    """A command that prints path:value lines."""
    return f"grep -H . {' '.join(patterns)}"


def sections_script(commands: Mapping[str, str]) -> str:
    """One line of shell for all the commands. Those that a device lacks print nothing."""
    parts = (f"echo @@{name}; {command} 2>/dev/null" for name, command in commands.items())
    return "; ".join([*parts, "echo @@end"])


def parse_sections(output: str) -> dict[str, str]:
    _, *pieces = re.split(r"@@(\w+)\n", output.replace("\r", ""))
    sections = dict(zip(pieces[::2], pieces[1::2], strict=True))
    if "end" not in sections:
        raise FarmError(f"Its shell didn't run a command. It said: {output.strip()[-200:]!r}")
    return sections


def parse_files(text: str) -> dict[str, str]:
    """Folders and values may hold colons (`soc:firmware`), but the files' own names don't."""
    pairs = re.findall(r"^(/.*/[^/:\n]+):(.*)$", text, re.MULTILINE)
    return {path: value.strip() for path, value in pairs}


def parse_properties(text: str) -> dict[str, str]:
    return dict(re.findall(r"^\[(.+?)\]: \[(.*)\]", text, re.MULTILINE))


FACTS_SCRIPT = sections_script(
    {
        "cpuinfo": "cat /proc/cpuinfo",
        "sysfs": print_files(SYSFS_FILES),
        "getprop": "getprop",
        "machine": "uname -m",
        "release": "uname -r",
        "elf_class": "od -An -tu1 -j4 -N1 /bin/sh",
        "musl": "grep -c ld-musl /proc/self/maps",
    }
)


def parse_facts(output: str) -> Facts:
    sections = parse_sections(output)
    return Facts(
        cpuinfo=sections["cpuinfo"],
        sysfs=parse_files(sections["sysfs"]),
        properties=parse_properties(sections["getprop"]),
        machine=sections["machine"].strip(),
        bits={"1": 32, "2": 64}.get(sections["elf_class"].strip()),
        musl=sections["musl"].strip() not in ("", "0"),
        release=sections["release"].strip(),
    )

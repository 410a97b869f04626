"""Reads a device's facts with all its cores awake.

Some kernels take idle cores offline, the fast ones first. Only load brings them back without root.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from farm.devices.cores import cpu_list, described_cores, online_cores
from farm.devices.facts import (
    CPU_FOLDER,
    FACTS_SCRIPT,
    Facts,
    parse_facts,
    parse_sections,
    sections_script,
)
from farm.errors import FarmError

_ONLINE, _PRESENT = f"{CPU_FOLDER}/online", f"{CPU_FOLDER}/present"
_WAKE_SECONDS = 4
_MOST_LOOPS = 17


def read_facts(run: Callable[[str], str]) -> Facts:
    """`run` gives a shell script's output on the device."""
    facts = parse_facts(run(FACTS_SCRIPT))
    present = cpu_list(facts, _PRESENT)
    # Old Arm kernels print one part for all cores: that of the core which reads the file.
    unnamed = present if len(present) > 1 and facts.cpuinfo.count("CPU part") == 1 else ()
    if not unnamed and not _offline(facts):
        return facts
    output = run(_under_load(f"{FACTS_SCRIPT}; {_cpuinfo_on_each(unnamed)}", len(present)))
    facts, sections = parse_facts(output), parse_sections(output)
    if facts.cpuinfo.count("CPU part") > 1:  # There was one part because one core was online.
        return facts
    return replace(facts, cpuinfo_by_core={cpu: sections[f"cpu{cpu}"] for cpu in unnamed})


def require_fast_cores(facts: Facts) -> None:
    """Refuses a phone whose fast cores stay offline, which would pass for a slower class."""
    online = online_cores(facts)
    sizes = {core.index: core.type.size for core in described_cores(facts)}
    clustered = {
        cpu
        for core in online
        for cpu in cpu_list(facts, f"{CPU_FOLDER}/cpu{core.index}/cpufreq/related_cpus")
    }

    def is_faster(cpu: int) -> bool:
        if len(sizes) > 1 and cpu in sizes:
            return sizes[cpu] > max(core.type.size for core in online)
        # Of an unknown kind. Later clusters are the faster ones on nearly all chips.
        is_later_cluster = len(clustered) > 1 and cpu > max(clustered)
        return is_later_cluster and len({core.speed for core in online}) == 1

    if asleep := [cpu for cpu in _offline(facts) if is_faster(cpu)]:
        raise FarmError(
            f"Its fast cores ({', '.join(map(str, asleep))}) stay offline even under load. Let it "
            "cool and turn its battery saver off, or name other cores in its `cpus` setting."
        )


def _offline(facts: Facts) -> list[int]:
    online = cpu_list(facts, _ONLINE)
    return [cpu for cpu in cpu_list(facts, _PRESENT) if online and cpu not in online]


def _cpuinfo_on_each(cpus: Sequence[int]) -> str:
    return sections_script({f"cpu{cpu}": f"taskset {1 << cpu:x} cat /proc/cpuinfo" for cpu in cpus})


def _under_load(script: str, cores: int) -> str:
    # One loop more than there are cores, since governors add a core only when work queues.
    # The loops watch this shell, so that they end even if it is killed.
    loop = '{ while kill -0 $$; do :; done; } </dev/null >/dev/null 2>&1 & loops="$loops $!"'
    is_awake = f'test "$(cat {_ONLINE})" = "$(cat {_PRESENT})"'
    return (
        f"loops=; for _ in {_count_to(min(cores + 1, _MOST_LOOPS))}; do {loop}; done; "
        f"for _ in {_count_to(_WAKE_SECONDS)}; do sleep 1; {is_awake} && break; done; "
        f"{script}; kill $loops; true"
    )


def _count_to(last: int) -> str:
    return " ".join(map(str, range(1, last + 1)))

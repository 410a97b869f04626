"""From a device's raw facts and its settings to its class and cores."""

import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from farm.devices.cores import Core, fast_cores, fastest_first, online_cores
from farm.devices.facts import Facts
from farm.devices.targets import target_for
from farm.errors import FarmError
from farm.ir.target import DeviceClass, Target
from farm.settings import DeviceSettings


@dataclass(frozen=True)
class Probe:
    """A device's class and cores.

    `cpus` are the cores to time on, fastest first; `spare` ones serve further threads.
    """

    device_class: DeviceClass
    cpus: tuple[int, ...] = ()
    spare: tuple[int, ...] = ()
    software: str = ""

    def cpus_for(self, threads: int) -> tuple[int, ...]:
        """One core for each thread."""
        return tuple(itertools.islice(itertools.cycle(self.cpus + self.spare), threads))


def probe(facts: Facts, device: DeviceSettings, allowed: Set[int] | None = None) -> Probe:
    """Without `cpus` in the settings, only cores in `allowed` are used."""
    cores = online_cores(facts)
    usable = [core for core in cores if allowed is None or core.index in allowed] or cores
    chosen = _chosen_cores(cores, device.cpus) if device.cpus else fast_cores(usable)
    chosen.sort(key=lambda core: core.is_sibling)
    spare = [] if device.cpus else [core for core in fastest_first(usable) if core not in chosen]
    threads = device.threads or sum(not core.is_sibling for core in chosen) or len(chosen)
    if device.emulator:
        device_class = declared_class(device, threads)
    else:
        device_class = _probed_class(facts, cores, chosen, device, threads)
    build = facts.properties.get("ro.build.fingerprint")
    return Probe(device_class, _indices(chosen), _indices(spare), build or facts.release)


def declared_class(device: DeviceSettings, threads: int) -> DeviceClass:
    """The class of an emulated or external device, of which only the settings tell."""
    assert device.target and device.target.mtriple
    target = device.target.over(Target(device.target.mtriple))
    identity = {"target": _as_text(target)}
    cpu = target.architecture if target.mcpu == "generic" else target.mcpu
    if device.emulator:
        identity["emulator"] = Path(device.emulator[0]).name
        label, description = "emulated", f"{cpu}, emulated by {identity['emulator']}"
    else:
        identity["key"] = device.key
        label, description = "external", f"{cpu}, external"
    name = _class_id(f"{label}-{target.architecture}", identity)
    return DeviceClass(name, description, target, threads, bool(device.emulator), identity)


def _chosen_cores(cores: Sequence[Core], cpus: Sequence[int]) -> list[Core]:
    online = _indices(cores)
    if missing := [cpu for cpu in cpus if cpu not in online]:
        raise FarmError(
            f"Device `cpus` names core {missing[0]}, but the online cores are "
            f"{', '.join(map(str, online))}. Change the setting."
        )
    return [core for core in fastest_first(cores) if core.index in cpus]


def _probed_class(
    facts: Facts,
    cores: Sequence[Core],
    chosen: Sequence[Core],
    device: DeviceSettings,
    threads: int,
) -> DeviceClass:
    probed = target_for(facts, cores, chosen[0])
    target = device.target.over(probed) if device.target else probed
    system = "android" if probed.is_android else "linux"
    identity = {"os": system, "abi": probed.mtriple, "parts": _parts(cores)}
    # A virtual machine may hide vector units of the CPU that it names.
    if vectors := sorted(cores[0].features & {"avx", "avx2", "avx512f"}):
        identity["vectors"] = ",".join(vectors)
    if device.target:
        stated = device.target
        identity["target"] = _as_text(Target(stated.mtriple or "", stated.mcpu or "", stated.mattr))
    if device.cpus and _kinds(chosen) != _kinds(fast_cores(cores)):
        identity["cores"] = _kinds(chosen)
    if "1" in (facts.properties.get("ro.kernel.qemu"), facts.properties.get("ro.boot.qemu")):
        identity["emulator"] = "android"
    counts = Counter(core.name for core in fastest_first(cores))
    description = " + ".join(f"{count}x {name}" for name, count in counts.items())
    if "emulator" in identity:
        description += ", emulated"
    name = _class_id(f"{system}-{probed.architecture}", identity)
    return DeviceClass(name, description, target, threads, "emulator" in identity, identity)


def _indices(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(core.index for core in cores)


def _parts(cores: Sequence[Core]) -> str:
    return ",".join(sorted({core.part for core in cores}))


def _kinds(cores: Sequence[Core]) -> str:
    # Intel's performance and efficiency cores share a part.
    is_little = {not core.speed[0] for core in cores}
    return _parts(cores) + (" little" if True in is_little else "")


def _as_text(target: Target) -> str:
    return " ".join([target.mtriple, target.mcpu, *sorted(target.mattr)])


def _class_id(label: str, identity: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"{re.sub(r'[^a-z0-9_-]', '', label)}-{digest[:8]}"

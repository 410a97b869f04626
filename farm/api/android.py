"""What goes into an AAR: the code of a key's Android classes, and a baseline for each ABI."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from farm import backends
from farm.api.specs import BuildSpec, builder_for, joint_identity
from farm.compiler.lowering import lower
from farm.compiler.variant import Variant
from farm.devices.named_targets import android_baseline
from farm.errors import InputError
from farm.host import cores
from farm.settings import Settings
from farm.shipping import aar
from farm.target import DeviceClass, Target
from farm.toolchains.elf import cpu_family
from farm.toolchains.jdk import find_jdk


def android_classes(key: str, classes: Sequence[DeviceClass]) -> list[DeviceClass]:
    """Those that an AAR can hold, 64-bit Arm first."""
    phones = [each for each in classes if each.target.is_android]
    if not phones:
        raise InputError(
            f"--aar is for Android, and {key} is {classes[0].target.mtriple}. "
            "Give the --key of your phones, or --target android-arm64."
        )
    return sorted(phones, key=lambda each: (cpu_family(each.target), each.id))


def write_aar(path: Path, name: str, specs: Sequence[BuildSpec], settings: Settings) -> None:
    """`specs` has one for each class and set of shapes."""
    by_abi: dict[str, list[BuildSpec]] = {}
    for spec in specs:
        by_abi.setdefault(cpu_family(spec.device_class.target), []).append(spec)
    libraries = []
    for group in by_abi.values():
        with builder_for(group[0], settings) as builder:
            library = builder.library(variants_of(group), joint_identity(group), name)
            libraries.append((builder.toolchain, library))
    with cores.working():
        aar.write_aar(path, name, libraries, find_jdk())


def variants_of(specs: Sequence[BuildSpec]) -> list[Variant]:
    """For the classes of one ABI. Of those that suit a CPU equally, the library takes the first."""
    by_class: dict[str, list[BuildSpec]] = {}
    for spec in specs:
        by_class.setdefault(spec.device_class.id, []).append(spec)
    tuned_first = sorted(by_class.values(), key=lambda shapes: not any(s.configs for s in shapes))
    # The library can't tell classes of one target and the same cores apart.
    distinct: dict[tuple[Target, tuple[int, ...]], list[BuildSpec]] = {}
    for shapes in tuned_first:
        device_class = shapes[0].device_class
        distinct.setdefault((device_class.target, _core_parts(device_class)), shapes)
    variants = [
        replace(spec.variant, cores=parts)
        for (_, parts), shapes in distinct.items()
        for spec in shapes
    ]
    baseline = android_baseline(specs[0].device_class.target).target
    if all(variant.target != baseline for variant in variants):
        variants += [_untuned(spec, baseline) for spec in tuned_first[0]]
    return variants


def _untuned(spec: BuildSpec, target: Target) -> Variant:
    """It keeps the precisions of `spec`, and so needs no weights of its own."""
    threads = spec.scope.threads
    with cores.working():
        program = lower(spec.model, backends.machine_for(target, threads))
    return Variant(program, {}, target, threads)


def _core_parts(device_class: DeviceClass) -> tuple[int, ...]:
    """An Arm class's facts have its kinds of core as implementer and part: "41:d05,41:d0b"."""
    if cpu_family(device_class.target) not in ("aarch64", "armv7"):
        return ()
    parts = re.findall(r"\b[0-9a-f]{2}:([0-9a-f]{3})\b", device_class.facts.get("parts", ""))
    return tuple(int(part, 16) for part in parts)

"""Which codes go into a library: those of its device classes, and those that it falls back to."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from farm import backends
from farm.builds.builder import LibraryBuilder
from farm.devices import named_targets
from farm.devices.local import local_class
from farm.errors import InputError
from farm.frontend.lowering import lower
from farm.host import cores
from farm.ir.target import DeviceClass, Target
from farm.link.variant import Variant, suits
from farm.planning.specs import BuildSpec, joint_identity, make_spec
from farm.store.database import Store
from farm.toolchains.elf import cpu_family

_USUAL_THREADS = named_targets.named_class("android-arm64").threads


@dataclass(frozen=True)
class Code:
    """All that a library holds for one target: the model at each of its `shapes`.

    `cores` are as in `Variant`. A `fallback` is for other devices than its class's, and has a name.
    """

    shapes: Sequence[BuildSpec]
    cores: tuple[int, ...] = ()
    fallback: str | None = None

    @property
    def device_class(self) -> DeviceClass:
        return self.shapes[0].device_class

    @property
    def target(self) -> Target:
        return self.device_class.target

    @property
    def needs_driver(self) -> bool:
        return backends.backend_of(self.target).driver is not None

    @property
    def variants(self) -> list[Variant]:
        return [replace(spec.variant, cores=self.cores) for spec in self.shapes]

    @property
    def label(self) -> str:
        return f"{self.fallback or self.device_class.id} ({self.target.backend})"


@dataclass(frozen=True)
class Library:
    """Codes for one ABI, and the builder that links them. Without a name it is model.so."""

    codes: Sequence[Code]
    builder: LibraryBuilder
    name: str | None = None

    def build(self) -> Path:
        variants = [variant for code in self.codes for variant in code.variants]
        identity = joint_identity([spec for code in self.codes for spec in code.shapes])
        return self.builder.library(variants, identity, self.name)


def android_classes(key: str, classes: Sequence[DeviceClass]) -> list[DeviceClass]:
    """Those that an AAR can hold, 64-bit Arm first."""
    phones = [each for each in classes if each.target.is_android]
    if not phones:
        raise InputError(
            f"--aar is for Android, and {key} is {classes[0].target.mtriple}. "
            "Give the --key of your phones, or --target android-arm64."
        )
    return sorted(phones, key=lambda each: (cpu_family(each.target), each.id))


def for_bundle(store: Store, shapes: Sequence[BuildSpec]) -> list[Code]:
    """An accelerator's code is followed by code for any of its kind, and for the CPU."""
    return _with_fallbacks(
        store, [Code(shapes)], lambda c: backends.generic_class(c, c.target.backend)
    )


def for_aar(store: Store, by_class: Sequence[Sequence[BuildSpec]]) -> list[Code]:
    """For the classes of one ABI. Its baselines run on any phone."""
    codes = [Code(shapes, _core_parts(shapes[0].device_class)) for shapes in by_class]
    offloaded = [code for code in codes if code.needs_driver]
    if len(offloaded) == len(codes):
        offloaded = []
    else:  # A baseline for any accelerator would take over the classes that are best on their CPU.
        codes = [_for_cpu(store, code) if code.needs_driver else code for code in codes]
    rest = _with_fallbacks(store, codes, lambda c: named_targets.android_baseline(c.target))
    return offloaded + rest


def _with_fallbacks(
    store: Store, codes: Sequence[Code], baseline_of: Callable[[DeviceClass], DeviceClass]
) -> list[Code]:
    """Of those that suit a device equally, the library takes the first."""
    # It can't tell classes of one target and the same cores apart.
    distinct: dict[object, Code] = {}
    ranked = sorted(codes, key=lambda code: not any(spec.configs for spec in code.shapes))
    for code in (*ranked, *(_on_neon(code) for code in ranked if code.target.matrix_bytes)):
        distinct.setdefault((code.target, code.cores), code)
    kept = list(distinct.values())
    baseline = baseline_of(kept[0].device_class).target.without_matrix_unit()
    if all(code.target != baseline for code in kept):
        shapes = [_untuned(spec, baseline) for spec in kept[0].shapes]
        kept.append(Code(shapes, fallback=f"the {cpu_family(baseline)} baseline"))
    if backends.backend_of(baseline).driver:  # A device may lack it.
        kept += _with_fallbacks(store, [_for_cpu(store, code) for code in codes], baseline_of)
    return kept


def _on_neon(code: Code) -> Code:
    """The same programs. A task that ran on the matrix unit takes its default config."""
    target = code.target.without_matrix_unit()

    def on_neon(spec: BuildSpec) -> BuildSpec:
        kernels, threads = spec.program.kernels, spec.scope.threads
        configs = {t: c for t, c in spec.configs.items() if suits(kernels[t], c, target, threads)}
        device_class = replace(spec.device_class, target=target)
        return replace(spec, device_class=device_class, configs=configs)

    shapes = [on_neon(spec) for spec in code.shapes]
    return Code(shapes, code.cores, f"{code.device_class.id} without SME2")


def _for_cpu(store: Store, code: Code) -> Code:
    return replace(code, shapes=[_on_cpu(store, spec) for spec in code.shapes])


def _untuned(spec: BuildSpec, target: Target) -> BuildSpec:
    """It keeps the precisions of `spec`, and so needs no weights of its own."""
    with cores.working():
        program = lower(spec.model, backends.machine_for(target, spec.scope.threads))
    device_class = replace(spec.device_class, target=target)
    return replace(spec, program=program, device_class=device_class, configs={}, borrowed={})


def _on_cpu(store: Store, spec: BuildSpec) -> BuildSpec:
    """For the CPU beside an accelerator, with what is tuned for it. It keeps the precisions too."""
    unknown = replace(backends.cpu_class(spec.device_class), threads=_USUAL_THREADS)
    known = (*store.classes(spec.key), local_class())
    cpu = next((each for each in known if each.id == unknown.id), unknown)
    return replace(make_spec(store, spec.model, spec.key, cpu, None, None), model=spec.model)


def _core_parts(device_class: DeviceClass) -> tuple[int, ...]:
    """An Arm class's facts have its kinds of core as implementer and part: "41:d05,41:d0b"."""
    if cpu_family(device_class.target) not in ("aarch64", "armv7"):
        return ()
    parts = re.findall(r"\b[0-9a-f]{2}:([0-9a-f]{3})\b", device_class.facts.get("parts", ""))
    return tuple(int(part, 16) for part in parts)

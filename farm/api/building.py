"""From the best configs to a library."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from farm.api import android
from farm.api.classes import classes_to_build, current_settings
from farm.api.clearance import clear
from farm.api.options import ModelOptions, takes_model_options
from farm.api.specs import (
    BuildSpec,
    Progress,
    build_together,
    builder_for,
    make_specs,
    off_device_cores,
)
from farm.errors import InputError
from farm.host import cores
from farm.models.sources import ModelSource
from farm.precision.summary import Summary
from farm.settings import Settings
from farm.shipping import files
from farm.shipping.bundle import write_bundle
from farm.shipping.manifest import write_manifest
from farm.shipping.names import DEFAULT_NAME, check_name
from farm.store.database import open_store
from farm.toolchains.jdk import find_jdk


@dataclass(frozen=True)
class BuildResult(Summary):
    """A library that was built, and how much of it is tuned.

    `checked`: a device of this farm ran this very library, and it was right. Of the tasks,
    `tuned_tasks` have a stored config, which may be their default; `searched_tasks` have had a
    second config tried; and `non_default_tasks` use another config than their default.
    These describe `library`, over all its shapes. It is for the first of an AAR's `aar_classes`.
    """

    model: str
    key: str
    device_class: str
    threads: int
    library: Path
    manifest: Path
    bundle: bool
    tasks: int
    tuned_tasks: int
    checked: bool
    notices: tuple[str, ...]
    searched_tasks: int = 0
    non_default_tasks: int = 0
    name: str = DEFAULT_NAME
    aar: Path | None = None
    aar_classes: tuple[str, ...] = ()


@takes_model_options
def build(
    model: ModelSource,
    output: str | Path,
    *,
    key: str | None = None,
    device_class: str | None = None,
    target: str | None = None,
    threads: int | None = None,
    untuned: bool = False,
    bundle: bool = False,
    aar: bool = False,
    name: str = DEFAULT_NAME,
    config: Path | None = None,
    on_progress: Progress | None = None,
    **options: Unpack[ModelOptions],
) -> BuildResult:
    """Writes model.so and manifest.json into the folder `output`, and nothing if it fails.

    A library that is known to be wrong is refused, and one for this machine is checked first.
    `target`, such as "android-arm64", stands in for a device class and needs no device.
    `bundle` adds headers, CMake targets and a C++ example.
    `aar` adds an Android archive for all the key's classes. `name` names it and the bundle.
    """
    check_name(name)
    if target is not None and (key, device_class) != (None, None):
        raise InputError("--target is in place of --key and --class. Give it or them.")
    settings, folder = current_settings(config), Path(output)
    files.check_folder(folder)
    with open_store() as store:
        key, classes = classes_to_build(
            settings, store, key, device_class, target, aar, options["backend"]
        )
        if aar:
            classes = android.android_classes(key, classes)
            find_jdk()  # Its absence is better told before the work than after.
        with off_device_cores(settings):
            untuned = untuned or target is not None
            by_class = make_specs(store, model, options, key, classes, threads, untuned)
        shapes, chosen = by_class[0], classes[0]
        spec, threads = shapes[0], shapes[0].scope.threads
        tasks = {task_id for each in shapes for task_id in each.program.kernels}
        searched = len(store.searched(spec.scope, tasks))
    changed = (each.all_configs.items() - each.defaults.items() for each in shapes)
    counts: dict[str, Any] = {
        "tasks": len(tasks),
        "tuned_tasks": len({task_id for each in shapes for task_id in each.configs}),
        "non_default_tasks": len({task_id for pairs in changed for task_id, _ in pairs}),
    }

    recheck = bool(options["inputs"])
    built, unchecked, notices = _build_cleared(shapes, settings, recheck)
    summary = max((each.summary(built) for each in shapes), key=lambda each: each.noise or 0)
    with files.staged(folder) as scratch:
        library, models = Path(shutil.copy(built, scratch / "model.so")), [s.model for s in shapes]
        write_manifest(
            library, models, chosen, summary, threads=threads, checked=not unchecked, **counts
        )
        if aar:
            # Each class's code is held to the rule for a library of its own.
            others = {
                each[0].device_class.id: _build_cleared(each, settings, recheck)[2]
                for each in by_class[1:]
            }
            notices = merged_notices({chosen.id: notices, **others})
            with off_device_cores(settings):
                specs = [spec for each in by_class for spec in each]
                android.write_aar(scratch / f"{name}.aar", name, specs, settings)
        if bundle:
            with off_device_cores(settings), builder_for(spec, settings) as builder:
                named, toolchain = build_together(shapes, builder, name), builder.toolchain
                with cores.working():
                    write_bundle(scratch, named, spec.model, toolchain, threads, name, on_progress)
    if name != DEFAULT_NAME and not (bundle or aar):
        notices += ("--name names what --bundle and --aar write, and neither was given.",)
    if not bundle and (folder / "example" / "main.cc").exists():
        notices += (f"The bundle in {folder} is from an earlier build. --bundle renews it.",)
    if not aar and (folder / f"{name}.aar").exists():
        notices += (f"{folder / name}.aar is from an earlier build. --aar renews it.",)
    return BuildResult(
        model=spec.model.identity.name,
        key=key,
        device_class=chosen.id,
        threads=threads,
        library=folder / "model.so",
        manifest=folder / "manifest.json",
        bundle=bundle,
        checked=not unchecked,
        searched_tasks=searched,
        notices=notices,
        name=name,
        aar=folder / f"{name}.aar" if aar else None,
        aar_classes=tuple(each.id for each in classes) if aar else (),
        **counts,
        **vars(summary),
    )


def _build_cleared(
    shapes: Sequence[BuildSpec], settings: Settings, recheck: bool
) -> tuple[Path, bool, tuple[str, ...]]:
    """The library, whether it is unchecked, and its notices. A wrong one raises FarmError."""
    with off_device_cores(settings), builder_for(shapes[0], settings) as builder:
        built = build_together(shapes, builder)
        with open_store() as store:
            unchecked = clear(store, shapes, built, builder, settings, recheck)
    by_shape = {
        spec.model.identity.shapes: (*spec.notices, *(spec.import_notices if unchecked else ()))
        for spec in shapes
    }
    return built, bool(unchecked), (*merged_notices(by_shape), *unchecked)


def merged_notices(notices_of: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Each notice once. One that isn't true of every class or shape says of which it is."""
    owners: dict[str, list[str]] = {}
    for owner, notices in notices_of.items():
        for notice in dict.fromkeys(notices):
            owners.setdefault(notice, []).append(owner)
    return tuple(
        notice if len(names) == len(notices_of) else f"For {', '.join(names)}: {notice}"
        for notice, names in owners.items()
    )

"""From the best configs to a library."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from farm.backends import DRIVERS
from farm.comparing.best import best_specs, refuse_choices
from farm.errors import FarmError
from farm.host import cores, files
from farm.ir.target import PROCESSORS
from farm.planning.classes import check_target_is_alone, classes_to_build, current_settings
from farm.planning.loading import make_specs
from farm.planning.options import ModelOptions, takes_model_options
from farm.planning.precision_options import limits_of
from farm.planning.specs import BuildSpec, Progress, off_device_cores
from farm.precision.summary import Summary
from farm.shipping import clearance, codes
from farm.shipping.aar import write_aar
from farm.shipping.bundle import write_bundle
from farm.shipping.linking import Linker
from farm.shipping.manifest import CheckedVariant, write_manifest
from farm.shipping.names import DEFAULT_NAME, check_name
from farm.sources.locating import ModelSource
from farm.store.database import open_store
from farm.toolchains.jdk import find_jdk


class TooLarge(FarmError):
    """A library is over `max_size_mb`, and was not written."""

    def __init__(self, message: str, library_bytes: int) -> None:
        super().__init__(message)
        self.library_bytes = library_bytes


@dataclass(frozen=True)
class BuildResult(Summary):
    """A library that was built, and how much of it is tuned.

    `checked`: a device of this farm ran this library, and it was right. `checked_on` says where
    the file that was written ran, and `variants` says so for each variant in it and in the AAR.
    `bundle_library` is the one that an app links. Of the tasks,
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
    checked_on: str | None = None
    variants: tuple[CheckedVariant, ...] = ()
    bundle_library: Path | None = None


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
    best: bool = False,
    bundle: bool = False,
    aar: bool = False,
    name: str = DEFAULT_NAME,
    config: Path | None = None,
    on_progress: Progress | None = None,
    **options: Unpack[ModelOptions],
) -> BuildResult:
    """Writes model.so and manifest.json into the folder `output`, and nothing if it fails.

    Each library is run first, on a device or else on this machine, and a wrong one is refused.
    So is a model.so that is over `max_size_mb`.
    `target`, such as "android-arm64", stands in for a device class and needs no device.
    `bundle` adds headers, CMake targets and a C++ example.
    `aar` adds an Android archive for all the key's classes. `name` names it and the bundle.
    `best` takes each class's threads, precision and back end from its stored comparison.
    """
    check_name(name)
    check_target_is_alone(target, key, device_class)
    if best:
        refuse_choices(options, target=target, threads=threads, untuned=untuned)
    settings, folder = current_settings(config), Path(output)
    files.check_folder(folder)
    with open_store() as store, contextlib.ExitStack() as workers:
        key, classes = classes_to_build(
            settings, store, key, device_class, target, aar, options["backend"]
        )
        if aar:
            classes = codes.android_classes(key, classes)
            find_jdk()  # Its absence is better told before the work than after.
        workers.enter_context(off_device_cores(settings))
        untuned = untuned or target is not None
        if best:
            by_class = best_specs(settings, store, model, options, key, classes)
        else:
            by_class = make_specs(store, model, options, key, classes, threads, untuned)
        shapes, spec = by_class[0], by_class[0][0]
        linker = Linker(store, settings, workers, bool(options["inputs"]), on_progress)
        checked = linker.recall(by_class)
        main = linker.bundle(shapes, name) if bundle else linker.plain(shapes)
        size = main.path.stat().st_size
        if problem := limits_of(options).size_problem(spec.original, spec.mix, size, not best):
            raise TooLarge(problem, size)
        in_aar = linker.aar(by_class, name) if aar else []
        searched = len(store.searched(spec.scope, _tasks(shapes)))

    found = [(each.file, *pair) for each in (main, *in_aar) for pair in each.codes]
    checked |= {c.device_class.id for _, c, f in found if f.is_device and not c.fallback}
    summary = max((each.summary(main.path) for each in shapes), key=lambda each: each.noise or 0)
    facts: dict[str, Any] = {
        "threads": spec.scope.threads,
        **_counts(shapes),
        "checked": spec.device_class.id in checked,
        "checked_on": main.findings[0].place,
        "variants": tuple(CheckedVariant(file, code.label, f.place) for file, code, f in found),
    }
    with files.staged(folder) as scratch, cores.working():
        if bundle:
            write_bundle(scratch, main.path, spec.model, spec.device_class.target, name)
        else:
            shutil.copy(main.path, scratch / "model.so")
        models = [each.model for each in shapes]
        write_manifest(scratch / "model.so", models, spec.device_class, summary, **facts)
        if aar:
            libraries = [(each.library.builder.toolchain, each.path) for each in in_aar]
            write_aar(scratch / f"{name}.aar", name, libraries, find_jdk())
    notices = merged_notices({s[0].device_class.id: _notices(s, checked) for s in by_class})
    notices += tuple({_not_run(code.target.backend) for _, code, f in found if not f.place})
    return BuildResult(
        model=spec.model.identity.name,
        key=key,
        device_class=spec.device_class.id,
        library=folder / "model.so",
        manifest=folder / "manifest.json",
        bundle=bundle,
        bundle_library=folder / main.file if bundle else None,
        searched_tasks=searched,
        notices=(*notices, *_folder_notices(folder, name, bundle, aar)),
        name=name,
        aar=folder / f"{name}.aar" if aar else None,
        aar_classes=tuple(each[0].device_class.id for each in by_class) if aar else (),
        **facts,
        **vars(summary),
    )


def _tasks(shapes: Sequence[BuildSpec]) -> set[str]:
    return {task_id for spec in shapes for task_id in spec.program.kernels}


def _counts(shapes: Sequence[BuildSpec]) -> dict[str, int]:
    changed = (spec.all_configs.items() - spec.defaults.items() for spec in shapes)
    return {
        "tasks": len(_tasks(shapes)),
        "tuned_tasks": len({task_id for spec in shapes for task_id in spec.configs}),
        "non_default_tasks": len({task_id for pairs in changed for task_id, _ in pairs}),
    }


def _notices(shapes: Sequence[BuildSpec], checked: set[str]) -> tuple[str, ...]:
    """Of one class."""
    if shapes[0].device_class.id in checked:
        return merged_notices({spec.model.identity.shapes: spec.notices for spec in shapes})
    by_shape = {s.model.identity.shapes: (*s.notices, *s.import_notices) for s in shapes}
    return *merged_notices(by_shape), clearance.unchecked_notice(shapes)


def _not_run(backend: str) -> str:
    return (
        f"The {PROCESSORS[backend]}'s code was not run: no device of its class is up, and this "
        f"machine has no {DRIVERS[backend].name} that can run it. Its answers are unchecked."
    )


def _folder_notices(folder: Path, name: str, bundle: bool, aar: bool) -> Iterator[str]:
    if name != DEFAULT_NAME and not (bundle or aar):
        yield "--name names what --bundle and --aar write, and neither was given."
    if not bundle and (folder / "example" / "main.cc").exists():
        yield f"The bundle in {folder} is from an earlier build. --bundle renews it."
    if not aar and (folder / f"{name}.aar").exists():
        yield f"{folder / name}.aar is from an earlier build. --aar renews it."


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

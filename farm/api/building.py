"""From the best configs to a library."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from farm.api.classes import current_settings, known_class
from farm.api.clearance import clear
from farm.api.options import ModelOptions, takes_model_options
from farm.api.precisions import mixer_for
from farm.api.specs import Progress, builder_for, check_import, load, make_spec, off_device_cores
from farm.devices.named_targets import named_class
from farm.errors import InputError
from farm.host import cores
from farm.models.sources import ModelSource
from farm.precision.summary import Summary
from farm.shipping import files
from farm.shipping.bundle import write_bundle
from farm.shipping.manifest import write_manifest
from farm.shipping.names import DEFAULT_NAME
from farm.store.database import open_store


@dataclass(frozen=True)
class BuildResult(Summary):
    """A library that was built, and how much of it is tuned.

    `checked`: a device of this farm ran this very library, and it was right. Of the tasks,
    `tuned_tasks` have a stored config, which may be their default; `searched_tasks` have had a
    second config tried; and `non_default_tasks` use another config than their default.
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
    config: Path | None = None,
    on_progress: Progress | None = None,
    **options: Unpack[ModelOptions],
) -> BuildResult:
    """Writes model.so and manifest.json into the folder `output`, and nothing if it fails.

    A library that is known to be wrong is refused, and one for this machine is checked first.
    `target`, such as "android-arm64", stands in for a device class and needs no device.
    `bundle` adds TVM's runtime for the device class, its headers and a C++ example.
    """
    if target is not None and (key, device_class) != (None, None):
        raise InputError("--target is in place of --key and --class. Give it or them.")
    settings, folder = current_settings(config), Path(output)
    files.check_folder(folder)
    with open_store() as store:
        if target is None:
            key, chosen = known_class(settings, store, key, device_class)
        else:
            key, chosen, untuned = target, named_class(target), True
        with off_device_cores(settings):
            loaded = load(model, options)
            mixer = mixer_for(loaded, options)
            check_import(loaded)
            spec = make_spec(store, loaded, key, chosen, threads, mixer, untuned)
        program = spec.program
        searched = len(store.searched(spec.scope, program.kernels))
    threads = spec.scope.threads
    counts: dict[str, Any] = {
        "tasks": len(program.kernels),
        "tuned_tasks": len(spec.configs),
        "non_default_tasks": len(spec.configs.items() - spec.defaults.items()),
    }

    with off_device_cores(settings), builder_for(spec, settings) as builder:
        built = spec.build(builder)
        named = spec.build(builder, DEFAULT_NAME) if bundle else None
        with open_store() as store:
            unchecked = clear(
                store, spec, built, builder, settings, recheck=bool(options["inputs"])
            )
    summary = spec.summary(built)
    with files.staged(folder) as scratch:
        library = Path(shutil.copy(built, scratch / "model.so"))
        write_manifest(
            library, loaded, chosen, summary, threads=threads, checked=not unchecked, **counts
        )
        if named:
            with off_device_cores(settings), cores.working():
                write_bundle(
                    scratch, named, spec.model, builder.toolchain, threads, progress=on_progress
                )
    notices = (*spec.notices, *spec.import_notices, unchecked) if unchecked else spec.notices
    if not bundle and (folder / "example" / "model_info.h").exists():
        notices += (f"The bundle in {folder} is from an earlier build. --bundle renews it.",)
    return BuildResult(
        model=loaded.identity.name,
        key=key,
        device_class=chosen.id,
        threads=threads,
        library=folder / "model.so",
        manifest=folder / "manifest.json",
        bundle=bundle,
        checked=not unchecked,
        searched_tasks=searched,
        notices=notices,
        **counts,
        **vars(summary),
    )

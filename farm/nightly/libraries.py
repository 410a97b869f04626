"""The libraries that a night leaves under --out."""

import json
from pathlib import Path

from farm.api.building import BuildResult, build
from farm.errors import FarmError
from farm.host import disk
from farm.host.files import staged
from farm.nightly.jobs import PRIORITY, Job
from farm.records import Run
from farm.shipping.names import DEFAULT_NAME
from farm.tuning.joint_check import check_shapes_together


def publish_library(job: Job, run: Run, out: Path, config: Path | None) -> Path:
    """Builds what `run` verified, and gives the library's path within `out`."""
    place = _place(job, run, run.scope.device_class)
    if len(job.by_shape()) > 1:
        scope, model = run.scope, job.settings.model
        check_shapes_together(
            model, job.model_options, run.key, scope.device_class, scope.threads, config, PRIORITY
        )
    with staged(out / place) as scratch:
        built = build(
            job.settings.model,
            scratch,
            key=run.key,
            device_class=run.scope.device_class,
            bundle=job.settings.bundle,
            name=job.settings.name or DEFAULT_NAME,
            config=config,
            **job.build_options(run.scope.threads),
        )
        _require_verified(built, run, built.checked)
    return place / built.library.name


def publish_aar(job: Job, run: Run, out: Path, config: Path | None) -> Path:
    """One for all the classes of the run's key. It gives the path within `out`."""
    place = _place(job, run, "aar")
    with staged(out / place) as scratch, disk.scratch(scratch) as folder:
        built = build(
            job.settings.model,
            folder,
            key=run.key,
            aar=True,
            name=job.settings.name or DEFAULT_NAME,
            config=config,
            **job.build_options(job.settings.threads),
        )
        _require_verified(built, run, all(variant.checked_on for variant in built.variants))
        assert built.aar
        built.aar.rename(scratch / built.aar.name)
    return place / built.aar.name


def _place(job: Job, run: Run, name: str) -> Path:
    threads = f"-{job.settings.threads}t" if job.settings.threads else ""
    return Path(job.folder, run.key, name + threads)


def _require_verified(built: BuildResult, run: Run, is_checked: bool) -> None:
    if not is_checked or json.loads(built.manifest.read_bytes())["digest"] != run.model.digest:
        raise FarmError(
            "The library that was built is not one that a device has verified, so the earlier "
            "one stays. Did the model change during the night? Run the job again."
        )

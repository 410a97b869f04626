"""The libraries that a night leaves under --out."""

from pathlib import Path

from farm.api.building import build
from farm.api.joint_check import check_shapes_together
from farm.errors import FarmError
from farm.host.files import staged
from farm.nightly.jobs import PRIORITY, Job
from farm.records import Run


def publish_library(job: Job, run: Run, out: Path, config: Path | None) -> Path:
    """Builds what `run` verified, and gives the library's path within `out`."""
    threads = f"-{job.settings.threads}t" if job.settings.threads else ""
    place = Path(job.folder, run.key, run.scope.device_class + threads)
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
            threads=run.scope.threads,
            config=config,
            **job.model_options,
        )
        if not built.checked:
            raise FarmError(
                "The library that was built is not one that a device has verified, so the earlier "
                "one stays. Did the model change during the night? Run the job again."
            )
    return place / built.library.name

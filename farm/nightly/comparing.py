"""A job with `compare: true`, whose results are the best of farm's ways on each class."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace

from farm.api.comparing import compare
from farm.host import install
from farm.nightly.jobs import PRIORITY, Job
from farm.nightly.process import JobSpec
from farm.nightly.results import JobResult
from farm.records import ModelIdentity, Run, RunStatus, Scope
from farm.records.ways import FARM
from farm.report.results import ComparisonResult, WayResult
from farm.tuning.progress import Progress
from farm.version import __version__


def best_ways(
    spec: JobSpec, on_progress: Callable[[Progress], None]
) -> Iterator[tuple[Job, JobResult, Run | None]]:
    """For each class: the job as if it had asked for that way, its result, and what to publish."""
    job, entry = spec.job, spec.job.settings
    found = compare(
        entry.model,
        key=job.key,
        time=spec.seconds,
        threads=entry.threads,
        priority=PRIORITY,
        config=spec.config,
        on_progress=on_progress,
        **job.model_options,
    )
    errors = dict(found.errors)
    for each in found.comparisons:
        if way := next((w for w in each.ways if w.runtime == FARM and not w.problem), None):
            model = ModelIdentity(each.model, each.digest, each.shapes)
            scope = Scope(each.device_class, way.threads, install.check_install())
            yield (
                _asking_for(job, way),
                _result(each, way),
                Run(model, each.key, scope, __version__, {}),
            )
        else:
            errors.setdefault(each.device_class, f"No way of farm's works. {each.recommendation}")
    for class_id, error in errors.items():
        yield job, JobResult(job.folder, job.key, class_id, error=error), None


def _asking_for(job: Job, way: WayResult) -> Job:
    chosen = {
        "precision": way.allowed_precision,
        "backend": way.backend,
        "tolerance": way.tolerance,
    }
    return replace(job, settings=job.settings.model_copy(update=chosen))


def _result(found: ComparisonResult, way: WayResult) -> JobResult:
    known = vars(found) | vars(way)
    shared = {each.name: known[each.name] for each in fields(JobResult) if each.name in known}
    return JobResult(**shared, status=RunStatus.DONE)

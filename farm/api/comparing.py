"""Finds the fastest way to run a model on each class of a key."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Unpack

from farm.builds.builder import BuilderFactory
from farm.builds.pool import BuildPool, LocalPool
from farm.builds.timeouts import Timeouts
from farm.comparing.contest import ClassContest, Means, Site
from farm.comparing.entries import Entries
from farm.coordinator.client import Farm, connect
from farm.devices.status import State
from farm.errors import DiskFull, FarmError, InputError
from farm.ir.target import BACKEND_NAMES, DEFAULT_BACKEND, PROCESSORS, DeviceClass
from farm.measure import leases
from farm.planning import specs
from farm.planning.classes import attached_class, attached_classes, current_settings
from farm.planning.options import NPUS, ModelOptions, takes_model_options_with_npus
from farm.providers.installation import CPU, XNNPACK, Unavailable, installation
from farm.report.results import ComparisonResult, WayResult
from farm.report.ways import comparison_result
from farm.search import halving
from farm.settings import Settings
from farm.sources.locating import ModelSource
from farm.store.database import Store, open_store
from farm.tuning.progress import Phase, Progress
from farm.tuning.publishing import Publisher

_ON_CPU = (CPU, XNNPACK)  # of ONNX Runtime's providers
_GONE = (State.OFFLINE, State.QUARANTINED)


@dataclass(frozen=True)
class CompareResult:
    """A comparison for each class. `results` has the ways of them all.

    `errors` says, by class, why it has no recommendation.
    """

    results: tuple[WayResult, ...]
    comparisons: tuple[ComparisonResult, ...]
    errors: dict[str, str]


@takes_model_options_with_npus
def compare(
    model: ModelSource,
    *,
    key: str | None = None,
    device_class: str | None = None,
    time: float | None = None,
    threads: int | None = None,
    cpu_only: bool = False,
    priority: int = 1,
    config: Path | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Unpack[ModelOptions],
) -> CompareResult:
    """Times every way to run the model on each class, tunes the likely ones, and recommends one.

    The classes share `time`, in seconds. `threads` is the most and `precision` the lowest to try.
    A `backend` other than the CPU must be there, and is the only accelerator that is tried.
    """
    began = monotonic()
    if time is not None and not time > 0:
        raise InputError(f"time must be more than 0 seconds, not {time}.")
    if threads is not None and threads < 1:
        raise InputError(f"--threads must be 1 or more, not {threads}.")
    backend, settings = options["backend"], current_settings(config)
    if cpu_only and backend != DEFAULT_BACKEND:
        raise InputError(f"--cpu-only leaves out --backend {backend}. Give one of them.")
    only = backend if cpu_only or backend != DEFAULT_BACKEND else None
    (key,) = leases.choose_keys(settings, [key] if key else [])

    with contextlib.ExitStack() as stack:
        # The devices start and the pool imports TVM while the model loads.
        farm, store = (
            stack.enter_context(connect(settings, [key])),
            stack.enter_context(open_store()),
        )
        stack.enter_context(specs.off_device_cores(farm.settings))
        builders = stack.enter_context(_builders(farm.settings))
        publisher, entries = stack.enter_context(Publisher(farm)), Entries(model, options, config)

        def report(runs: Sequence[Progress]) -> None:
            publisher.show(runs)
            if on_progress:
                for progress in runs:
                    on_progress(progress)

        report([Progress(entries.model.identity.name, Phase.PREPARING, key)])
        classes = attached_classes(farm, store, key, device_class)
        sites = [_site(farm, store, key, known, threads, only) for known in classes]
        means = Means(farm, store, builders, entries, priority, report)
        end = began + (time or halving.USUAL_SECONDS * len(sites))
        return _compare_on(sites, means, end)


def _compare_on(sites: Sequence[Site], means: Means, end: float) -> CompareResult:
    """One after another. Time that one leaves goes to the rest."""
    found, errors = [], {}
    for number, site in enumerate(sites):
        deadline = monotonic() + (end - monotonic()) / (len(sites) - number)
        try:
            comparison = ClassContest(means, site, deadline).run()
        except (InputError, DiskFull):
            raise
        except FarmError as error:
            errors[site.cpu.id] = str(error)
            continue
        found.append(comparison_result(comparison, site.cpu))
        if comparison.best():
            means.store.add(comparison)
        else:
            errors[site.cpu.id] = f"No way works. {comparison.ways[0].problem}"
    return CompareResult(tuple(way for each in found for way in each.ways), tuple(found), errors)


@contextlib.contextmanager
def _builders(settings: Settings) -> Iterator[BuilderFactory]:
    with contextlib.ExitStack() as stack:
        local = stack.enter_context(LocalPool())
        pool: BuildPool = local
        if settings.build_cluster:
            from farm.builds.cluster import ClusterPool

            pool = stack.enter_context(ClusterPool(settings.build_cluster, local))
        yield BuilderFactory(pool, local, settings, Timeouts())


def _site(
    farm: Farm, store: Store, key: str, cpu: DeviceClass, threads: int | None, only: str | None
) -> Site:
    """With `only`, that is the one accelerator to try, and its absence is an error."""
    attached_class(farm, store, key, cpu.id)  # A device tells of its GPU once it has started.
    devices = [each for each in farm.devices() if each.key == key and each.is_of(cpu.id)]
    classes, notices = dict[str, DeviceClass]({DEFAULT_BACKEND: cpu}), []
    for backend in (each for each in BACKEND_NAMES[1:] if only in (None, each)):
        if only and (error := leases.no_backend(devices, backend)):
            raise error
        found = {
            known.id: known
            for d in devices
            if d.state not in _GONE and (known := d.class_for(backend))
        }
        if not found:
            notices += leases.backend_problems(devices, backend)[:1]
            continue
        classes[backend] = known = found[min(found)]
        store.save_class(known, key)
        if len(found) > 1:
            name = PROCESSORS[backend]
            notices.append(f"Of this class's {name}s, only {known.description} was tried.")

    try:
        runtime = installation(farm.settings, key, cpu, only if only in NPUS else None)
        wanted = {n: o for n, o in runtime.providers.items() if only in (None, n) or n in _ON_CPU}
        runtime = replace(runtime, providers=wanted)
    except Unavailable as error:
        if only in NPUS:
            raise
        runtime = None
        notices.append(str(error))

    is_set = any(each.threads for each in farm.settings.devices if each.key == key)
    most = threads or max(cpu.threads, 0 if is_set else min(each.cores for each in devices))
    return Site(key, classes, halving.thread_counts(cpu.threads, most), runtime, notices)

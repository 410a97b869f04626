"""Tuning a model on the farm."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Unpack

from farm.builds.timeouts import Timeouts
from farm.errors import FarmError, InputError
from farm.host import waiting
from farm.planning.options import NPUS, ModelOptions, takes_model_options_with_npus
from farm.planning.shapes import each_shape, one_shape
from farm.records import RunStatus
from farm.tuning.progress import Phase, Progress, TuneResult

if TYPE_CHECKING:
    from farm.sources.locating import ModelSource

__all__ = ["Progress", "TuneResult", "tune"]


@takes_model_options_with_npus
def tune(
    model: "ModelSource",
    *,
    keys: Sequence[str] = (),
    trials: int | None = None,
    time: float | None = None,
    threads: int | None = None,
    seed: int | None = None,
    priority: int = 1,
    wait: float = Timeouts.device,
    config: Path | None = None,
    build_cluster: str | None = None,
    skip_converged: bool = False,
    only_shape: int | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Unpack[ModelOptions],
) -> list[TuneResult]:
    """Tunes `model` for each device class of `keys`, continuing from what the database holds.

    `trials` bounds each class's search and `time` the whole call, in seconds. With neither, or
    with `skip_converged`, the search ends when gains dry up. `trials=0` only checks and times the
    best configs again. `wait` is how many seconds to wait when no device is left. Several
    shapes share the budget, and are tuned one after another; their joint library is checked last.
    `only_shape` tunes just one of them, counted from 0, with the whole budget.

    What stops every class raises FarmError. A class that fails has the status "failed" and an
    `error`. `on_progress` is called in the calling thread, about twice a second.
    """
    started = monotonic()
    for name, value, least in (("trials", trials, 0), ("threads", threads, 1), ("wait", wait, 0)):
        if value is not None and not value >= least:
            raise InputError(f"{name} must be {least} or more, not {value}.")
    if time is not None and not time > 0:
        raise InputError(f"time must be more than 0 seconds, not {time}.")

    from farm.builds.pool import BuildPool, LocalPool
    from farm.coordinator.client import connect
    from farm.host import cores, install
    from farm.measure import leases
    from farm.settings import load_settings
    from farm.store.database import open_store
    from farm.tuning.publishing import Publisher

    one_shape(options, only_shape or 0)  # for its errors, before any device starts
    keys = [keys] if isinstance(keys, str) else keys
    install.check_install()
    settings = load_settings(config)
    if options["backend"] in NPUS:
        from farm.tuning.npu_tuning import tune_npu

        with waiting.limited_to(wait):
            return tune_npu(settings, model, options, keys, threads, time, on_progress)
    with contextlib.ExitStack() as stack:
        stack.enter_context(waiting.limited_to(wait))
        store = stack.enter_context(open_store())
        # The devices start and the pool imports TVM while the model loads.
        farm = stack.enter_context(connect(settings, keys or None))
        keys = leases.choose_keys(farm.settings, keys)
        publisher = stack.enter_context(Publisher(farm))

        def report(runs: Sequence[Progress]) -> None:
            """One with no key is of them all."""
            publisher.show(
                replace(r, key=key) for r in runs for key in ([r.key] if r.key else keys)
            )
            if on_progress:
                for progress in runs:
                    on_progress(progress)

        publisher.show(Progress(_name_before_loading(model), Phase.PREPARING, key) for key in keys)
        stack.enter_context(cores.avoiding(farm.settings.reserved_cpus))
        local = stack.enter_context(LocalPool())
        pool: BuildPool = local
        if address := build_cluster or settings.build_cluster:
            from farm.builds.cluster import ClusterPool

            pool = stack.enter_context(ClusterPool(address, local))

        from farm.builds.builder import BuilderFactory
        from farm.planning import loading
        from farm.tuning.run import RunSpec
        from farm.tuning.run_group import RunGroup
        from farm.tuning.searching import Budget

        # What the model refuses at one shape mustn't wait for the tuning of the others.
        shapes = loading.load_each_shape(model, options)
        whole, results = Budget(trials, time and started + time, skip_converged), list[TuneResult]()
        stored = {"trials": trials, "time": time, "seed": seed, "priority": priority}
        for number, (loaded, mixer) in enumerate(shapes):
            if only_shape not in (None, number):
                continue
            report([Progress(loaded.identity.name, Phase.PREPARING, notices=loaded.notices)])
            task_count = len(loading.check_import(loaded).kernels)
            budget = whole.share(number, len(shapes)) if only_shape is None else whole
            spec = RunSpec(
                loaded,
                task_count,
                budget,
                threads,
                seed,
                priority,
                stored,
                mixer,
                options["backend"],
            )
            builders = BuilderFactory(pool, local, farm.settings, Timeouts(device=wait))
            found = RunGroup(spec, keys, farm, store, builders).execute(report)
            results += (_with_size_notice(each, options["max_size_mb"]) for each in found)
        if len(shapes) == 1 or only_shape is not None:
            return results
        report([Progress(results[0].model, Phase.CHECKING)])
        return _checked_together(results, model, options, config, priority)


def _with_size_notice(result: TuneResult, most: float | None) -> TuneResult:
    if most is None or (size := (result.library_bytes or 0) / 1e6) <= most:
        return result
    notice = f"The library is {size:.3f} MB, so `farm build --max-size-mb {most:g}` will refuse it."
    return replace(result, notices=(*result.notices, notice))


def _name_before_loading(model: "ModelSource") -> str:
    """An address's query may be a secret."""
    text = str(model).partition("?")[0] if isinstance(model, str | Path) else "model"
    return Path(text).name.removesuffix(".onnx")


def _checked_together(
    results: list[TuneResult],
    model: "ModelSource",
    options: ModelOptions,
    config: Path | None,
    priority: int,
) -> list[TuneResult]:
    """All of a class's shapes fail if the library that holds them does."""
    from farm.tuning.joint_check import check_shapes_together

    errors = {}
    for (key, class_id), last in {(r.key, r.device_class): r for r in results}.items():
        own = [r for r in results if (r.key, r.device_class) == (key, class_id)]
        if class_id and [r.status for r in own] == [RunStatus.DONE] * len(each_shape(options)):
            try:
                check_shapes_together(model, options, key, class_id, last.threads, config, priority)
            except FarmError as error:
                errors[key, class_id] = f"The library of all shapes failed its check. {error}"
    return [
        replace(r, status=RunStatus.FAILED, error=errors[place])
        if (place := (r.key, r.device_class)) in errors
        else r
        for r in results
    ]

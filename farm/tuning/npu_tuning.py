"""`farm tune` for an NPU, which chooses among files of different widths by timing them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import monotonic

from farm.coordinator.client import Farm, connect
from farm.errors import FarmError
from farm.exporting.exporter import Exported
from farm.frontend.model import Model
from farm.ir.target import DeviceClass
from farm.measure import leases, timing
from farm.measure.disturbance import Patience
from farm.measure.race import Contender, Race
from farm.planning import loading, npus, specs
from farm.planning.classes import attached_classes
from farm.planning.options import ModelOptions
from farm.providers.installation import installation
from farm.records import RunStatus
from farm.settings import Settings
from farm.sources.locating import ModelSource
from farm.store.database import open_store
from farm.tuning.progress import Phase, Progress, TuneResult


def tune_npu(
    settings: Settings,
    source: ModelSource,
    options: ModelOptions,
    keys: Sequence[str],
    threads: int | None,
    seconds: float | None,
    on_progress: Callable[[Progress], None] | None,
) -> list[TuneResult]:
    """Without `calibrate` there is only one file, which is checked and timed."""
    started, provider = monotonic(), options["backend"]
    patience = Patience(started, seconds and started + seconds, is_for_models=True)
    report, results = on_progress or (lambda progress: None), []
    with connect(settings, keys or None) as farm, specs.off_device_cores(farm.settings):
        model, exports = loading.load(source, options), list[Exported]()
        name = model.identity.name
        for key, known in _classes(farm, leases.choose_keys(farm.settings, keys)):
            own_threads = threads or known.threads
            result = TuneResult(name, key, known.id, RunStatus.FAILED, 0, backend=provider)
            result = replace(result, threads=own_threads, shapes=model.identity.shapes)
            report(Progress(name, Phase.MIXING, key, known.id))
            try:
                runtime = installation(farm.settings, key, known, provider)
            except FarmError as error:
                results.append(replace(result, error=str(error)))
                continue
            if options["calibrate"] is None:
                field = [npus.contender(farm.settings, source, model, options, key, known, threads)]
            else:
                exports = exports or npus.exports(model, options, provider)
                field = [npus.of_export(runtime, model, e, provider, own_threads) for e in exports]
            report(Progress(name, Phase.CHECKING, key, known.id))
            try:
                results.append(_choose(farm, result, model, known, field, exports, patience))
            except FarmError as error:
                results.append(replace(result, error=str(error)))
    return results


def _classes(farm: Farm, keys: Sequence[str]) -> list[tuple[str, DeviceClass]]:
    with open_store() as store:
        return [(key, known) for key in keys for known in attached_classes(farm, store, key)]


def _choose(
    farm: Farm,
    result: TuneResult,
    model: Model,
    known: DeviceClass,
    field: Sequence[Contender],
    exports: Sequence[Exported],
    patience: Patience,
) -> TuneResult:
    """The first file that is right wins, unless another is clearly faster."""
    contenders = {str(number): each for number, each in enumerate(field)}
    left = patience.deadline - monotonic() if patience.deadline else timing.BUDGET_SECONDS
    with Race(farm, result.key, known, contenders) as race:
        timed = race.time(seconds=min(left, timing.BUDGET_SECONDS), patience=patience)
        cautions = race.cautions()
    if not race.started:
        raise race.failures["0"]
    first = min(race.started)
    faster = [name for name in timed.latencies if (timed.speedup(name, first) or 1) > 1]
    best = min(faster, key=lambda name: timed.latencies[name].median_ms, default=first)
    winner, started = contenders[best], race.started[best]
    notices = [*winner.notices, *started.notices, *cautions]
    notices += [
        f"The file with {npus.widths_text(contenders[name].summary)} was left out. {error}"
        for name, error in race.failures.items()
    ]
    summary = winner.summary
    if exports:
        summary = replace(summary, noise=started.agreement.noise)
        file = npus.tuned_file(model, known, summary.backend)
        npus.keep(replace(exports[int(best)], summary=summary), file)
        notices.append(f"The file to ship is {file}.")
    if winner.is_timed:
        result = replace(
            result,
            latency_ms=timed.latencies[best].median_ms,
            default_latency_ms=timed.latencies[first].median_ms,
            ties=("default",) * (best == first),
            **vars(started.footprint),
        )
    return replace(
        result,
        **vars(summary),
        status=RunStatus.DONE,
        trials=len(field),
        devices={race.device.name: len(field)},
        max_error=started.agreement.error,
        emulated=known.emulated or not winner.is_timed,
        disturbed=timed.disturbed,
        notices=tuple(notices),
    )

"""The store's history, sorted into one series per model, device class and thread count."""

import hashlib
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time
from pathlib import PurePosixPath

from farm.errors import InputError
from farm.records import IncidentKind, ModelIdentity, Scope
from farm.store import history
from farm.store.database import Store
from farm.store.history import Period, RunRow, TallyRow, TimingRow


@dataclass(frozen=True)
class Filter:
    """Which records a report covers. Dates are local, and both ends count."""

    model: str | None = None
    key: str | None = None
    since: date | None = None
    until: date | None = None

    @property
    def description(self) -> str:
        """Empty where nothing is left out."""
        parts = {
            "of {}": self.model,
            "on {}": self.key,
            "from {}": self.since,
            "until {}": self.until,
        }
        given = [form.format(value) for form, value in parts.items() if value is not None]
        return f"Only runs {' '.join(given)}." if given else ""

    @property
    def period(self) -> Period:
        return (
            _timestamp(self.since, time.min) if self.since else -math.inf,
            _timestamp(self.until, time.max) if self.until else math.inf,
        )


@dataclass
class Series:
    """The history behind one result.

    Runs and timings, oldest first. The rest describes the one that the report leads with.
    `id` stays the same from one report to the next. `period` is the filter's, and the rest of any
    run that went on past it.
    """

    model: ModelIdentity
    model_number: int
    scope: Scope
    scope_number: int
    key: str
    runs: list[RunRow]
    timings: list[TimingRow]
    # The timings again, but only one of those that a nightly job took in one night.
    nights: list[TimingRow]
    id: str
    period: Period
    tallies: list[TallyRow] = field(default_factory=list)


def find_series(store: Store, chosen: Filter, tallies: list[TallyRow]) -> list[Series]:
    db = store.db
    if chosen.since and chosen.until and chosen.since > chosen.until:
        raise InputError(f"--since {chosen.since} is after --until {chosen.until}. Swap them.")
    models, scopes, class_keys = history.models(db), history.scopes(db), history.class_keys(db)
    runs, timings = history.runs(db, *chosen.period), history.timings(db, *chosen.period)
    first_runs = history.first_runs(db)

    # A model that is retrained between nights changes its digest, but remains one nightly job.
    jobs = history.jobs(db)
    job_of_model = {run.model: jobs[run.id] for run in runs if run.id in jobs}

    def place(row: RunRow | TimingRow) -> tuple[object, str, int, str]:
        scope = scopes[row.scope]
        return (
            job_of_model.get(row.model, row.model),
            scope.device_class,
            scope.threads,
            scope.backend,
        )

    groups: dict[object, tuple[list[RunRow], list[TimingRow]]] = defaultdict(lambda: ([], []))
    for run in runs:
        groups[place(run)][0].append(run)
    for timing in timings:
        groups[place(timing)][1].append(timing)

    found = []
    since, until = chosen.period
    for its_runs, its_timings in groups.values():
        first = models[(its_runs or its_timings)[0].model]
        # What was verified here outranks another farm's word, as it does in a build.
        its_timings = [timing for timing in its_timings if not timing.imported] or its_timings
        lead = its_timings[-1] if its_timings else its_runs[-1]
        scope = scopes[lead.scope]
        keys = [run.key for run in reversed(its_runs)]
        keys += [key for key, class_id in class_keys if class_id == scope.device_class]
        names = {row.name for row in its_runs} | {lead.name}
        if chosen.key is not None and chosen.key not in keys:
            continue
        if chosen.model is not None and not any(is_named(name, chosen.model) for name in names):
            continue
        model = replace(models[lead.model], name=lead.name)
        key = chosen.key or next(iter(keys), "")
        nights = _one_a_night(its_timings, first_runs)
        period = since, max([until, *(run.finished or 0 for run in its_runs)])
        numbered = model, lead.model, scope, lead.scope
        found.append(
            Series(*numbered, key, its_runs, its_timings, nights, _id(first, scope), period)
        )

    series_of_run = {run.id: series for series in found for run in series.runs}
    for tally in tallies:
        if tally.run in series_of_run:
            series_of_run[tally.run].tallies.append(tally)
    if not found:
        _refuse_unknown_names(store, chosen)
    return sorted(found, key=_order)


def _id(model: ModelIdentity, scope: Scope) -> str:
    place = scope.device_class, scope.threads, scope.backend
    text = repr((model.digest, model.shapes, model.allowed_precision, place))
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _one_a_night(timings: list[TimingRow], first_runs: dict[str, str]) -> list[TimingRow]:
    """A night that timed its model again keeps the fastest timing, under its first run."""
    kept: dict[object, TimingRow] = {}
    for number, timing in enumerate(timings):
        run = first_runs.get(timing.run or "", timing.run)
        night = run or number
        if night not in kept or timing.latency_ms < kept[night].latency_ms:
            kept[night] = timing._replace(run=run)
    return list(kept.values())


def _refuse_unknown_names(store: Store, chosen: Filter) -> None:
    runs = history.runs(store.db, -math.inf, math.inf)
    names = {row.name for row in runs}
    names |= {row.name for row in history.timings(store.db, -math.inf, math.inf)}
    failed = history.incidents(store.db, (-math.inf, math.inf))
    failed = [each for each in failed if each.kind is IncidentKind.FAILED_START]
    names |= {each.subject for each in failed}
    if not names:
        return
    if chosen.model is not None and not any(is_named(name, chosen.model) for name in names):
        raise InputError(
            f"Nothing is stored for the model {chosen.model!r}. "
            f"Tune it first, or name one of: {', '.join(map(repr, sorted(names)))}."
        )
    keys = {run.key for run in runs} | {each.key for each in failed} | set(store.keys())
    if chosen.key is not None and chosen.key not in keys:
        raise InputError(
            f"Nothing is stored for the key {chosen.key!r}. "
            f"Name one of: {', '.join(map(repr, sorted(keys)))}."
        )


def is_named(name: str, typed: str) -> bool:
    """Whether `typed` is the model's name, or the path or URL that gave it that name."""
    path = PurePosixPath(typed.casefold())
    return name.casefold() in (typed.casefold(), path.name, path.stem)


def _order(series: Series) -> tuple[object, ...]:
    model, scope = series.model, series.scope
    place = model.name, model.shapes, series.key, scope.device_class, scope.threads
    return *place, model.digest, model.allowed_precision != "float32", model.allowed_precision


def _timestamp(day: date, clock: time) -> float:
    try:
        return datetime.combine(day, clock).timestamp()
    except (ValueError, OverflowError) as error:
        raise InputError(f"The date {day} is out of range. Give one like 2026-03-01.") from error

"""The store's history, sorted into one series per model, device class and thread count."""

import hashlib
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time
from pathlib import PurePosixPath
from typing import TypeVar

from farm.errors import InputError
from farm.records import IncidentKind, ModelIdentity, Scope
from farm.store import history
from farm.store.database import Store
from farm.store.history import Period, RunRow, TallyRow, TimingRow

_Row = TypeVar("_Row", RunRow, TimingRow)


@dataclass(frozen=True)
class Filter:
    """Which records a report covers. Dates are local, and both ends count."""

    model: str | None = None
    key: str | None = None
    since: date | None = None
    until: date | None = None

    @property
    def description(self) -> str:
        """The filter in words. Empty if it leaves nothing out."""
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
    """The history behind one result: its runs and timings, oldest first.

    The model, scope and key are those of the timing that the report shows. `id` stays the same from
    one report to the next. `period` is the filter's, extended to the end of its last run.
    """

    model: ModelIdentity
    model_number: int
    scope: Scope
    scope_number: int
    key: str
    runs: list[RunRow]
    timings: list[TimingRow]
    # The same timings, but only one for each night of a nightly job.
    nights: list[TimingRow]
    id: str
    period: Period
    # The nights before the period, since a regression from then may still be open.
    earlier_nights: list[TimingRow]
    tallies: list[TallyRow] = field(default_factory=list)


def find_series(store: Store, chosen: Filter, tallies: list[TallyRow]) -> list[Series]:
    db = store.db
    if chosen.since and chosen.until and chosen.since > chosen.until:
        raise InputError(f"--since {chosen.since} is after --until {chosen.until}. Swap them.")
    models, scopes, class_keys = history.models(db), history.scopes(db), history.class_keys(db)
    since, until = chosen.period
    runs = history.runs(db, -math.inf, until)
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

    def by_place(rows: list[_Row]) -> dict[object, list[_Row]]:
        groups: dict[object, list[_Row]] = defaultdict(list)
        for row in rows:
            groups[place(row)].append(row)
        return groups

    runs_at, timings_at = by_place(runs), by_place(history.timings(db, since, until))
    earlier_at = by_place(history.timings(db, -math.inf, since))
    found = []
    for at in runs_at | timings_at:
        its_runs = [run for run in runs_at[at] if run.started >= since]
        its_timings = _own(timings_at[at])
        if not its_runs and not its_timings:
            continue
        first = models[(runs_at[at] or earlier_at[at] or its_timings)[0].model]
        lead = trusted(its_timings)[-1] if its_timings else its_runs[-1]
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
        earlier = _one_a_night(_own(earlier_at[at]), first_runs)
        found.append(
            Series(
                *numbered, key, its_runs, its_timings, nights, _id(first, scope), period, earlier
            )
        )

    series_of_run = {run.id: series for series in found for run in series.runs}
    for tally in tallies:
        if tally.run in series_of_run:
            series_of_run[tally.run].tallies.append(tally)
    if not found:
        _refuse_unknown_names(store, chosen)
    return sorted(found, key=_order)


def trusted(timings: list[TimingRow]) -> list[TimingRow]:
    """Disturbed timings count only where there is no quiet one."""
    return [timing for timing in timings if not timing.disturbed] or timings


def _own(timings: list[TimingRow]) -> list[TimingRow]:
    """Imported timings count only where this farm has none, as in a build."""
    return [timing for timing in timings if not timing.imported] or timings


def _id(model: ModelIdentity, scope: Scope) -> str:
    place = scope.device_class, scope.threads, scope.backend
    text = repr((model.digest, model.shapes, model.allowed_precision, place))
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _one_a_night(timings: list[TimingRow], first_runs: dict[str, str]) -> list[TimingRow]:
    """Each night's fastest quiet timing, filed under the night's first run."""
    nights: dict[object, list[TimingRow]] = defaultdict(list)
    for number, timing in enumerate(timings):
        run = first_runs.get(timing.run or "", timing.run)
        nights[run or number].append(timing._replace(run=run))
    return [min(trusted(night), key=lambda t: t.latency_ms) for night in nights.values()]


def _refuse_unknown_names(store: Store, chosen: Filter) -> None:
    runs = history.runs(store.db, -math.inf, math.inf)
    names = {row.name for row in runs}
    names |= {row.name for row in history.timings(store.db, -math.inf, math.inf)}
    failed = history.incidents(store.db, (-math.inf, math.inf))
    failed = [each for each in failed if each.kind is IncidentKind.FAILED_START]
    names |= {each.subject for each in failed}
    names |= {each.model.name for each in history.comparisons(store.db, (-math.inf, math.inf))}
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

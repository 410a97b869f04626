"""The incidents that a report lists."""

from farm.records import Incident, IncidentKind
from farm.report.results import IncidentResult, moment
from farm.report.series import Filter, Series, is_named
from farm.store import history
from farm.store.database import Store

# How many ended incidents are listed. A device on a bad cable makes many.
MOST_CLOSED = 200


def incident_results(store: Store, chosen: Filter, series: list[Series]) -> list[IncidentResult]:
    """Newest first."""
    last_runs: dict[tuple[str, str], float] = {}
    for run in (run for one in series for run in one.runs):
        last_runs[run.name, run.key] = max(run.started, last_runs.get((run.name, run.key), 0))
    found, seen, closed = [], set(), 0
    for each in reversed(history.incidents(store.db, chosen.period)):
        is_model, place = each.kind is IncidentKind.FAILED_START, (each.subject, each.key)
        is_open = (is_model, place) not in seen and each.kind is not IncidentKind.BACK
        is_open &= not each.imported  # Only its own farm can end it.
        is_open &= not is_model or each.created > last_runs.get(place, 0)
        if not each.imported:
            seen.add((is_model, place))
        if _is_chosen(each, chosen) and (is_open or (closed := closed + 1) <= MOST_CLOSED):
            date = moment(each.created)
            found.append(IncidentResult(date, each.kind.value, *place, each.reason, is_open))
    return found


def _is_chosen(incident: Incident, chosen: Filter) -> bool:
    if chosen.key not in (None, incident.key):
        return False
    is_model = incident.kind is IncidentKind.FAILED_START
    return chosen.model is None or (is_model and is_named(incident.subject, chosen.model))

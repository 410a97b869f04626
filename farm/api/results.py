"""What has been tuned, and how fast it runs."""

from dataclasses import replace
from datetime import date
from pathlib import Path
from time import time

from farm.report.gathering import damage_explained, gather
from farm.report.results import PastRegression, Report, moment
from farm.report.series import Filter
from farm.store.database import open_store, read_store


def results(
    model: str | None = None,
    *,
    key: str | None = None,
    since: date | None = None,
    until: date | None = None,
    html: Path | None = None,
) -> Report:
    """One result per model, device class and thread count; with `model`, its tasks too.

    The dates are local and include both ends. With `html`, that file gets the report as a page.
    """
    chosen = Filter(model, key, since, until)
    with read_store() as store, damage_explained(store):
        gathered = gather(store, chosen, with_tasks=model is not None or html is not None)
        if html is not None:
            from farm.report.page import write_page

            write_page(gathered, Path(html))
    return gathered.report


def accept_regressions(model: str, *, key: str | None = None) -> list[PastRegression]:
    """Closes the model's open regressions, and gives them."""
    with open_store() as store, damage_explained(store):
        found = gather(store, Filter(model, key)).report.open_regressions
        for regression in found:
            store.accept_regression(regression.run_id)
    return [replace(each, state="accepted", closed=moment(time())) for each in found]

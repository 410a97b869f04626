"""What has been tuned, and how fast it runs."""

import contextlib
from collections.abc import Iterator
from datetime import date
from pathlib import Path

from farm.errors import FarmError
from farm.report.gathering import gather
from farm.report.results import Report
from farm.report.series import Filter
from farm.store import reading
from farm.store.connection import RESCUE
from farm.store.database import Store, read_store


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
    with read_store() as store, _damage_explained(store):
        gathered = gather(store, chosen, with_tasks=model is not None or html is not None)
        if html is not None:
            from farm.report.page import write_page

            write_page(store, gathered, Path(html), filtered=chosen != Filter())
    return gathered.report


@contextlib.contextmanager
def _damage_explained(store: Store) -> Iterator[None]:
    """For speed a report takes stored numbers on trust, so a damaged one shows only in use."""
    try:
        yield
    except reading.DAMAGE as error:
        from farm.store.checking import find_problems

        if problems := find_problems(store.db):
            raise FarmError(f"{store.db.path} is damaged ({problems[0]}). {RESCUE}") from error
        raise

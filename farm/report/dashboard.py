"""The read-only pages that `farm up` serves."""

import asyncio
import json
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from markupsafe import Markup
from tornado.routing import URLSpec
from tornado.web import HTTPError, RequestHandler

from farm.errors import FarmError
from farm.report import metrics
from farm.report.gathering import damage_explained, gather
from farm.report.page import render_live, render_page, render_results
from farm.report.results import Report
from farm.report.series import Filter
from farm.store import history
from farm.store.database import Store, open_store

Live = Callable[[], Mapping[str, Any]]
T = TypeVar("T")
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")


def routes(live: Live, host: str | None = None) -> list[URLSpec]:
    """`live` gives the tracker, devices and jobs; `host` is a further name to answer to."""
    return [URLSpec("(.*)", _Handler, {"live": live, "host": host, "stored": _Stored()})]


class _Stored:
    """Views of the database, made off the event loop and again only when it has changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._views: dict[object, tuple[object, Any]] = {}

    async def view(self, make: Callable[[Store], T]) -> T:
        return await asyncio.to_thread(self._view, make)

    def _view(self, make: Callable[[Store], T]) -> T:
        with self._lock, open_store() as store, damage_explained(store):
            revision = history.revision(store.db)
            if make not in self._views or self._views[make][0] != revision:
                self._views[make] = revision, make(store)
            view: T = self._views[make][1]
            return view


def _report(store: Store) -> Report:
    return gather(store, Filter()).report


def _results_html(store: Store) -> Markup:
    return render_results(gather(store, Filter(), with_tasks=True))


class _Handler(RequestHandler):
    def initialize(self, live: Live, host: str | None, stored: _Stored) -> None:
        self.live, self.stored = live, stored
        self._host = host

    def set_default_headers(self) -> None:
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("X-Frame-Options", "DENY")
        self.set_header("Cache-Control", "no-cache")

    def prepare(self) -> None:
        # Otherwise any web page could read the dashboard, by pointing its own name at this address.
        socket = self.request.connection.stream.socket  # type: ignore[union-attr]
        names = [name for name in (self._host, socket and socket.getsockname()[0]) if name]
        if self.request.host_name not in (*_LOOPBACK_NAMES, *names, *(f"[{n}]" for n in names)):
            raise HTTPError(403, "unexpected Host header")

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        _, error, _ = kwargs.get("exc_info", (None, None, None))
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        if status_code == 403:
            self.finish("Open the dashboard by the address in the settings, or as localhost.\n")
        else:
            self.finish(f"{error if isinstance(error, FarmError) else self._reason}\n")

    def write_json(self, document: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps(document))

    async def get(self, path: str) -> None:
        match path:
            case "/":
                try:
                    results, problem = await self.stored.view(_results_html), ""
                except FarmError as error:  # The devices and jobs are still worth showing.
                    results, problem = Markup(), str(error)
                self.write(render_page(results, render_live(self.live()), problem))
            case "/parts/live":
                self.write(render_live(self.live()))
            case "/parts/results":
                self.write(await self.stored.view(_results_html))
            case "/api/status":
                self.write_json(self.live())
            case "/api/report":
                self.write_json((await self.stored.view(_report)).to_json())
            case "/metrics":
                report = await self.stored.view(_report)
                self.set_header("Content-Type", metrics.CONTENT_TYPE)
                self.write(metrics.render(self.live(), report))
            case _:
                raise HTTPError(404)

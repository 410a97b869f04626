"""TVM's own tracker, with farm's scheduler. Everything here runs on Tornado's loop."""

import importlib
import importlib.util
import socket
import sys
import time
import types
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

from farm.rpc.tracker import TrackerCode
from farm.rpc.tracker_queue import Listing, Request, accepts, in_turn, parse_selector

Server = tuple[str, int]
# As TVM's tracker passes it: the server's connection, host, port and match key.
Offer = tuple[Any, str, int, str]
Reply = Callable[[tuple[object, ...]], bool]


class Presence(Enum):
    """What the tracker last saw of a server."""

    FREE = auto()
    TAKEN = auto()
    GONE = auto()


class Directory(Protocol):
    """The coordinator, as the tracker sees it."""

    def listing(self, key: str, server: Server) -> Listing | None: ...

    def seen(self, key: str, server: Server, presence: Presence, holder: int | None = None) -> None:
        """`holder` is the process that has taken the server, unless that is a stock client."""


def _import_stock_tracker() -> Any:
    """tvm.rpc.tracker is plain Python, but its parent packages take seconds and 100 MB to load."""
    if "tvm" in sys.modules:
        return importlib.import_module("tvm.rpc.tracker")
    spec = importlib.util.find_spec("tvm")
    assert spec and spec.origin
    for name in ("tvm", "tvm.rpc", "tvm.support"):
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(Path(spec.origin).parents[1].joinpath(*name.split(".")))]
    try:
        return importlib.import_module("tvm.rpc.tracker")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "tvm"]:
            del sys.modules[name]


_stock = _import_stock_tracker()


class _Scheduler:
    """The offers and requests of one key."""

    def __init__(self, key: str, directory: Directory) -> None:
        self._key, self._directory = key, directory
        self._connections: dict[Server, Any] = {}
        self._offers: dict[Server, Offer] = {}
        self._requests: dict[Request, tuple[Any, Reply]] = {}

    def put(self, offer: Offer) -> None:
        connection, host, port, matchkey = offer
        server = host, port
        if self._connections.get(server, connection) is not connection:
            self._forget(server)
        self._connections[server] = connection
        # TVM's lists would otherwise grow with every session.
        connection.put_values.clear()
        connection.pending_matchkeys -= {old[3] for old in [self._offers.get(server)] if old}
        connection.pending_matchkeys.add(matchkey)
        self._offers[server] = offer
        self._directory.seen(self._key, server, Presence.FREE)
        self.schedule()

    def request(self, user: tuple[Any, str], priority: float, callback: Reply) -> None:
        connection, text = user
        request = Request(parse_selector(text), float(priority), time.monotonic())
        self._requests[request] = connection, callback
        self.schedule()

    def summary(self) -> dict[str, object]:
        listings = [self._directory.listing(self._key, server) for server in self._offers]
        free = sum(accepts(None, listing) for listing in listings)
        pending = sum(not (each.selector and each.selector.for_check) for each in self._requests)
        return {"free": free, "pending": pending}

    def schedule(self) -> None:
        if not self._requests:
            return
        listings = {server: self._directory.listing(self._key, server) for server in self._offers}
        for request in in_turn(self._requests, time.monotonic()):
            for server, listing in listings.items():
                # A reply can close a connection, and so change both tables.
                is_open = request in self._requests and server in self._offers
                if is_open and accepts(request.selector, listing):
                    self._grant(request, server, listing)
                    break

    def heard(self, connection: Any) -> None:
        for server, offer in self._offers.items():
            if offer[0] is connection:
                self._directory.seen(self._key, server, Presence.FREE)

    def closed(self, connection: Any) -> None:
        for request in [each for each, held in self._requests.items() if held[0] is connection]:
            del self._requests[request]
        for server in [each for each, held in self._connections.items() if held is connection]:
            self._forget(server)

    def _forget(self, server: Server) -> None:
        del self._connections[server]
        self._offers.pop(server, None)
        self._directory.seen(self._key, server, Presence.GONE)

    def _grant(self, request: Request, server: Server, listing: Listing | None) -> None:
        client, reply = self._requests.pop(request)
        owner, host, port, matchkey = self._offers[server]
        if host in ("0.0.0.0", "::"):
            host = client.local_host
        name = (listing.device,) if request.selector and listing else ()
        if reply((host, port, matchkey, *name)):
            del self._offers[server]
            owner.pending_matchkeys.discard(matchkey)
            holder = request.selector.pid if request.selector else None
            self._directory.seen(self._key, server, Presence.TAKEN, holder)


class _Connection(_stock.TCPEventHandler):  # type: ignore[misc, name-defined]
    def __init__(self, tracker: "Tracker", connection: socket.socket, peer: Server) -> None:
        # TVM writes each reply in two pieces, and Nagle's algorithm holds the second for 40 ms.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A server that loses power says nothing; this closes its connection in about a minute.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 20)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
        self.local_host = connection.getsockname()[0]
        super().__init__(tracker, connection, peer)

    def call_handler(self, args: list[Any]) -> None:
        if args[0] == TrackerCode.REQUEST:
            args[2] = self, args[2]  # So that a request ends with its connection.
        elif args[0] == TrackerCode.GET_PENDING_MATCHKEYS:
            for scheduler in self._tracker.schedulers():
                scheduler.heard(self)
        super().call_handler(args)


class Tracker(_stock.TrackerServerHandler):  # type: ignore[misc, name-defined]
    """TVM's tracker, with a scheduler of farm's for each key."""

    def __init__(self, listener: socket.socket, directory: Directory) -> None:
        self._directory = directory
        # No JSON equals this key, so no client can stop the tracker.
        super().__init__(listener, stop_key=object())

    def create_scheduler(self, key: str) -> _Scheduler:
        return _Scheduler(key, self._directory)

    def schedulers(self) -> list[_Scheduler]:
        return list(self._scheduler_map.values())

    def reschedule(self) -> None:
        """To be called when a device stops being withheld."""
        for scheduler in self.schedulers():
            scheduler.schedule()

    def close(self, connection: Any) -> None:
        self._connections.discard(connection)
        for scheduler in self.schedulers():
            scheduler.closed(connection)

    def _on_event(self, _: object) -> None:
        try:
            while True:
                _Connection(self, *self._sock.accept())
        except OSError:
            return

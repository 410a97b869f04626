"""A managed device's RPC port on the host.

To the tracker and to clients a gate is a stock RPC server. It passes each session on to the
device's private Unix socket, which is all that an agent has to know of.
"""

import contextlib
import math
import secrets
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.rpc import wire
from farm.rpc.access import Listener
from farm.rpc.tracker import TrackerCode, TrackerConnection, receive_exactly
from farm.settings import Address
from farm.settings.values import MAX_CPUS

_GRANT_SECONDS = 8
_HANDSHAKE_SECONDS = 5
_START_SECONDS = 30
_MISMATCH = wire.MAGIC + 2
_RAW_STRING = 8
_NO_CLIENT = (TimeoutError, ConnectionAbortedError)


@dataclass(frozen=True)
class Greeting:
    """A client's key: "client:MATCHKEY -timeout=S -threads=N"."""

    matchkey: str
    timeout: float
    threads: int | None


def parse_greeting(text: str) -> Greeting:
    key, *words = text.split()
    options = dict(word.partition("=")[::2] for word in words)
    threads = int(options["-threads"]) if "-threads" in options else None
    if threads is not None and not 1 <= threads <= MAX_CPUS:
        raise ValueError(f"{threads} threads")
    timeout = float(options.get("-timeout", 0))
    return Greeting(key.removeprefix("client:"), timeout if timeout > 0 else math.inf, threads)


class Gate:
    """A port that looks like a stock RPC server, and relays to a device's own.

    `layout` turns a session's wish for threads into their number and their cores.
    """

    def __init__(
        self,
        key: str,
        listener: Listener,
        tracker: Address,
        upstream: Path,
        layout: Callable[[int | None], tuple[int, Sequence[int]]],
        on_failure: Callable[[], None],
    ) -> None:
        self.failure: str | None = None
        self.has_served = False
        self._key, self._tracker, self._upstream = key, tracker, upstream
        self._layout, self._on_failure = layout, on_failure
        self._listener, self.address = listener, listener.address
        self._session: list[socket.socket] = []
        self._closed = threading.Event()

    def open(self) -> None:
        threading.Thread(target=self._run, name=f"gate {self.address}", daemon=True).start()

    def close(self) -> None:
        """Also cuts off the current session, so that its client doesn't wait for a dead device."""
        self._closed.set()
        _shut_down(self._listener, *self._session)

    def _run(self) -> None:
        host, port = self.address
        try:
            with self._listener, TrackerConnection(self._tracker.dialable) as tracker:
                tracker.call(
                    TrackerCode.UPDATE_INFO, {"key": f"server:{self._key}", "addr": [host, port]}
                )
                while not self._closed.is_set():
                    matchkey = f"{self._key}:{secrets.token_hex(8)}"
                    tracker.call(TrackerCode.PUT, self._key, [port, matchkey], host)
                    self._await_client(tracker, matchkey)
        except OSError as error:
            if not self._closed.is_set():
                self.failure = str(error)
                self._on_failure()

    def _await_client(self, tracker: TrackerConnection, matchkey: str) -> None:
        """Returns after one session, or when a grant has gone unused."""
        self._listener.settimeout(2)
        last_on_offer = time.monotonic()
        while time.monotonic() - last_on_offer < _GRANT_SECONDS:
            with contextlib.suppress(*_NO_CLIENT), self._listener.accept()[0] as client:
                if greeting := self._admit(client, matchkey):
                    return self._serve(client, greeting)
            if matchkey in tracker.call(TrackerCode.GET_PENDING_MATCHKEYS):
                last_on_offer = time.monotonic()

    def _admit(self, client: socket.socket, matchkey: str) -> Greeting | None:
        client.settimeout(_HANDSHAKE_SECONDS)
        with contextlib.suppress(OSError, ValueError):
            magic, size = struct.unpack("<iI", receive_exactly(client, 8))
            if magic == wire.MAGIC and size <= 1024:
                greeting = parse_greeting(receive_exactly(client, size).decode())
                if secrets.compare_digest(greeting.matchkey.encode(), matchkey.encode()):
                    return greeting
                client.sendall(struct.pack("<i", _MISMATCH))
        return None

    def _serve(self, client: socket.socket, greeting: Greeting) -> None:
        threads, cpus = self._layout(greeting.threads)
        with socket.socket(socket.AF_UNIX) as device:
            self._session = [client, device]
            try:
                device.settimeout(_START_SECONDS)
                device.connect(str(self._upstream))
                device.sendall(struct.pack(f"<{2 + len(cpus)}I", threads, len(cpus), *cpus))
                receive_exactly(device, 1)
            except OSError as error:
                raise ConnectionError(f"its server starts no session ({error})") from None
            self.has_served = True
            key = f"server:{self._key}".encode()
            with contextlib.suppress(OSError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                client.sendall(struct.pack("<ii", wire.MAGIC, len(key)) + key)
                _relay(client, device, greeting.timeout)


def _relay(client: socket.socket, device: socket.socket, timeout: float) -> None:
    """Copies both ways until either side hangs up or the session's time is over."""
    deadline = time.monotonic() + timeout
    ends = {client.fileno(): (client, device), device.fileno(): (device, client)}
    watched = select.poll()
    for end in (client, device):
        end.settimeout(min(timeout, 120))
        watched.register(end, select.POLLIN)
    buffer = memoryview(bytearray(1 << 18))
    while (left := deadline - time.monotonic()) > 0:
        for descriptor, _ in watched.poll(min(left, 60) * 1000):
            source, destination = ends[descriptor]
            if not (size := source.recv_into(buffer)):
                return
            destination.sendall(buffer[:size])
    # Stock clients know an expired session by how this message starts.
    message = f"RPCSessionTimeoutError: The session's {timeout:g} s are over.".encode()
    packet = struct.pack("<iiiQ", wire.Code.EXCEPTION, 1, _RAW_STRING, len(message)) + message
    client.sendall(struct.pack("<Q", len(packet)) + packet)


def _shut_down(*sockets: socket.socket) -> None:
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)

"""A client of TVM's tracker protocol in which every call has a deadline. It doesn't load TVM."""

import json
import os
import socket
import struct
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import Any

from farm.host.closing import Closing
from farm.rpc.tracker_queue import Selector

_MAGIC = struct.pack("<i", 0x2F271)
_REPLY_SECONDS = 20


class TrackerCode(IntEnum):
    """What a message asks of the tracker."""

    PUT = 3
    REQUEST = 4
    UPDATE_INFO = 5
    SUMMARY = 6
    GET_PENDING_MATCHKEYS = 7


@dataclass(frozen=True)
class Grant:
    """The right to one session. Unused, it lapses after about 8 seconds."""

    host: str
    port: int
    matchkey: str
    device: str


class TrackerConnection(Closing):
    """A connection to a tracker. It raises OSError when the tracker is gone or silent."""

    def __init__(self, address: tuple[str, int]) -> None:
        self._socket = socket.create_connection(address, _REPLY_SECONDS)
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.sendall(_MAGIC)
            if receive_exactly(self._socket, 4) != _MAGIC:
                raise ConnectionError(f"port {address[1]} is not an RPC tracker")
        except TimeoutError:
            self._socket.close()
            raise ConnectionError("the tracker doesn't answer") from None
        except OSError:
            self._socket.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def call(self, *message: object, timeout: float = _REPLY_SECONDS) -> Any:
        data = json.dumps(message).encode()
        self._socket.sendall(struct.pack("<i", len(data)) + data)
        self._socket.settimeout(max(timeout, 0.001))
        (size,) = struct.unpack("<i", receive_exactly(self._socket, 4))
        self._socket.settimeout(_REPLY_SECONDS)
        return json.loads(receive_exactly(self._socket, size))

    def hang_up(self) -> Any:
        """Withdraws a request. Returns the reply if one crossed the withdrawal, else None."""
        self._socket.shutdown(socket.SHUT_WR)
        self._socket.settimeout(1)
        try:
            (size,) = struct.unpack("<i", receive_exactly(self._socket, 4))
            return json.loads(receive_exactly(self._socket, size))
        except OSError:
            return None


def request_device(
    address: tuple[str, int],
    key: str,
    *,
    device: str | None = None,
    device_class: str | None = None,
    priority: int = 1,
    timeout: float,
    for_check: bool = False,
) -> Grant | None:
    """Waits up to `timeout` seconds for a device. Raises OSError if the tracker is gone.

    Waiting raises a request's priority, so one long wait does better than many short ones.
    Only a request `for_check` gets a device that is withheld from everyone else.
    """
    user = asdict(Selector(device, device_class, for_check, os.getpid()))
    with TrackerConnection(address) as tracker:
        try:
            reply = tracker.call(
                TrackerCode.REQUEST, key, json.dumps(user), priority, timeout=timeout
            )
        except TimeoutError:
            reply = tracker.hang_up()
    return Grant(*reply[1]) if reply else None


def receive_exactly(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        chunk = connection.recv(size - len(data))
        if not chunk:
            raise ConnectionError("the connection was closed")
        data += chunk
    return bytes(data)

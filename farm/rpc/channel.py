"""Packets to and from an RPC server, each under a deadline."""

import contextlib
import math
import socket
import struct
import time
from collections.abc import Iterable, Iterator

from farm.errors import FarmError
from farm.rpc import wire

CHUNK = 1 << 20


class RpcError(FarmError):
    """A call on a device failed."""


class RemoteError(RpcError):
    """The device answered with an error. The session is still usable."""


class SessionLost(RpcError):
    """The connection broke: the device went away, or the code it ran crashed."""


class SessionTimeout(SessionLost):
    """No answer came in time: the device froze, or the code it runs never returns."""


class Channel:
    """A connection to an RPC server.

    One thread uses a channel at a time; any thread may `abort` it.
    """

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self._socket = connection
        self._timeout = timeout
        self._in_step = False
        self._received = bytearray()
        is_tcp = connection.family in (socket.AF_INET, socket.AF_INET6)
        self._quick_ack = getattr(socket, "TCP_QUICKACK", None) if is_tcp else None
        if is_tcp:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def greet(self, key: str) -> None:
        with self._talking(self._timeout):
            greeting = f"client:{key}".encode()
            self._send(struct.pack("<ii", wire.MAGIC, len(greeting)) + greeting)
            deadline = time.monotonic() + self._timeout
            (answer,) = struct.unpack("<i", self._receive(4, deadline))
            if answer != wire.MAGIC:
                raise ConnectionError("the server refused the session's key")
            (size,) = struct.unpack("<I", self._receive(4, deadline, is_rest=True))
            self._receive(size, deadline, is_rest=True)
        self.exchange(wire.Code.INIT_SERVER, wire.sized(wire.PROTOCOL_VERSION) + wire.encode())

    def exchange(
        self,
        code: wire.Code,
        payload: bytes,
        timeout: float | None = None,
        stream: Iterable[bytes] = (),
        stream_size: int = 0,
    ) -> bytes:
        """Sends a packet, then `stream`, and waits `timeout` for the reply's payload.

        The first `stream_size` bytes of the stream count as part of the packet.
        """
        timeout = timeout or self._timeout
        with self._talking(timeout):
            self._send(struct.pack("<Qi", 4 + len(payload) + stream_size, code) + payload)
            for chunk in stream:
                self._send(chunk)
            deadline = time.monotonic() + timeout
            size, answer = struct.unpack("<Qi", self._receive(12, deadline))
            reply = self._receive(size - 4, deadline, is_rest=True)
            if answer not in (wire.Code.RETURN, wire.Code.COPY_ACK, wire.Code.EXCEPTION):
                raise ValueError(f"malformed reply (code {answer})")
            message = str(wire.decode(reply)[0]) if answer == wire.Code.EXCEPTION else None
            if message is not None and message.startswith("RPCSessionTimeoutError"):
                raise TimeoutError
        if message is not None:
            raise RemoteError(message.strip().rpartition("\n")[2])
        return reply

    @property
    def is_open(self) -> bool:
        return self._in_step

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._in_step:
            self._in_step = False
            with contextlib.suppress(OSError):
                self._send(struct.pack("<Qi", 4, wire.Code.SHUTDOWN))
        self._socket.close()

    @contextlib.contextmanager
    def _talking(self, timeout: float) -> Iterator[None]:
        self._in_step = False
        try:
            yield
        except TimeoutError:
            self.close()
            raise SessionTimeout(f"no answer within {timeout:.0f} s") from None
        except (OSError, ValueError) as error:
            self.close()
            raise SessionLost(f"the connection was lost: {error}") from None
        self._in_step = True

    def _send(self, data: bytes) -> None:
        self._wait_at_most(self._timeout)
        view = memoryview(data)
        for start in range(0, len(view), CHUNK):
            self._socket.sendall(view[start : start + CHUNK])

    def _receive(self, size: int, deadline: float, is_rest: bool = False) -> bytes:
        while len(self._received) < size:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            if self._quick_ack and (self._received or is_rest):
                # TVM's server leaves Nagle's algorithm on, so a delayed ACK would stall the
                # rest of a reply for 40 ms.
                self._socket.setsockopt(socket.IPPROTO_TCP, self._quick_ack, 1)
            self._wait_at_most(math.ceil(left) if left > 1 else left)
            if not (piece := self._socket.recv(1 << 16)):
                raise ConnectionError("the server closed it")
            self._received += piece
        data = bytes(self._received[:size])
        del self._received[:size]
        return data

    def _wait_at_most(self, seconds: float) -> None:
        if self._socket.gettimeout() != seconds:  # With many devices, system calls add up.
            self._socket.settimeout(seconds)

"""Listening ports that let in only chosen users of this machine.

Loopback is open to every user, and a stock client sends no password. But Linux knows who owns the
socket at the other end of a loopback connection.
"""

import contextlib
import ipaddress
import logging
import os
import pwd
import socket
import struct
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Any

from farm.errors import FarmError
from farm.settings import Address

# A browser shows this. To any other client it is a handshake that failed.
_REFUSAL = (
    b"HTTP/1.0 403 Forbidden\r\nContent-Type: text/plain\r\n\r\n"
    b"This farm is another user's. Ask them to add you to `users` in its settings.\n"
)
# As in linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _ALL = 4, 20, 1, 0xFFFFFFFF
_LISTENING = 10

_log = logging.getLogger(__name__)


class Listener(socket.socket):
    """A TCP port. On loopback it lets in only this process's user, root and `users`.

    `accept` raises ConnectionAbortedError for anyone else, as it does for a client that gave up.
    """

    def __init__(self, address: Address, users: Set[int] = frozenset()) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        # With TVM's backlog of 1, most of a burst of connections fails.
        bound = socket.create_server(address, family=family, backlog=1024)
        super().__init__(fileno=bound.detach())
        self.address = Address(*self.getsockname()[:2])
        self._users = {0, os.geteuid(), *users}
        self._refused: set[int] = set()

    def accept(self) -> tuple[socket.socket, Any]:
        connection, peer = super().accept()
        own = Address(*connection.getsockname()[:2])
        if not own.is_loopback or (user := user_at(Address(*peer[:2]), own)) in self._users:
            return connection, peer
        if user is not None and user not in self._refused:
            self._refused.add(user)
            _log.warning("%s refused user %d, who isn't in the setting `users`", own, user)
        with connection, contextlib.suppress(OSError):
            connection.send(_REFUSAL)
        raise ConnectionAbortedError(f"user {user} may not connect to {own}")


def user_ids(names: Iterable[str]) -> frozenset[int]:
    """Of login names or numbers."""

    def user_id(name: str) -> int:
        try:
            return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
        except KeyError:
            raise FarmError(
                f"This machine has no user {name!r}. Change `users:` in the settings."
            ) from None

    return frozenset(map(user_id, names))


def user_at(end: Address, other_end: Address) -> int | None:
    """Who holds `end` of a TCP connection on this machine, or None if it has been closed."""
    user, inode = _ask_kernel(end, other_end) or _search_tables(end, other_end) or (0, 0)
    # A closed socket lingers with no file, and is then listed as root's.
    return user if inode else None


def _ask_kernel(end: Address, other_end: Address) -> tuple[int, int] | None:
    """The socket's user and inode, in microseconds. Some kernels are built without this."""
    hosts = [ipaddress.ip_address(each.host) for each in (end, other_end)]
    family = socket.AF_INET if hosts[0].version == 4 else socket.AF_INET6
    query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL)
    query += struct.pack("!HH16s16s", end.port, other_end.port, *(each.packed for each in hosts))
    query += struct.pack("=III", 0, _ALL, _ALL)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(
                struct.pack("=IHH8x", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST) + query
            )
            reply = kernel.recv(4096)
    except OSError:
        return None
    kind, state = struct.unpack_from("=4xH11xB", reply)
    is_found = kind == _SOCK_DIAG_BY_FAMILY and state != _LISTENING
    return struct.unpack_from("=II", reply, 80) if is_found else None


def _search_tables(end: Address, other_end: Address) -> tuple[int, int] | None:
    """The same from /proc, which takes too many milliseconds to do for every lease."""
    for table in Path("/proc/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if (_listed(fields[1]), _listed(fields[2])) == (end, other_end):
                return int(fields[7]), int(fields[9])
    return None


def _listed(text: str) -> Address:
    """Its host is written as 32-bit words. An IPv6 socket, as Java's are, may have an IPv4 one."""
    host, port = text.split(":")
    words = (struct.pack("=I", int(host[at : at + 8], 16)) for at in range(0, len(host), 8))
    parsed = ipaddress.ip_address(b"".join(words))
    return Address(str(getattr(parsed, "ipv4_mapped", None) or parsed), int(port, 16))

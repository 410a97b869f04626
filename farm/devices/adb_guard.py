"""An adb server that only its owner can reach.

adb's own port gives every user of the host a shell on each phone, and connections in the server's
owner's name. So the server listens on a private Unix socket, and farm relays its usual port to
that. The owner's own adb notices nothing.
"""

import contextlib
import socket
import subprocess
import tempfile
import threading

from farm.rpc.access import Listener
from farm.settings import Address

_STOP_SECONDS = 5
# Outlives a killed farm for long enough to end the server, which would go on holding the phones.
# With the folder moved, no late client can start another.
_KEEPER = (
    'cat >/dev/null; mv "$2" "$2-ended"; "$1" -L "localfilesystem:$2-ended/adb" kill-server; '
    'rm -rf "$2-ended"'
)


class GuardedServer:
    """Raises OSError if the port is taken. The first client with `options` starts the server."""

    def __init__(self, adb: str, port: int) -> None:
        self._listener = Listener(Address("127.0.0.1", port))
        folder = tempfile.mkdtemp(prefix="farm-adb-", dir="/tmp")  # A socket's path must be short.
        self._path = f"{folder}/adb"
        self.options = ["-L", f"localfilesystem:{self._path}"]
        self._keeper = subprocess.Popen(
            ["sh", "-c", _KEEPER, "sh", adb, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=self._accept, name="adb's port", daemon=True).start()

    def stop(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.communicate(timeout=_STOP_SECONDS)
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(ConnectionAbortedError):
                    client = self._listener.accept()[0]
                    threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        with client, socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.connect(self._path)
            replies = threading.Thread(target=_copy, args=(server, client), daemon=True)
            replies.start()
            _copy(client, server)
            replies.join()


def _copy(source: socket.socket, destination: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            destination.sendall(data)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_WR)

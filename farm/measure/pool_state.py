"""What a device pool's threads share."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

from farm.rpc.session import RpcSession


class PoolLedger:
    """The one owner of a pool's state. Any thread may read it, and only its methods change it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.leases = Counter[str]()  # by device
        self.sessions = frozenset[RpcSession]()
        # Seconds that jobs have waited with no session open, since a device last ran one.
        self.unserved = 0.0
        # Seconds spent waiting for the host's cores, since a device last had them.
        self.locked_out = 0.0
        self.first_trouble: str | None = None
        # The devices that can't run the number of threads asked for.
        self.mismatched = frozenset[str]()

    def lease_granted(self, device: str) -> None:
        with self._lock:
            self.leases = self.leases + Counter([device])

    def lease_ended(self, device: str) -> None:
        with self._lock:
            self.leases = self.leases - Counter([device])

    @contextlib.contextmanager
    def holding(self, session: RpcSession) -> Iterator[None]:
        with self._lock:
            self.sessions |= {session}
        try:
            yield
        finally:
            with self._lock:
                self.sessions -= {session}

    def jobs_waited(self, seconds: float) -> None:
        with self._lock:
            self.unserved += 0 if self.sessions else seconds

    def job_ran(self) -> None:
        with self._lock:
            self.unserved = 0.0

    def cores_awaited(self, seconds: float) -> None:
        with self._lock:
            self.locked_out += seconds

    def cores_taken(self) -> None:
        with self._lock:
            self.locked_out = 0.0

    def device_failed(self, device: str, error: Exception) -> None:
        with self._lock:
            self.first_trouble = self.first_trouble or f"{device}: {error}"

    def threads_refused(self, device: str) -> None:
        with self._lock:
            self.mismatched |= {device}

"""A device's running server, seen from the host: a process that answers heartbeats."""

import collections
import contextlib
import logging
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

BEAT_SECONDS = 2
SILENCE_SECONDS = 20
_START_SECONDS = 120

_log = logging.getLogger(__name__)


class ServerProcess:
    """The host's process that keeps a device's server running.

    It calls `on_change` when the server first answers, and when it dies or freezes. `said` has its
    latest lines other than heartbeats.
    """

    def __init__(self, name: str, command: Sequence[str], on_change: Callable[[], None]) -> None:
        self.has_answered = False
        self.failure: str | None = None
        self.said: collections.deque[str] = collections.deque(maxlen=20)
        self._name, self._on_change = name, on_change
        self._last_words = ""
        # In a session of its own, it outlives a killed coordinator just long enough to tidy up.
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._input_lock = threading.Lock()
        threading.Thread(target=self._watch, name=f"heartbeat {name}", daemon=True).start()

    def stop(self, seconds: float) -> bool:
        """Returns whether the server ended by itself and so has tidied up."""
        assert self._process.stdin
        with self._input_lock:
            self._process.stdin.close()
        try:
            return self._process.wait(seconds if self.has_answered else 0.1) == 0
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            return False

    def _watch(self) -> None:
        assert self._process.stdout
        # Counting beats, not seconds, keeps a stalled host from blaming its devices.
        unanswered, next_beat, partial = 0, time.monotonic() + BEAT_SECONDS, b""
        with self._process.stdout as output:
            watched = select.poll()
            watched.register(output, select.POLLIN)
            while True:
                if watched.poll(max(next_beat - time.monotonic(), 0) * 1000):
                    if not (data := output.read(65536)):
                        return self._fail(f"its server ended{self._last_words}")
                    *lines, partial = (partial[-1000:] + data).split(b"\n")
                    if any([self._hear(line) for line in lines]):  # noqa: C419
                        unanswered = 0
                if time.monotonic() >= next_beat:
                    limit = SILENCE_SECONDS if self.has_answered else _START_SECONDS
                    if unanswered * BEAT_SECONDS >= limit:
                        self._fail(f"no answer for {limit} s: it is frozen or cut off")
                    self._beat()
                    unanswered, next_beat = unanswered + 1, time.monotonic() + BEAT_SECONDS

    def _hear(self, line: bytes) -> bool:
        text = line.decode(errors="replace").strip()[:300]
        if text.endswith("alive"):
            self._last_words = ""
            if not self.has_answered:
                self.has_answered = True
                self._on_change()
            return True
        if text:
            _log.info("%s says: %s", self._name, text)
            self._last_words = f": {text}"
            self.said.append(text)
        return False

    def _beat(self) -> None:
        assert self._process.stdin
        with self._input_lock, contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(b"\n")

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._on_change()

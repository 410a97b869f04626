"""One connection to a coordinator, and the starting and stopping of its process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any

import psutil
from filelock import FileLock, Timeout

from farm.coordinator import state
from farm.errors import FarmError
from farm.host import paths, waiting
from farm.settings import Settings
from farm.settings.values import parse_address
from farm.version import __version__

_TICK = 0.25
_START_SECONDS = 180
_STOP_SECONDS = 40
# Ctrl-C must end a command within 5 s; a slower coordinator finishes stopping by itself.
_LEAVE_SECONDS = 3


class Silent(FarmError):
    """The error for a coordinator that is there, and doesn't answer."""

    def __init__(self, seconds: float) -> None:
        process = _coordinator()
        remedy = f"{process.remedy}, or run" if process and process.is_suspended else "Run"
        super().__init__(
            f"The coordinator{f' ({process})' if process else ''} doesn't answer"
            f"{f' after {seconds:.0f} s' if seconds else ''}. {remedy} `farm down`."
        )


class Link:
    """A connection to a coordinator's control socket.

    `ask` raises ConnectionError when the coordinator is gone. One thread at a time.

    `silence` is the seconds for which it has owed a reply, and any thread may read it.
    """

    def __init__(self, connection: socket.socket, is_starting: bool = False) -> None:
        self.silence = 0.0
        self._socket, self._received = connection, bytearray()
        self._is_reply_owed = False
        self._is_starting = is_starting
        try:
            description = self.ask("describe")
            self._is_starting = False
            if "error" in description:
                raise FarmError(description["error"])
            if description["version"] != __version__:
                raise FarmError(
                    f"The running coordinator is farm {description['version']}, and this is "
                    f"{__version__}. Run `farm down`, then `farm up`."
                )
        except BaseException:
            self.close()
            raise
        self.is_up: bool = description["is_up"]
        self.tracker = parse_address(description["tracker"])
        self.dashboard = parse_address(text) if (text := description["dashboard"]) else None
        self.settings = Settings.model_validate(description["settings"])
        self._published = state.read()

    def ask(self, action: str, **arguments: object) -> Any:
        return self._exchange({"do": action, **arguments}, None)

    def leave(self, seconds: float = _LEAVE_SECONDS) -> None:
        """Closes the link. If the coordinator ends with it, waits for that."""
        is_ending = False
        with contextlib.suppress(OSError, FarmError):
            is_ending = not self.silence and self._exchange({"do": "leave"}, seconds)
        self.close()
        if is_ending and self._published:
            _await_end(self._published, seconds)

    def was_stopped(self) -> bool:
        """After a ConnectionError: only a coordinator that was killed leaves its address behind."""
        if self._published:
            _await_end(self._published, _STOP_SECONDS)
        return state.read() != self._published

    def close(self) -> None:
        self._socket.close()

    def _exchange(self, request: object, seconds: float | None) -> Any:
        if self._is_reply_owed:  # To a request that was given up or interrupted.
            self._read_reply(seconds)
        self._is_reply_owed = True
        self._socket.settimeout(waiting.USUAL_LIMIT)
        with contextlib.suppress(BrokenPipeError):  # Its last words may still be unread.
            self._socket.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(self._read_reply(seconds))

    def _read_reply(self, seconds: float | None) -> bytearray:
        self._socket.settimeout(_TICK)
        while b"\n" not in self._received:
            try:
                if not (piece := self._socket.recv(1 << 16)):
                    raise ConnectionError("the coordinator has gone")
                self._received += piece
            except TimeoutError:
                self._note_silence(seconds)
        reply, _, self._received = self._received.partition(b"\n")
        self._is_reply_owed, self.silence = False, 0.0
        return reply

    def _note_silence(self, seconds: float | None) -> None:
        # Counting ticks, not seconds, leaves out the time for which this process was suspended.
        self.silence += _TICK
        allowed = seconds or (_START_SECONDS if self._is_starting else waiting.limit())
        if self.silence >= allowed:
            raise Silent(allowed)
        if self._is_starting:
            if self.silence == waiting.NOTICE_OF_START_AFTER:
                waiting.mention("the coordinator to start", allowed)
        elif self.silence == waiting.NOTICE_AFTER:
            waiting.mention(f"an answer from the coordinator ({_coordinator() or 'gone'})", allowed)


def find() -> Link | None:
    if (published := state.read()) is None:
        return None
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_TICK)
        connection.connect(published.control_socket)
        return Link(connection)
    except (ConnectionError, FileNotFoundError):
        connection.close()
        return None
    except BlockingIOError:  # Its queue of connections has filled up.
        connection.close()
        raise Silent(0) from None


def sole_starter() -> contextlib.AbstractContextManager[None]:
    """Held from finding no coordinator to having started one."""
    state.log_file().parent.mkdir(parents=True, exist_ok=True)
    subject = "the right to start the coordinator"
    return waiting.file_lock(paths.home() / "starting.lock", subject, _START_SECONDS)


def start(settings: Settings, is_up: bool) -> Link:
    ours, theirs = socket.socketpair()
    errors = state.log_file().with_suffix(".stderr")
    with theirs, errors.open("wb") as stderr:
        # In a session of its own, Ctrl-C doesn't take it from its other clients.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "farm.coordinator"],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()
    order = {"settings": settings.model_dump(mode="json", exclude_unset=True), "is_up": is_up}
    try:
        ours.sendall(json.dumps(order).encode() + b"\n")
        return Link(ours, is_starting=True)
    except ConnectionError:
        raise FarmError(f"The coordinator ended as it started. See {errors}.") from None


def stop() -> bool:
    """Stops the coordinator, by force if it is frozen. Returns whether there was one."""
    published = state.read()
    process = published.process() if published else None
    if published and process:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
            process.send_signal(signal.SIGCONT)
            if not _await_end(published, _STOP_SECONDS):
                process.kill()
                _await_end(published, _STOP_SECONDS)
    if published:
        with contextlib.suppress(Timeout), FileLock(state.lock_file(), timeout=0):
            state.clear()
    return process is not None


def _await_end(published: state.Published, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    with waiting.mentioning(
        lambda: "the coordinator to stop its devices", seconds, waiting.NOTICE_OF_START_AFTER
    ):
        while published.process() and time.monotonic() < deadline:
            time.sleep(0.03)
    return published.process() is None


def _coordinator() -> waiting.Process | None:
    published = state.read()
    return waiting.find_process(published.pid) if published else None

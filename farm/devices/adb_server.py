"""The host's adb: where it is, its server, and which phones it sees."""

import contextlib
import os
import re
import shutil
import threading
from pathlib import Path

import psutil

from farm.devices.adb_guard import GuardedServer
from farm.devices.transport import last_line, run_command
from farm.errors import FarmError

NO_PHONE = "No phone is attached. Plug one in, with USB debugging on."
_ADVICE = {
    "unauthorized": "Unlock the phone and accept its USB debugging prompt, with 'Always allow'.",
    "no permissions": "Your user may not open its USB port. Install the udev rules (Debian: "
    "android-sdk-platform-tools-common), join the group plugdev, and plug it in again.",
    "offline": "Plug it in again, or switch USB debugging off and on.",
    "authorizing": "Wait a moment, or accept the USB debugging prompt on the phone.",
    "connecting": "Wait a moment.",
}
_STATES = "|".join(
    (*_ADVICE, "device", "host", "recovery", "rescue", "sideload", "bootloader", "detached")
)

_ELSEWHERE = ("ADB_SERVER_SOCKET", "ANDROID_ADB_SERVER_ADDRESS")

_server_lock = threading.RLock()
_own_servers: list[GuardedServer] = []  # at most one


def adb_program() -> str:
    sdk = os.environ.get("ANDROID_HOME")
    found = shutil.which("adb") or (sdk and shutil.which(Path(sdk, "platform-tools", "adb")))
    if not found:
        raise FarmError(
            "adb was not found. Install Android's platform tools (Debian: adb) and put it on PATH."
        )
    return str(found)


def adb_command() -> list[str]:
    """adb with the options that reach its server: one that runs already, or else farm's own."""
    program, port = adb_program(), _server_port()
    if not port:
        return [program]
    with _server_lock:
        if not _own_servers:
            try:
                _own_servers.append(GuardedServer(program, port))
            except OSError:
                # Given a host, adb starts no server of its own if that one ends.
                return [program, "-H", "127.0.0.1", "-P", str(port)]
        return [program, *_own_servers[0].options]


def _server_port() -> int | None:
    """None if the user has chosen a server elsewhere, or a port that adb will refuse."""
    text = os.environ.get("ANDROID_ADB_SERVER_PORT") or "5037"
    is_here = not any(map(os.environ.get, _ELSEWHERE))
    return int(text) if is_here and text.isdecimal() and int(text) < 65536 else None


def is_server_unguarded() -> bool:
    """Whether its port is held by adb itself, or by another user."""
    port = _server_port()
    with contextlib.suppress(psutil.Error):
        return any(
            each.pid is None or psutil.Process(each.pid).name() == "adb"
            for each in psutil.net_connections("tcp")
            if each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,)
        )
    return False


def attached_phones() -> dict[str, str]:
    """adb's state of each phone, by serial."""
    # Two clients that both start a server make one of them fail.
    with _server_lock:
        done = run_command([*adb_command(), "devices", "-l"])
    if done.returncode:
        raise FarmError(f"`adb devices` failed: {last_line(done.stderr)}")
    return parse_devices(done.stdout)


def stop_own_server() -> None:
    """Stops adb's server if this process was the one to start it."""
    with _server_lock:
        if _own_servers:
            _own_servers.pop().stop()


def parse_devices(listing: str) -> dict[str, str]:
    return dict(re.findall(rf"^(\S.*?)[ \t]+({_STATES})(?=\s|$)", listing, re.MULTILINE))


def explain(state: str | None) -> str | None:
    """Why a phone in this state can't be used, or None if it can."""
    if state is None:
        return "adb doesn't see it. Check the cable, USB debugging and `adb devices`."
    if state == "device":
        return None
    return f"adb says '{state}'. {_ADVICE.get(state, 'Boot it into Android.')}"

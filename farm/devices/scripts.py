"""The shell that installs, runs and removes the agent on a device.

Scripts are one line each and expect `$root`, the folder for farm's files. Only what is in POSIX,
BusyBox and Android's toybox is used, and the only text from the settings is the quoted emulator.
"""

import hashlib
import secrets
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from farm.errors import FarmError


def launch_name(place: str) -> str:
    """New for each launch, so that an old agent that ends late removes only its own files."""
    return f"{place}-{secrets.token_hex(4)}"


def install(
    agent: Path, place: str, run: Callable[[str], str], upload: Callable[[Path, str], None]
) -> str:
    """Uploads the agent unless it is there already, undamaged. Returns its name in `$root`."""
    content = agent.read_bytes()
    name = f"agent-{hashlib.sha256(content).hexdigest()[:16]}"
    # The one checksum that every Android has. Without the program, the agent is always uploaded.
    checksum = hashlib.md5(content, usedforsecurity=False).hexdigest()
    if checksum in run(f'mkdir -p "$root"; test -x "$root/{name}" && md5sum "$root/{name}"; true'):
        return name
    partial = f"upload-{place}"
    upload(agent, partial)
    answer = run(
        'cd "$root" && for old in $(find . -name "agent-*" -mtime +30); do rm -f "$old"; done; '
        f"test $(wc -c < {partial}) -eq {len(content)} && chmod 700 {partial} && "
        f"mv -f {partial} {name} && echo @@present; rm -f {partial}"
    )
    if "@@present" not in answer:
        raise FarmError("The agent didn't arrive whole. Is the device's storage full?")
    return name


def run_once(
    program: Path, place: str, run: Callable[[str], str], upload: Callable[[Path, str], None]
) -> str:
    """What it prints, however it ends. Nothing of it is left."""
    name = f"probe-{launch_name(place)}"
    upload(program, name)
    return run(f'cd "$root" && chmod 700 {name} && ./{name} </dev/null 2>&1; rm -f {name}')


def sweep(place: str) -> str:
    """Ends this device's earlier agents, which may be frozen, and removes their files."""
    return (
        f'for old in "$root"/work-{place}-*; do pid=$(cat "$old/pid" 2>/dev/null) && '
        # The number may belong to another process by now. Some toybox greps stop at a NUL.
        r'tr "\0" " " 2>/dev/null < "/proc/$pid/cmdline" | grep -qF "$old" && kill -9 "$pid"; '
        f'rm -rf "$old"; done; rm -f /tmp/tvm-farm-{place}-*'
    )


def serve(program: str, emulator: Sequence[str] | None, socket: str, launch: str) -> str:
    """Runs the server, and tidies up even if it is killed. `program` is shell text."""
    work = f'"$root/work-{launch}"'
    socket_file = "" if socket.startswith("@") else shlex.quote(socket)
    return (
        "trap : HUP PIPE; "
        # TVM's threads would spin for 0.1 s after each kernel, on the cores that a model needs.
        "TVM_THREAD_POOL_SPIN_COUNT=10000 "
        f"{shlex.join(emulator or ())} {program} {shlex.quote(socket)} {work}; "
        f"rm -rf {work} {socket_file}"
    )

"""Settings, waiting and process checks for tests that run a real coordinator."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import yaml

from farm.coordinator.state import log_file
from farm.rpc import session
from farm.rpc.tracker import request_device
from tests.support.tools import require

# The first use of a target builds its agent.
COLD_BUILD_SECONDS = 850

STRANGER = 65534  # nobody

HERE = {"name": "here", "key": "local", "via": "local"}
# Call require("qemu-aarch64") before using it, or take it from emulated_board().
EMULATED_BOARD = {
    "name": "emulated",
    "key": "arm64",
    "via": "local",
    "threads": 1,
    "emulator": "qemu-aarch64 -L /usr/aarch64-linux-gnu",
    "target": {"mtriple": "aarch64-unknown-linux-gnu", "mcpu": "cortex-a76"},
}


def emulated_board(**fields):
    require("qemu-aarch64")
    return EMULATED_BOARD | fields


def write_settings(*devices, **fields):
    """Writes ./devices.yaml, with free ports."""
    path = Path("devices.yaml").absolute()
    ports = {"tracker": "127.0.0.1:0", "dashboard": None}
    path.write_text(yaml.safe_dump({**ports, "devices": list(devices), **fields}))
    return path


def wait_for(condition, seconds=120, explain=lambda: ""):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s {explain()}"
        time.sleep(0.2)
    return value


def wait_for_state(farm, name, state, seconds=120):
    def device():
        return next((d for d in farm.devices() if (d.name, d.state) == (name, state)), None)

    return wait_for(device, seconds, farm.devices)


def open_session(farm, key, device=None, **options):
    grant = request_device(farm.tracker, key, device=device, timeout=120)
    assert grant, farm.devices()
    return session.connect(grant.host, grant.port, grant.matchkey, timeout=120, **options)


def farm_processes():
    """The other live processes that have this test's FARM_HOME."""
    found = []
    for process in psutil.process_iter():
        try:
            is_ours = process.environ().get("FARM_HOME") == os.environ["FARM_HOME"]
        except psutil.Error:
            continue
        if is_ours and process.pid != os.getpid():
            found.append(process)
    return found


def processes_running(text, among):
    """Those with `text` in an argument that is not a script; parents first."""
    found = []
    for process in among:
        try:
            if any(text in word and " " not in word for word in process.cmdline()):
                found.append((process.create_time(), process.pid, process))
        except psutil.Error:
            continue
    return [process for *_, process in sorted(found)]


def wait_for_log(text):
    """A state that lasts only a second could be missed by polling, but the log keeps it."""
    wait_for(lambda: text in log_file().read_text(), explain=log_file().read_text)


def as_stranger(*command, user=STRANGER):
    """What it prints when another user of this machine runs it. Only root can do that."""
    options = {"user": user, "cwd": "/", "env": {"HOME": "/tmp"}, "timeout": 60}
    return subprocess.run(command, capture_output=True, text=True, **options).stdout


def allow_ctrl_c():
    """A `preexec_fn`: when tests run in the background, their children would ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def assert_nothing_left():
    wait_for(lambda: not farm_processes(), 60, farm_processes)

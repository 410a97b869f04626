"""An Android phone, through adb: no app and no root."""

import re
import shlex
from pathlib import Path

from farm.agent.runtime import Progress, build_agent
from farm.backends.driver import Driver
from farm.devices import readings, scripts, waking
from farm.devices.adb_server import adb_command, attached_phones, explain
from farm.devices.probe import Probe, probe
from farm.devices.transport import (
    COMMAND_SECONDS,
    READING_SECONDS,
    UPLOAD_SECONDS,
    Place,
    last_line,
    run_command,
)
from farm.errors import FarmError
from farm.runtime.embedded import probe_program
from farm.settings import DeviceSettings, Settings
from farm.toolchains import Toolchain
from farm.toolchains.ndk import API_LEVEL

_FOLDER = "/data/local/tmp/tvm-farm"
_STAY_ON = "global stay_on_while_plugged_in"
# The phone keeps the user's own value, so that it is restored even after a crash or a reboot.
_STEADY = (
    f'test -s "$root/stay-on" || settings get {_STAY_ON} > "$root/stay-on"; '
    # Not `usb`: Android counts USB-C, CDP and PD ports as mains power.
    "svc power stayon true; cmd power set-fixed-performance-mode-enabled true"
)
_RESTORE = (
    f'test -s "$root/stay-on" && settings put {_STAY_ON} "$(cat "$root/stay-on")"; '
    'cmd power set-fixed-performance-mode-enabled false; rm -f "$root/stay-on" "$root/owner"'
)
# Runs on the host, and outlives a killed coordinator for long enough to remove the tunnel.
_TUNNEL = (
    'here=$1 there=$2 script=$3; shift 3; "$@" forward "$here" "$there" </dev/null || exit; '
    '"$@" shell "$script"; "$@" forward --remove "$here" >/dev/null 2>&1'
)


class AdbTransport:
    """The way in to an Android phone."""

    def __init__(self, device: DeviceSettings, settings: Settings, place: Place) -> None:
        assert device.serial
        self._device, self._serial, self._place = device, device.serial, place
        self._tunnel = f"localfilesystem:{place.socket}"
        self._made_connection = False

    def probe(self) -> Probe:
        state = attached_phones().get(self._serial)
        if state in (None, "offline") and re.fullmatch(r".+:\d+", self._serial):
            answer = run_command([*adb_command(), "connect", self._serial])
            self._made_connection |= answer.stdout.startswith("connected to")
            state = attached_phones().get(self._serial)
            if state is None:
                said = last_line(answer.stdout + answer.stderr)
                raise FarmError(f"adb {said}. Check its address and wireless debugging.")
        if reason := explain(state):
            raise FarmError(reason)
        found = waking.read_facts(self._run)
        level = found.properties.get("ro.build.version.sdk", "")
        if level.isdigit() and int(level) < API_LEVEL:
            raise FarmError(f"Its Android (API {level}) is too old. Use Android 6 or later.")
        if not self._device.cpus:
            waking.require_fast_cores(found)
        return probe(found, self._device)

    def prepare(self, toolchain: Toolchain, progress: Progress) -> list[str]:
        place = self._place
        agent = scripts.install(build_agent(toolchain, progress), place.name, self._run, self._put)
        launch = scripts.launch_name(place.name)
        # SELinux lets the shell user create no socket file, so the name is abstract.
        socket = f"tvm-farm-{launch}"
        steps = (
            f'root={_FOLDER}; trap : HUP PIPE; echo {launch} > "$root/owner"',
            scripts.sweep(place.name),
            _quietly(_STEADY),
            scripts.serve(f'"$root/{agent}"', self._device.emulator, f"@{socket}", launch),
            _restore_if_owner(launch),
        )
        ends = (self._tunnel, f"localabstract:{socket}")
        adb = (*adb_command(), "-s", self._serial)
        return ["sh", "-c", _TUNNEL, "sh", *ends, "; ".join(steps), *adb]

    def run_probe(self, toolchain: Toolchain, driver: Driver) -> str:
        program = probe_program(toolchain, driver)
        return scripts.run_once(program, self._place.name, self._run, self._put)

    def readings(self) -> readings.Readings:
        return readings.parse_android(self._run(readings.ANDROID_SCRIPT, READING_SECONDS))

    def clean_up(self) -> None:
        name = self._place.name
        run_command([*adb_command(), "-s", self._serial, "forward", "--remove", self._tunnel], 5)
        self._run(f"{scripts.sweep(name)}; {_restore_if_owner(name)}; true", seconds=5)

    def close(self) -> None:
        if self._made_connection:
            self._made_connection = False
            run_command([*adb_command(), "disconnect", self._serial], seconds=5)

    def _put(self, file: Path, name: str) -> None:
        self._adb(["push", str(file), f"{_FOLDER}/{name}"], UPLOAD_SECONDS)

    def _run(self, script: str, seconds: float = COMMAND_SECONDS) -> str:
        return self._adb(["shell", f"root={_FOLDER}; {script}"], seconds)

    def _adb(self, arguments: list[str], seconds: float) -> str:
        done = run_command([*adb_command(), "-s", self._serial, *arguments], seconds)
        if done.returncode:
            raise FarmError(f"adb {arguments[0]} failed: {last_line(done.stderr or done.stdout)}")
        return done.stdout


def _quietly(script: str) -> str:
    # Android's `cmd` passes its standard streams to system services, which may hold or read them.
    return f"{{ {script}; }} </dev/null >/dev/null 2>&1"


def _restore_if_owner(name: str) -> str:
    return _quietly(f'grep -q {shlex.quote(name)} "$root/owner" && {{ {_RESTORE}; }}')

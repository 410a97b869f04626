"""A Linux board, through the user's own ssh with its keys, agent and jump hosts."""

import shlex
from pathlib import Path

from farm.agent.runtime import Progress, build_agent
from farm.backends.driver import Driver
from farm.devices import facts, readings, scripts, waking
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

_ROOT = 'root="${XDG_CACHE_HOME:-$HOME/.cache}/tvm-farm"'
# Host key checking is left to the user's configuration; in batch mode an unknown key is refused.
_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=10", "ServerAliveCountMax=3"),
    *("ControlPersist=no", "RemoteCommand=none", "ForwardAgent=no", "ForwardX11=no"),
)
_ADVICE = {
    "IDENTIFICATION HAS CHANGED": "Its host key has changed. Run `{ssh}` to see what to do.",
    "Host key verification failed": "Run `{ssh}` once, check its host key and accept it.",
    "Permission denied": "Make `{ssh}` work without a password, with ssh-copy-id or ssh-add.",
    "Could not resolve": "Check `host` in the settings.",
    "": "Check that the device is on and that `{ssh}` works.",
}


class SshTransport:
    """The way in to a Linux board."""

    def __init__(self, device: DeviceSettings, settings: Settings, place: Place) -> None:
        self._device, self._place = device, place
        self._control = place.socket.with_suffix(".ssh")

    def probe(self) -> Probe:
        return probe(waking.read_facts(self._run), self._device)

    def prepare(self, toolchain: Toolchain, progress: Progress) -> list[str]:
        place = self._place
        agent = scripts.install(build_agent(toolchain, progress), place.name, self._run, self._put)
        launch = scripts.launch_name(place.name)
        socket = f"/tmp/tvm-farm-{launch}"
        serve = scripts.serve(f'"$root/{agent}"', self._device.emulator, socket, launch)
        # Later commands share this connection, which spares the board a key exchange each time.
        self._control.unlink(missing_ok=True)
        options = ["-o", "ControlMaster=yes", "-L", f"{place.socket}:{socket}"]
        return self._command(f"{scripts.sweep(place.name)}; {serve}", options)

    def run_probe(self, toolchain: Toolchain, driver: Driver) -> str:
        program = probe_program(toolchain, driver)
        return scripts.run_once(program, self._place.name, self._run, self._put)

    def readings(self) -> readings.Readings:
        script = f"{facts.print_files(readings.LINUX_FILES)} 2>/dev/null; true"
        return readings.parse_linux(facts.parse_files(self._run(script, READING_SECONDS)))

    def clean_up(self) -> None:
        self._run(scripts.sweep(self._place.name), seconds=5)

    def close(self) -> None:
        pass

    def _put(self, file: Path, name: str) -> None:
        self._run(f'mkdir -p "$root" && cat > "$root/{name}"', UPLOAD_SECONDS, file.read_bytes())

    def _run(self, script: str, seconds: float = COMMAND_SECONDS, stdin: bytes = b"") -> str:
        options = ["-o", "ControlMaster=no", "-o", "ClearAllForwardings=yes"]
        done = run_command(self._command(script, options), seconds, stdin)
        if done.returncode == 255:
            advice = next(advice for sign, advice in _ADVICE.items() if sign in done.stderr)
            typed = shlex.join(["ssh", *self._destination_options(), str(self._device.host)])
            raise FarmError(f"{last_line(done.stderr).rstrip('.')}. {advice.format(ssh=typed)}")
        if done.returncode:
            raise FarmError(f"A command failed on it: {last_line(done.stderr or done.stdout)}")
        return done.stdout

    def _destination_options(self) -> list[str]:
        device = self._device
        config = ["-F", str(device.ssh_config)] if device.ssh_config else []
        return config + (["-p", str(device.port)] if device.port else [])

    def _command(self, script: str, options: list[str]) -> list[str]:
        fixed = [word for option in _OPTIONS for word in ("-o", option)]
        return [
            *("ssh", "-T", "-S", str(self._control), *fixed, *options),
            *(*self._destination_options(), "--", str(self._device.host)),
            f"sh -c {shlex.quote(f'{_ROOT}; {script}')}",  # The login shell may not be POSIX.
        ]

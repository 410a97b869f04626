"""The real adb and Debian's adbd, as phones.

adbd is a root shell with no password that listens on every interface and on vsock. So it runs only
in a network namespace that has nothing but its own loopback, with vsock refused.
"""

import contextlib
import os
import platform
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil

from farm.devices.adb_server import stop_own_server
from tests.support.farms import wait_for
from tests.support.tools import require, unavailable

ADBD = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "farm-tests/adbd")

NO_VSOCK = """
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
int socket(int domain, int type, int protocol) {
  if (domain != AF_VSOCK) return syscall(SYS_socket, domain, type, protocol);
  errno = EACCES;
  return -1;
}
"""

# Gives adbd a root of its own, in which /data is the phone's folder and the rest is the host's.
BOOT = """
set -e
root=$PHONE/root
mount -t tmpfs phone "$root"
for entry in /*; do
  if [ -L "$entry" ]; then cp -P "$entry" "$root"
  elif [ -d "$entry" ]; then mkdir "$root$entry"; mount --rbind "$entry" "$root$entry"; fi
done
mkdir -p "$root/data"
mount --bind "$PHONE/data" "$root/data"
exec chroot "$root" "$@"
"""

# Android's commands, over files in the phone's folder.
COMMANDS = {
    "getprop": 'cat "$PHONE/properties"',
    "dumpsys": 'cat "$PHONE/$1"',
    "settings": 'if [ "$1" = get ]; then cat "$PHONE/$3"; else echo "$4" > "$PHONE/$3"; fi',
    # The setting is a mask of power sources: mains 1, USB 2, wireless 4.
    "svc": "case $3 in true) mask=7;; usb) mask=2;; esac; settings put global "
    "stay_on_while_plugged_in $mask",
    "cmd": 'echo "$3" > "$PHONE/$2"',
}


class Phone:
    def __init__(self, lab, port):
        self._lab, self._port = lab, port
        self.serial = f"127.0.0.1:{port}"
        self.folder = lab.folder / f"phone-{port}"
        self.files = self.folder / "data/local/tmp"
        for folder in (self.files, self.folder / "root", self.folder / "bin"):
            folder.mkdir(parents=True)
        for name, script in COMMANDS.items():
            _write_script(self.folder / "bin" / name, script)
        abi = {"aarch64": "arm64-v8a"}.get(platform.machine(), platform.machine())
        self._set("properties", f"[ro.product.cpu.abi]: [{abi}]\n[ro.build.version.sdk]: [34]")
        self._set("battery", "Current Battery Service state:\n  level: 90\n  temperature: 274")
        self._set("stay_on_while_plugged_in", "4")
        self._set("set-fixed-performance-mode-enabled", "false")
        self.set_heat(0, 35)

    def set_heat(self, status, celsius):
        sensor = f"\tTemperature{{mValue={celsius}, mType=0, mName=BIG, mStatus={status}}}"
        text = f"Thermal Status: {status}\nCurrent temperatures from HAL:\n{sensor}"
        self._set("thermalservice", text)

    def settings(self):
        names = ("stay_on_while_plugged_in", "set-fixed-performance-mode-enabled")
        return tuple((self.folder / name).read_text().strip() for name in names)

    def boot(self):
        libraries = next(ADBD.glob("usr/lib/*/android"))
        adbd = [
            *("env", f"LD_PRELOAD={self._lab.no_vsock}", f"LD_LIBRARY_PATH={libraries}"),
            *(f"ADBD_PORT={self._port}", ADBD / "usr/lib/android-sdk/platform-tools/adbd"),
        ]
        with (self.folder / "adbd.log").open("ab") as log:
            self._adbd = psutil.Popen(
                [*self._lab.enter, require("unshare"), "--mount", "sh", "-c", BOOT, "sh", *adbd],
                env={
                    "PHONE": str(self.folder),
                    "PATH": f"{self.folder}/bin:/usr/bin:/usr/sbin:/bin",
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_for(lambda: self._adbd.poll() is not None or self._is_listening())
        assert self._adbd.poll() is None, (self.folder / "adbd.log").read_text()

    def processes(self):
        """What runs on the phone, other than adbd."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("PHONE") == str(self.folder):
                    found.append(process)
        return [process for process in found if process.pid != self._adbd.pid]

    def power_off(self):
        for process in [*self.processes(), self._adbd]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._adbd.wait()

    def _is_listening(self):
        tables = Path(f"/proc/{self._adbd.pid}/net").glob("tcp*")
        return any(re.search(f":{self._port:04X} 0+:0000 0A", each.read_text()) for each in tables)

    def _set(self, name, text):
        (self.folder / "next").write_text(text + "\n")
        (self.folder / "next").replace(self.folder / name)


class Lab:
    """The namespace. `bin` holds an `adb` that runs inside it and sees no USB device.

    `port` stands in for adb's usual one, outside the namespace.
    """

    def __init__(self, folder):
        adb, ip, nsenter, unshare, cc = map(require, ("adb", "ip", "nsenter", "unshare", "cc"))
        if not ADBD.is_dir():
            unavailable("adbd is missing; scripts/install-test-packages unpacks it")
        if subprocess.run([unshare, "--net", "--mount", "true"], capture_output=True).returncode:
            unavailable("namespaces can't be made; run as root")
        self.folder, self.bin, self.phones = folder, folder / "bin", []
        self.bin.mkdir(parents=True)
        self.no_vsock = folder / "no-vsock.so"
        build = [cc, "-shared", "-fPIC", "-o", self.no_vsock, "-x", "c", "-"]
        subprocess.run(build, input=NO_VSOCK, text=True, check=True)
        attempt = [sys.executable, "-S", "-c", "import socket; socket.socket(socket.AF_VSOCK)"]
        refusal = subprocess.run(attempt, env={"LD_PRELOAD": self.no_vsock}, capture_output=True)
        assert b"PermissionError" in refusal.stderr

        self._holder = subprocess.Popen(
            [unshare, "--net", "sh", "-c", f"{ip} link set lo up && echo made && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": os.defpath},
        )
        assert self._holder.stdout.readline() == b"made\n"
        namespace = Path(f"/proc/{self._holder.pid}/ns/net")
        assert namespace.readlink() != Path("/proc/self/ns/net").readlink()
        self.enter = [nsenter, f"--net={namespace}"]
        private = ["ADB_MDNS=0", "ADB_EMU=0", "ADB_USB=0", "ANDROID_ADB_SERVER_PORT=15037"]
        environment = ["env", "-u", "ADB_SERVER_SOCKET", f"HOME={folder}", f"TMPDIR={folder}"]
        command = shlex.join([*self.enter, *environment, *private, adb])
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._environment = mock.patch.dict(os.environ, ANDROID_ADB_SERVER_PORT=str(self.port))
        self._environment.start()
        # Given a host, adb starts no server.
        self.outside = [adb, "-H", "127.0.0.1", "-P", str(self.port)]
        # As on a real host, it goes through a farm's port while that is open.
        is_open = f"{require('ss')} -Hltn sport = :{self.port} | grep -q ."
        through = f'if [ "$1" != -L ] && {is_open}; then exec {shlex.join(self.outside)} "$@"; fi'
        _write_script(self.bin / "adb", f'{through}; exec {command} "$@"')

    def add_phone(self):
        self.phones.append(phone := Phone(self, 6001 + len(self.phones)))
        phone.boot()
        return phone

    def adb(self, *arguments):
        command = [self.bin / "adb", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout

    def close(self):
        self.adb("kill-server")
        stop_own_server()
        self._environment.stop()
        for phone in self.phones:
            phone.power_off()
        self._holder.communicate()


def _write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)

"""The real probe, in a real shell, on phones that are folders."""

import os
import subprocess

import pytest

from farm.devices import adb
from farm.devices.facts import CPU_FOLDER
from farm.devices.transport import Place
from farm.errors import FarmError
from farm.settings import DeviceSettings, Settings

A53, A57 = "0xd03", "0xd07"
PARTS = [A53] * 4 + [A57] * 2
# Stands for the governor: the time that passes brings cores online if the shell has loops running.
SLEEP = 'test $(wc -w < /proc/$PPID/task/$PPID/children) -gt 6 && cp -r "$PHONE"/awake/* "$PHONE"'
TASKSET = 'cat "$PHONE/cpuinfo-on-$1"'


def described(part):
    return f"Features\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: {part}\n"


def one_part(part):
    """An old Arm kernel describes only the core that reads the file."""
    return "".join(f"processor\t: {cpu}\n" for cpu in range(6)) + described(part)


def each_part(cores):
    return "\n".join(f"processor\t: {cpu}\n{described(PARTS[cpu])}" for cpu in range(cores))


def cpu_files(cores):
    files = {f"{CPU_FOLDER}/online": f"0-{cores - 1}", f"{CPU_FOLDER}/present": "0-5"}
    for cpu in range(cores):
        clock, cluster = ("1440000", "0 1 2 3") if cpu < 4 else ("1824000", "4 5")
        files[f"{CPU_FOLDER}/cpu{cpu}/cpufreq/cpuinfo_max_freq"] = clock
        files[f"{CPU_FOLDER}/cpu{cpu}/cpufreq/related_cpus"] = cluster
    return files


# Name: /proc/cpuinfo while the fast cores sleep, and when they are awake.
KERNELS = {
    "lists online cores": (each_part(4), each_part(6)),
    "lists all cores": (each_part(6), each_part(6)),
    "prints one part": (one_part(A53), one_part(A57)),
}


@pytest.fixture
def probe_phone(tmp_path, monkeypatch):
    def run(_, script, seconds=60):
        for path in (CPU_FOLDER, "/proc/cpuinfo"):
            script = script.replace(path, f"{tmp_path}{path}")
        environment = {"PHONE": str(tmp_path), "PATH": f"{tmp_path}/bin:{os.defpath}"}
        options = {"env": environment, "timeout": seconds, "text": True}
        return subprocess.check_output(["sh", "-c", script], **options).replace(str(tmp_path), "")

    def probe(now, under_load, **settings):
        commands = {
            "sleep": SLEEP,
            "taskset": TASKSET,
            "getprop": "echo '[ro.product.cpu.abi]: [arm64-v8a]'",
        }
        files = {
            **now,
            **{f"/awake{path}": text for path, text in under_load.items()},
            **{f"/cpuinfo-on-{1 << cpu:x}": one_part(part) for cpu, part in enumerate(PARTS)},
            **{f"/bin/{name}": f"#!/bin/sh\n{script}" for name, script in commands.items()},
        }
        for path, text in files.items():
            file = tmp_path / path.removeprefix("/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text + "\n")
            file.chmod(0o755)
        device = DeviceSettings(name="a", key="a", via="adb", serial="a", **settings)
        return adb.AdbTransport(device, Settings(), Place("a", tmp_path)).probe()

    monkeypatch.setattr(adb, "attached_phones", lambda: {"a": "device"})
    monkeypatch.setattr(adb.AdbTransport, "_run", run)
    return probe


@pytest.mark.parametrize("kernel", KERNELS)
def test_sleeping_fast_cores_are_woken_and_chosen(probe_phone, kernel):
    asleep, awake = KERNELS[kernel]
    found = probe_phone(
        cpu_files(4) | {"/proc/cpuinfo": asleep}, cpu_files(6) | {"/proc/cpuinfo": awake}
    )
    assert (found.cpus, found.device_class.target.mcpu) == ((4, 5), "cortex-a57")
    never_asleep = probe_phone(cpu_files(6) | {"/proc/cpuinfo": each_part(6)}, {})
    assert found.device_class == never_asleep.device_class


@pytest.mark.parametrize("kernel", KERNELS)
def test_fast_cores_that_stay_offline_are_not_passed_over(probe_phone, kernel):
    asleep = cpu_files(4) | {"/proc/cpuinfo": KERNELS[kernel][0]}
    with pytest.raises(FarmError, match=r"fast cores \(4, 5\) stay offline.*`cpus`"):
        probe_phone(asleep, asleep)
    assert probe_phone(asleep, asleep, cpus=[2, 3]).cpus == (2, 3)


def test_one_fast_core_is_enough(probe_phone):
    files = cpu_files(5) | {"/proc/cpuinfo": each_part(6)}
    assert probe_phone(files, files).cpus == (4,)

import os
import shutil
import signal
import subprocess
import sys

from farm.devices import adb, scripts
from tests.support.phones import COMMANDS

# As toybox 0.8.0 to 0.8.6, it sees each line only up to its first NUL.
GREP = """#!/bin/sh
options=$1 text=$2; shift 2
sed 's/\\x00.*//' "$@" | {grep} "$options" "$text"
"""


def test_a_frozen_agent_is_ended_and_a_stranger_with_its_number_is_not(tmp_path):
    (tmp_path / "grep").write_text(GREP.format(grep=shutil.which("grep")))
    (tmp_path / "grep").chmod(0o755)
    ours, stale = tmp_path / "work-place-1", tmp_path / "work-place-2"
    waits = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()", "@socket"]
    with (
        subprocess.Popen([*waits, ours], stdin=subprocess.PIPE) as agent,
        subprocess.Popen(waits, stdin=subprocess.PIPE) as stranger,
    ):
        for folder, process in ((ours, agent), (stale, stranger)):
            folder.mkdir()
            (folder / "pid").write_text(f"{process.pid}\n")
        environment = {"root": str(tmp_path), "PATH": f"{tmp_path}:{os.defpath}"}
        subprocess.run(["sh", "-c", scripts.sweep("place")], env=environment, check=True)
    assert (agent.returncode, stranger.returncode) == (-signal.SIGKILL, 0)
    assert not list(tmp_path.glob("work-*"))


def test_a_phone_stays_awake_on_usb_and_on_ports_that_count_as_mains(tmp_path):
    for name, script in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    setting = tmp_path / "stay_on_while_plugged_in"
    setting.write_text("0\n")
    environment = {"root": tmp_path, "PHONE": tmp_path, "PATH": f"{tmp_path}:{os.defpath}"}
    subprocess.run(["sh", "-c", adb._STEADY], env=environment, check=True)
    mains, usb = 1, 2
    assert int(setting.read_text()) & (mains | usb) == mains | usb
    subprocess.run(["sh", "-c", adb._RESTORE], env=environment, check=True)
    assert setting.read_text() == "0\n"

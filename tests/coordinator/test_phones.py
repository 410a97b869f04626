"""Phones: the real adb against Debian's adbd, with an NDK-shaped folder that forwards to Zig."""

import json
import os
import time
from pathlib import Path

import pytest

from farm.coordinator import state
from farm.coordinator.client import connect
from farm.devices.adb_server import attached_phones
from farm.rpc.tracker import request_device
from farm.settings import load_settings
from tests.support import ndk
from tests.support.farms import (
    COLD_BUILD_SECONDS,
    HERE,
    as_stranger,
    assert_nothing_left,
    farm_processes,
    open_session,
    processes_running,
    wait_for,
    wait_for_log,
    wait_for_state,
    write_settings,
)
from tests.support.phones import Lab

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * COLD_BUILD_SECONDS)]

EVERY_PHONE = {"name": "phones", "key": "android", "via": "adb", "threads": 1}
AS_FOUND, STEADIED = ("4", "false"), ("7", "true")


@pytest.fixture
def lab(tmp_path, monkeypatch):
    for variable in ("TVM_NDK_CC", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT", "ANDROID_HOME"):
        monkeypatch.delenv(variable, raising=False)
    lab = Lab(tmp_path / "lab")
    monkeypatch.setenv("PATH", f"{lab.bin}:{os.environ['PATH']}")
    yield lab
    lab.close()


def assert_as_found(phone):
    wait_for(lambda: not phone.processes(), explain=phone.processes)
    assert phone.settings() == AS_FOUND
    assert [path.name[:6] for path in (phone.files / "tvm-farm").iterdir()] == ["agent-"]


def test_two_phones_tune_die_return_and_cool(cli, lab, tune_and_verify, tmp_path):
    first, second = lab.add_phone(), lab.add_phone()
    named = EVERY_PHONE | {"name": "first", "serial": first.serial}
    write_settings(named, EVERY_PHONE, ndk=str(ndk.make_ndk(tmp_path / "ndk")))
    devices = json.loads(cli("up", "--detach", "--json", timeout=COLD_BUILD_SECONDS).stdout)[
        "devices"
    ]
    assert [device["state"] for device in devices] == ["ready", "offline"], devices
    assert devices[0]["target"]["mtriple"].endswith("-unknown-linux-android")
    assert "No phone" in devices[1]["reason"]

    with connect(load_settings()) as farm:
        lab.adb("connect", second.serial)
        late = f"phones-{second.serial}"
        wait_for_state(farm, late, "ready")
        assert [phone.settings() for phone in lab.phones] == [STEADIED] * 2
        with open_session(farm, "android", "first"), open_session(farm, "android", late):
            assert [device.state for device in farm.devices()] == ["busy", "busy"]
        assert tune_and_verify("android")["devices"].keys() <= {"first", late}

        processes_running("/agent-", first.processes())[0].kill()
        wait_for_log("first is offline")
        open_session(farm, "android", "first").close()

        before = time.time()
        second.set_heat(2, 71)
        hot = wait_for_state(farm, late, "cooling")
        assert (hot.temperature, hot.throttled_at >= before) == (71, True)
        assert request_device(farm.tracker, "android", device=late, timeout=1) is None
        second.set_heat(0, 40)
        open_session(farm, "android", late).close()

    cli("down")
    assert_nothing_left()
    for phone in lab.phones:
        assert_as_found(phone)


def test_settings_are_restored_after_a_reboot_and_a_killed_coordinator(lab, tmp_path):
    phone = lab.add_phone()
    entry = EVERY_PHONE | {"serial": phone.serial}
    with connect(
        load_settings(write_settings(entry, ndk=str(ndk.make_ndk(tmp_path / "ndk"))))
    ) as farm:
        wait_for_state(farm, "phones", "ready", COLD_BUILD_SECONDS)
        phone.power_off()
        wait_for_state(farm, "phones", "offline")
        assert phone.settings() == STEADIED
        phone.boot()
        wait_for_state(farm, "phones", "ready")
        assert phone.serial in lab.adb("forward", "--list")
        assert phone.serial in attached_phones()  # as another farm command would ask
        assert phone.serial in as_stranger(*lab.outside, "devices", user=os.geteuid())
        assert phone.serial not in as_stranger(*lab.outside, "devices")
        (folder,) = {
            Path(word.partition(":")[2]).parent
            for process in farm_processes()
            for word in process.cmdline()
            if word.endswith("/adb") and word.startswith("localfilesystem:")
        }
        assert folder.stat().st_mode & 0o077 == 0
        state.read().process().kill()
    assert_as_found(phone)
    assert_nothing_left()
    assert not list(folder.parent.glob(f"{folder.name}*"))


def test_without_an_ndk_phones_are_offline_and_the_rest_works(cli, lab):
    write_settings(EVERY_PHONE | {"serial": lab.add_phone().serial}, HERE)
    phone, here = json.loads(cli("up", "--detach", "--json").stdout)["devices"]
    assert (phone["state"], here["state"]) == ("offline", "ready")
    assert "developer.android.com/ndk/downloads" in phone["reason"]
    cli("down")
    assert "No Android NDK" in cli("doctor", status=1).stdout
    assert_nothing_left()

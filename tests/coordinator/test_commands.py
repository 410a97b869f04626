import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from farm.coordinator import state
from farm.coordinator.client import connect, exposure_warnings
from farm.settings import Address, load_settings
from farm.store.database import open_store
from tests.support.farms import HERE, allow_ctrl_c, assert_nothing_left, wait_for, write_settings

BROKEN = {
    "name": "[bold]odd $(name)",
    "key": "arm64",
    "via": "local",
    "emulator": "no-such-emulator",
    "target": {"mtriple": "aarch64-unknown-linux-gnu"},
}

STOCK_CLIENT = """
import runpy, sys
from tvm import rpc
host, port = sys.argv[1].split(":")
sys.argv[1:] = ["--host", host, "--port", port]
runpy.run_module("tvm.exec.query_rpc_tracker", run_name="__main__")
tracker = rpc.connect_tracker(host, int(port))
remote = tracker.request("local")
remote.upload(bytearray(b"abc"), "file")
print(bytes(remote.download("file")))
"""


def status_of(cli):
    return json.loads(cli("status", "--json").stdout)


def test_up_status_down(cli):
    write_settings(HERE, BROKEN, dashboard="127.0.0.1:0")
    assert status_of(cli)["tracker"] is None
    shown = cli("up", "--detach").stdout
    assert "[bold]odd $(name): no-such-emulator was not found" in shown
    status = status_of(cli)
    assert [(each["key"], each["state"]) for each in status["devices"]] == [
        ("local", "ready"),
        ("arm64", "offline"),
    ]
    with open_store() as store:
        assert [each.id for each in store.classes("local")] == [
            status["devices"][0]["device_class"]
        ]

    with connect(load_settings()) as farm:
        farm.publish([{"model": "tiny", "key": "local", "phase": "searching", "pid": os.getpid()}])
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{status['dashboard']}/metrics") as response:
            assert 'device="here"' in response.read().decode()

    stock = subprocess.run(
        [sys.executable, "-c", STOCK_CLIENT, status["tracker"]],
        env={**os.environ, "TVM_USE_RUNTIME_LIB": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "server:local" in stock.stdout, stock.stderr
    assert "b'abc'" in stock.stdout, stock.stderr

    assert "already up" in cli("up").stderr
    write_settings(HERE)
    assert "farm down" in cli("up", "--detach", status=2).stderr
    assert status_of(cli)["tracker"] == status["tracker"]
    assert "is down" in cli("down").stdout
    assert_nothing_left()
    assert "was not up" in cli("down").stdout


def test_up_after_a_crash_and_over_a_runs_own_coordinator(cli):
    write_settings(BROKEN)
    cli("up", "--detach")
    state.read().process().kill()
    assert status_of(cli)["tracker"] is None
    with connect(load_settings()) as farm:
        tracker = json.loads(cli("up", "--detach", "--json").stdout)["tracker"]
        assert str(farm.tracker) == tracker
    state.read().process().suspend()
    cli("down")
    assert_nothing_left()


@pytest.mark.parametrize(
    ("ending", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 0), (signal.SIGKILL, -9), ("down", 0), ("crash", 1)],
)
def test_up_in_the_foreground(cli, ending, status):
    write_settings(BROKEN)
    with subprocess.Popen(
        [sys.executable, "-m", "farm", "up"], stdout=subprocess.PIPE, preexec_fn=allow_ctrl_c
    ) as up:
        wait_for(lambda: up.stdout.readline().startswith(b"Tracker: "))
        if ending == "down":
            cli("down")
        elif ending == "crash":
            state.read().process().kill()
        else:
            up.send_signal(ending)
        assert up.wait(120) == status
    assert_nothing_left()


def test_a_port_in_use_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        write_settings(BROKEN, tracker=address)
        message = cli("up", "--detach", status=1).stderr
    assert f"{address}: Address already in use" in message
    assert_nothing_left()


def test_another_interface_is_warned_of():
    loopback, everywhere = Address("127.0.0.1", 1), Address("0.0.0.0", 2)
    assert exposure_warnings(loopback, Address("::1", 3)) == []
    assert "run any code" in exposure_warnings(everywhere, None)[0]
    assert "dashboard" in exposure_warnings(loopback, everywhere)[0]


def test_doctor(cli):
    assert (
        "PROBLEM"
        not in cli("doctor", "--config", Path(__file__).parents[2] / "devices.yaml").stdout
    )
    write_settings(
        BROKEN, HERE | {"toolchain": "no-such-c++"}, HERE | {"name": "far", "cpus": [999]}
    )
    findings = json.loads(cli("doctor", "--json", status=1).stdout)["findings"]
    problems = {each["subject"]: each["detail"] for each in findings if not each["ok"]}
    assert problems.keys() == {BROKEN["name"], "here: toolchain", "far"}
    assert "qemu-user" in problems[BROKEN["name"]]
    assert "no-such-c++" in problems["here: toolchain"]
    assert "core 999" in problems["far"]

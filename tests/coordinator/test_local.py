import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

from farm.coordinator import state
from farm.coordinator.client import connect
from farm.devices.local import local_class
from farm.rpc import session
from farm.rpc.tracker import request_device
from farm.settings import Settings, load_settings
from tests.support.farms import (
    HERE,
    allow_ctrl_c,
    assert_nothing_left,
    farm_processes,
    open_session,
    processes_running,
    wait_for,
    wait_for_log,
    wait_for_state,
    write_settings,
)
from tests.support.hostile_kernels import hostile_library

MISSING_EMULATOR = {
    **HERE,
    "emulator": "no-such-emulator",
    "target": {"mtriple": "aarch64-unknown-linux-gnu"},
}


def python_server():
    return processes_running("farm.devices.python_server", farm_processes())[0]


def test_this_machine_serves_and_outlives_what_clients_do_to_it(tmp_path, farm_home):
    with connect(Settings()) as farm:
        device = wait_for_state(farm, "here", "ready")
        assert (device.key, device.device_class) == ("local", local_class())
        assert device.shares_host_cores
        listeners = [
            connection.laddr.ip
            for process in (state.read().process(), python_server())
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert set(listeners) == {"127.0.0.1"}

        for threads in (1, 2, os.cpu_count() + 1):
            with open_session(farm, "local", threads=threads) as opened:
                assert opened.function("runtime.NumThreads")() == threads
                assert farm.devices()[0].state == "busy"

        library = hostile_library(device.device_class.target, tmp_path)
        with open_session(farm, "local") as opened, pytest.raises(session.SessionLost):
            opened.load(library).function("crash")()
        with open_session(farm, "local") as opened, pytest.raises(session.SessionTimeout):
            opened.load(library).function("spin")(timeout=0.3)
        with pytest.raises(session.RpcError), open_session(farm, "local", lifetime=1) as opened:
            opened.load(library).function("spin")()

        grant = request_device(farm.tracker, "local", timeout=120)
        socket.create_connection((grant.host, grant.port)).close()
        with pytest.raises(session.SessionLost):
            session.connect(grant.host, grant.port, "local:a-guess")
        session.connect(grant.host, grant.port, grant.matchkey).close()

        assert request_device(farm.tracker, "local", timeout=120)  # Never used, it lapses.
        open_session(farm, "local").close()

        python_server().kill()
        wait_for_log("here is offline: its server ended")
        open_session(farm, "local").close()
    assert_nothing_left()
    assert sorted(path.name for path in farm_home.iterdir() if path.suffix != ".lock") == ["logs"]


def test_bulk_data_arrives_whole_and_a_failed_upload_leaves_the_session_usable():
    content = np.random.default_rng(0).bytes(3_500_001)
    values = np.frombuffer(content, np.uint8)
    with connect(Settings()) as farm, open_session(farm, "local") as opened:
        for size in (len(content), 2_000_000):
            opened.upload("file", content[:size])
            assert opened.function("tvm.rpc.server.download")("file") == content[:size]
        with pytest.raises(session.RemoteError, match="No space left"):
            opened.upload("/dev/full", content)

        tensor = opened.tensor(values)
        opened.write(replace(tensor, offset=7), values[:100])
        opened.write(tensor, values[:0])
        assert opened.read(tensor).tobytes() == content[:7] + content[:100] + content[107:]


@pytest.mark.slow
def test_a_device_that_keeps_failing_is_quarantined_and_tested_again():
    with connect(Settings()) as farm:
        wait_for_state(farm, "here", "ready")
        for _ in range(2):
            farm.report_fault("here", "lost")
            farm.report_fault("here", "lost")
            farm.report_success("here")
        wait_for_state(farm, "here", "ready")
        for _ in range(3):
            farm.report_fault("here", "cut off")
        (device,) = farm.devices()
        assert device.state == "quarantined"
        assert "cut off" in device.reason
        assert request_device(farm.tracker, "local", timeout=1) is None
        open_session(farm, "local").close()


def test_a_killed_coordinator_takes_its_server_along_and_is_replaced():
    with connect(Settings()) as farm:
        wait_for_state(farm, "here", "ready")
        first = farm_processes()
        state.read().process().kill()
        wait_for(lambda: not set(first) & set(farm_processes()))
        open_session(farm, "local").close()
    assert_nothing_left()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_only_client(number):
    script = """
import time
from farm.coordinator.client import connect
from farm.settings import Settings
with connect(Settings()):
    time.sleep(600)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stderr=subprocess.DEVNULL, preexec_fn=allow_ctrl_c
    ) as client:
        try:
            wait_for(lambda: processes_running("farm.devices.python_server", farm_processes()))
        finally:
            client.send_signal(number)
    assert_nothing_left()


def test_clients_share_one_coordinator_which_ends_after_the_last(caplog):
    settings = load_settings(write_settings(MISSING_EMULATOR))
    clients = [connect(settings) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        farms = list(pool.map(lambda client: client.__enter__(), clients))
    (tracker,) = {farm.tracker for farm in farms}
    assert "no-such-emulator" in wait_for_state(farms[0], "here", "offline").reason
    for client in clients[:2]:
        client.__exit__(None, None, None)
    assert farms[2].tracker == tracker

    assert not caplog.text
    with connect(load_settings(write_settings(HERE))) as other:
        assert other.settings.devices == settings.devices
    assert "other devices" in caplog.text
    clients[2].__exit__(None, None, None)
    assert_nothing_left()


def test_only_the_keys_that_are_asked_for_are_brought_up():
    settings = load_settings(
        write_settings(*(MISSING_EMULATOR | {"name": k, "key": k} for k in "ab"))
    )
    with connect(settings, ["b"]) as farm:
        assert [device.name for device in farm.devices()] == ["b"]
        with connect(settings):
            assert [device.name for device in farm.devices()] == ["b", "a"]


def test_farms_with_different_homes_do_not_collide(tmp_path, monkeypatch):
    settings = load_settings(write_settings(MISSING_EMULATOR, tracker="127.0.0.1:9190"))
    with connect(settings) as first:
        monkeypatch.setenv("FARM_HOME", str(tmp_path / ("long: 100% " * 12)))
        with connect(settings) as second:
            assert first.tracker != second.tracker


def test_the_coordinator_stays_off_a_devices_own_cores():
    *others, own = sorted(os.sched_getaffinity(0))
    if not others:
        pytest.skip("needs two cores")
    with connect(load_settings(write_settings(HERE | {"cpus": [own]}))) as farm:
        device = wait_for_state(farm, "here", "ready")
        assert (device.cpus, device.threads, device.shares_host_cores) == ((own,), 1, False)
        assert state.read().process().cpu_affinity() == others
        with open_session(farm, "local"):
            server = python_server()
            assert [child.cpu_affinity() for child in server.children()] == [[own]]

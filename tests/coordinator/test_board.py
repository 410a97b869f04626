"""A board: a real sshd, with the aarch64 agent under qemu."""

import json
import os
import shutil

import pytest

from benchmarks.ssh_server import SshServer
from farm.coordinator import state
from farm.coordinator.client import connect
from farm.devices.local import local_class
from farm.rpc import session
from farm.settings import load_settings
from farm.toolchains.elf import check_machine
from tests.support.farms import (
    COLD_BUILD_SECONDS,
    assert_nothing_left,
    emulated_board,
    open_session,
    processes_running,
    wait_for,
    wait_for_log,
    wait_for_state,
    write_settings,
)
from tests.support.tools import require, unavailable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * COLD_BUILD_SECONDS)]


@pytest.fixture
def board(tmp_path):
    server = SshServer(require("sshd"), tmp_path / "board")
    server.start()
    server.entry = {
        "name": "pi; $(x)",
        "via": "ssh",
        "host": "pi",
        "ssh_config": str(server.config),
    }
    yield server
    server.power_off()


def assert_board_is_clean(board):
    wait_for(lambda: not board.processes(), explain=board.processes)
    (agent,) = (board.home / ".cache/tvm-farm").iterdir()
    return agent


def test_up_tune_kill_return_down(cli, board, tune_and_verify, tmp_path):
    name = board.entry["name"]
    write_settings(emulated_board(**board.entry))
    (device,) = json.loads(cli("up", "--detach", "--json", timeout=COLD_BUILD_SECONDS).stdout)[
        "devices"
    ]
    assert (device["state"], device["emulated"]) == ("ready", True), device
    assert tune_and_verify("arm64")["devices"].keys() == {name}

    with connect(load_settings()) as farm:
        target = farm.devices()[0].device_class.target
        processes_running("/agent-", board.processes())[0].kill()
        wait_for_log(f"{name} is offline")
        open_session(farm, "arm64").close()
    cli("down")
    assert_nothing_left()
    assert_board_is_clean(board)

    board.power_off()
    cli("build", tmp_path / "small.onnx", "--key", "arm64", "-o", "out")
    check_machine(tmp_path / "out/model.so", target)


def test_a_probed_board_returns_after_freezing_and_after_a_reboot(board):
    name = board.entry["name"]
    with connect(load_settings(write_settings({**board.entry, "key": "x"}))) as farm:
        device = wait_for_state(farm, name, "ready", COLD_BUILD_SECONDS)
        assert device.device_class.id == local_class().id
        (installed,) = (board.home / ".cache/tvm-farm").glob("agent-*")
        first = installed.stat()

        with open_session(farm, "x") as opened:
            frozen = processes_running("/agent-", board.processes())
            for process in frozen:
                process.suspend()
            with pytest.raises(session.SessionLost) as lost:
                opened.function("runtime.NumThreads")()
        assert not isinstance(lost.value, session.SessionTimeout)
        wait_for_log("frozen")
        wait_for_state(farm, name, "ready")
        assert not set(frozen) & set(board.processes())
        assert (installed.stat().st_ino, installed.stat().st_mtime) == (
            first.st_ino,
            first.st_mtime,
        )

        board.power_off()
        wait_for(lambda: "refused" in (farm.devices()[0].reason or ""), explain=farm.devices)
        shutil.rmtree(board.home / ".cache")
        board.start()
        wait_for_state(farm, name, "ready")

        state.read().process().kill()
    assert_nothing_left()
    assert_board_is_clean(board)


def test_a_server_that_forwards_as_root_is_refused_and_explained(board, tmp_path):
    if os.geteuid() != 0:
        unavailable("needs root, to act as another user")
    # sshd forwards as root, who logs in, and the agent is another user's: as under Dropbear.
    keep_files = "--inh-caps=+dac_override --ambient-caps=+dac_override"
    as_nobody = f"{require('setpriv')} --reuid=65534 {keep_files}"
    target = {"mtriple": local_class().target.mtriple}
    entry = {**board.entry, "key": "x", "emulator": as_nobody, "target": target}
    with connect(load_settings(write_settings(entry))) as farm:
        reason = wait_for_state(farm, entry["name"], "offline", COLD_BUILD_SECONDS).reason
    assert "reached as root" in reason and "Upgrade it to 2025.89" in reason


def test_a_server_that_forwards_no_sockets_is_explained(board, tmp_path):
    board.power_off()
    with (tmp_path / "board/sshd_config").open("a") as config:
        config.write("AllowStreamLocalForwarding no\n")
    board.start()
    with connect(load_settings(write_settings({**board.entry, "key": "x"}))) as farm:
        reason = wait_for_state(farm, board.entry["name"], "offline", COLD_BUILD_SECONDS).reason
    assert "AllowStreamLocalForwarding" in reason


def test_an_unknown_host_key_is_refused_and_explained(cli, board):
    board.known_hosts.write_text("")
    write_settings({**board.entry, "key": "x"})
    assert "check its host key" in cli("doctor", status=1).stdout
    assert board.known_hosts.read_text() == ""

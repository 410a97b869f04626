"""Who gets in. The other user is `nobody`, and the servers are the tests' own."""

import contextlib
import json
import os
import socket
import struct
import subprocess
import urllib.request
from pathlib import Path

import psutil
import pytest

from farm.coordinator import state
from farm.coordinator.client import connect, exposure_warnings
from farm.rpc import access, session, wire
from farm.rpc.access import Listener
from farm.rpc.tracker import request_device
from farm.settings import Address, load_settings
from tests.support.farms import HERE, STRANGER, farm_processes, wait_for, write_settings
from tests.support.tools import require

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

TRACKER_MAGIC = struct.pack("<i", 0x2F271)


def client_of(user, address):
    """A socket belongs to the user who made it."""
    os.seteuid(user)
    try:
        client = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    finally:
        os.seteuid(0)
    client.settimeout(60)
    client.connect(tuple(address))
    return client


def answer(user, address, question):
    with client_of(user, address) as client:
        with contextlib.suppress(ConnectionError):
            client.sendall(question)
        return client.recv(4096)


def is_admitted(listener):
    try:
        listener.accept()[0].close()
    except ConnectionAbortedError:
        return False
    return True


@pytest.mark.parametrize("without", ["_ask_kernel", "_search_tables"])
@pytest.mark.parametrize(
    ("bound", "dialled"), [("127.0.0.1",) * 2, ("::1",) * 2, ("127.0.0.1", "::ffff:127.0.0.1")]
)
def test_a_port_knows_the_user_at_the_other_end(monkeypatch, without, bound, dialled):
    if ":" in dialled and not Path("/proc/net/if_inet6").read_text():
        pytest.skip("this machine has no IPv6")
    monkeypatch.setattr(access, without, lambda *_: None)
    with Listener(Address(bound, 0), {1234}) as listener:
        address = dialled, listener.address.port
        for user, is_welcome in {0: True, 1234: True, STRANGER: False}.items():
            with client_of(user, address):
                assert is_admitted(listener) == is_welcome

        # What a client sent before it closed, or reset, its connection could still be read.
        for linger in (0, 1):
            with client_of(STRANGER, address) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", linger, 0))
                client.sendall(b"work")
            assert not is_admitted(listener)


def listening(kind):
    return [
        each.laddr
        for process in farm_processes()
        for each in process.net_connections(kind)
        if each.status == psutil.CONN_LISTEN or (kind == "unix" and each.laddr)
    ]


def greeting(grant):
    key = f"client:{grant.matchkey}".encode()
    return struct.pack("<ii", wire.MAGIC, len(key)) + key


def test_only_the_owner_and_listed_users_get_in(cli):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fields = {"dashboard": "127.0.0.1:0", "users": ["daemon"], "device_ports": port}
    write_settings(HERE, HERE | {"name": "other"}, **fields)
    status = json.loads(cli("up", "--detach", "--json").stdout)
    ready, offline = sorted(status["devices"], key=lambda each: each["state"], reverse=True)
    assert ready["state"] == "ready" and "Widen `device_ports:`" in offline["reason"]
    page, friend = f"http://{status['dashboard']}/api/status", 1

    with connect(load_settings()) as farm:
        grant = request_device(farm.tracker, "local", timeout=120)
        assert grant.port == port
        ports = listening("tcp")
        assert len(ports) == 3 and {each.ip for each in ports} == {"127.0.0.1"}
        for address in ports:
            assert answer(STRANGER, address, greeting(grant)).startswith(b"HTTP/1.0 403")
        session.connect(grant.host, grant.port, grant.matchkey).close()
        assert json.load(urllib.request.urlopen(page))["devices"]

        assert answer(friend, farm.tracker, TRACKER_MAGIC) == TRACKER_MAGIC
        grant = request_device(farm.tracker, "local", timeout=120)
        assert answer(friend, (grant.host, port), greeting(grant))[:4] == greeting(grant)[:4]
        (web,) = set(ports) - {tuple(farm.tracker), (grant.host, port)}
        assert b" 200 " in answer(friend, web, b"GET /metrics HTTP/1.0\r\nHost: localhost\r\n\r\n")

    (folder,) = {Path(path).parent for path in listening("unix")}
    assert folder.stat().st_mode & 0o077 == 0
    assert state.log_file().read_text().count(f"refused user {STRANGER}") == 3


def test_an_unknown_user_is_named(cli):
    write_settings(HERE, users=["no-such-person"])
    assert "no user 'no-such-person'" in cli("up", "--detach", status=1).stderr


@pytest.mark.slow
def test_an_adb_server_that_farm_did_not_start_is_warned_of(monkeypatch, tmp_path):
    tracker = Address("127.0.0.1", 1)
    with Listener(Address("127.0.0.1", 0)) as guarded:
        monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(guarded.address.port))
        assert exposure_warnings(tracker, None, uses_adb=True) == []
    apart = {"ADB_MDNS": "0", "ADB_EMU": "0", "ADB_USB": "0", "HOME": str(tmp_path)}
    command = [require("adb"), "server", "nodaemon"]
    with subprocess.Popen(command, env=os.environ | apart) as server:
        try:
            (warning,) = wait_for(lambda: exposure_warnings(tracker, None, uses_adb=True))
        finally:
            server.kill()
    assert "adb kill-server" in warning

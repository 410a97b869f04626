"""Both of farm's servers keep their threads on their cores, or give no timing."""

import contextlib
import os
import socket
import struct
import subprocess
import sys

import psutil
import pytest

from farm.agent.runtime import build_agent
from farm.devices.local import local_class
from farm.measure import disturbance
from farm.rpc import session as rpc
from farm.rpc import wire
from farm.rpc.channel import Channel
from farm.settings import Settings
from farm.toolchains import toolchain_for
from tests.support import pins
from tests.support.farms import COLD_BUILD_SECONDS

CPUS = sorted(os.sched_getaffinity(0))[:2]
AGENT = pytest.param("agent", marks=pytest.mark.slow)

pytestmark = [
    pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores"),
    pytest.mark.timeout(2 * COLD_BUILD_SECONDS),
]


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Gives the library of `pins.LOSING`, loaded in a session, and that session's threads."""
    library = pins.compile_library(pins.LOSING, tmp_path / "losing.so")

    def greet(channel, key):  # The gate has the first half of the handshake.
        channel.exchange(wire.Code.INIT_SERVER, wire.sized(wire.PROTOCOL_VERSION) + wire.encode())

    def start(kind, cpus, preload=None):
        program = [sys.executable, "-m", "farm.devices.python_server"]
        if kind == "agent":
            program = [build_agent(toolchain_for(local_class().target, Settings()))]
        environment = dict(os.environ)
        if preload:
            environment["LD_PRELOAD"] = str(pins.compile_library(preload, tmp_path / "preload.so"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [*program, "socket", tmp_path / "work"]
        server = stack.enter_context(psutil.Popen(command, env=environment, **pipes))
        assert server.stdout.readline() == b"alive\n"
        connection = socket.socket(socket.AF_UNIX)
        connection.connect("socket")
        connection.sendall(struct.pack(f"<{2 + len(cpus)}I", len(cpus), len(cpus), *cpus))
        assert connection.recv(1) == b"\1"
        module = stack.enter_context(rpc.RpcSession(connection, timeout=60)).load(library)
        return module, [thread.id for thread in server.children()[0].threads()]

    monkeypatch.setattr(Channel, "greet", greet)
    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize("kind", ["python", AGENT])
def test_lost_pins_are_renewed_and_their_timings_taken_again(serve, kind):
    module, threads = serve(kind, CPUS)
    for thread in threads:
        os.sched_setaffinity(thread, CPUS)
    # A timing is two calls, of which one warms up. The first two timings lose their pin.
    assert len(module.time("lose", [3])) == 1
    assert module.function("calls")() == 6
    assert [os.sched_getaffinity(thread) for thread in threads] == [{cpu} for cpu in CPUS]

    with pytest.raises(rpc.Disturbed, match=f"core {CPUS[0]}.*`cpus`"):
        module.time("lose", [1000])


@pytest.mark.slow
def test_the_agent_wakes_a_halted_core(serve):
    module, (thread,) = serve("agent", CPUS[1:], pins.HALTED)
    assert os.sched_getaffinity(thread) == {CPUS[1]}
    os.sched_setaffinity(thread, CPUS[:1])
    assert len(module.time("lose", [0])) == 1
    assert os.sched_getaffinity(thread) == {CPUS[1]}


@pytest.mark.parametrize("kind", ["python", AGENT])
def test_nothing_is_timed_on_another_core(serve, kind, monkeypatch):
    monkeypatch.setattr(rpc, "TIMING_ATTEMPTS", 1)
    module, _ = serve(kind, CPUS[1:], pins.UNPINNED)
    with pytest.raises(rpc.Disturbed, match=f"ran on core 1000, not on core {CPUS[1]}"):
        module.time("lose", [0])
    assert module.function("calls")() == 0


@pytest.mark.parametrize("kind", ["python", AGENT])
def test_a_timing_beside_a_busy_loop_tells_that_it_waited(serve, kind):
    module, _ = serve(kind, CPUS[:1])
    assert module.session.waiting_share() == 0
    with pins.busy_loops(CPUS[:1]):
        module.time("spin", [], number=10)
    assert module.session.waiting_share() > disturbance.WAITING_SHARE
    assert module.session.waiting_share() == 0

"""Each wait for the coordinator or for a device says what it is for, and ends."""

import signal
import subprocess
import sys

import pytest

from farm.api import doctor, fleet
from farm.coordinator import state
from farm.coordinator.client import connect
from farm.errors import FarmError
from farm.host import waiting
from farm.measure import leases
from farm.settings import load_settings
from tests.support.farms import HERE, open_session, write_settings

HOLD = "from farm.coordinator import link\nwith link.sole_starter():\n print(flush=True)\n input()"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(waiting, "NOTICE_AFTER", 0.5)
    monkeypatch.setattr(waiting, "SHORTEST_LIMIT", 1.0)
    write_settings(HERE)


def test_a_frozen_coordinator_is_named_and_can_be_used_once_it_is_resumed(caplog, monkeypatch):
    monkeypatch.setattr(doctor, "_check_entry", lambda *_: [])
    with connect(load_settings(), keys=()) as farm:
        coordinator = state.read().process()
        coordinator.suspend()
        with waiting.limited_to(1):
            for ask in (lambda: farm.tracker, fleet.status, lambda: connect(load_settings())):
                caplog.clear()
                with pytest.raises(FarmError, match=f"doesn't answer.*-CONT {coordinator.pid}"):
                    ask()
                assert f"coordinator (process {coordinator.pid}, which is susp" in caplog.text
            assert [each.subject for each in doctor.doctor() if not each.ok] == ["coordinator"]
        assert farm.is_silent
        coordinator.resume()
        assert (farm.devices(), farm.is_silent) == ([], False)


def test_a_command_that_is_suspended_while_it_starts_the_coordinator_is_named(caplog):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as starter:
        try:
            starter.stdout.readline()
            starter.send_signal(signal.SIGSTOP)
            with waiting.limited_to(1), pytest.raises(FarmError, match=f"-CONT {starter.pid}"):
                connect(load_settings()).__enter__()
        finally:
            starter.kill()
    assert "the right to start the coordinator" in caplog.text


def test_a_wait_for_a_busy_device_is_mentioned(caplog):
    with (
        connect(load_settings()) as farm,
        open_session(farm, "local"),
        pytest.raises(FarmError, match="here is busy"),
    ):
        leases.lease(farm, "local", farm.devices()[0].device_class.id, 1, wait=5).__enter__()
    assert "Waiting up to 5 s for a device of the key 'local' (here is busy)" in caplog.text

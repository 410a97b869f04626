"""Real processes fail. Each run ends in a right model or a clear error, and loses nothing."""

import contextlib
import functools
import json
import os
import random
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time

import psutil
import pytest

from farm.api import tuning as api
from farm.api.benching import bench
from farm.api.tuning import tune
from farm.builds.builder import LibraryBuilder
from farm.builds.timeouts import Timeouts
from farm.coordinator import state
from farm.errors import FarmError
from farm.host import paths, waiting
from farm.measure import monitor
from farm.measure.runner import LoadedKernel
from farm.rpc.channel import Channel
from farm.rpc.vm import RemoteModel
from farm.store.database import open_store
from tests.support import farms
from tests.support.pins import unpinned_library
from tests.support.processes_of_run import assert_none_left, until
from tests.support.stock_server import stock_server
from tests.support.tuning import (
    HERE,
    LAB,
    assert_unharmed,
    before_call,
    running_farm,
    send,
    stored_trials,
    write_settings,
)

pytestmark = pytest.mark.slow

SERVER, BUILD_WORKERS = "farm.devices.python_server", "farm.builds import worker"


def start(model, *options):
    command = [sys.executable, "-m", "farm", "tune", model, "--json", *map(str, options)]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=farms.allow_ctrl_c,
    )


def committed():
    """The ids of the trials in the database, as another process sees them."""
    address = f"file:{paths.database()}?mode=ro"
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(address, uri=True)) as db,
    ):
        return {row[0] for row in db.execute("SELECT id FROM trials")}
    return set()


def assert_recovers(cli, model, known):
    (result,) = json.loads(cli("tune", model, "--trials", 2, "--json").stdout)["results"]
    assert result["status"] == "done" and result["max_error"] <= 1e-4
    assert committed() >= known
    assert not [trial for trial in stored_trials(model) if trial.error]
    cli("db", "check")
    assert_none_left()


def test_a_device_is_killed_and_later_frozen_in_the_middle_of_a_kernel(model, monkeypatch):
    faults = {5: lambda: send(SERVER), 14: lambda: send(SERVER, signal.SIGSTOP)}
    pending = before_call(monkeypatch, LoadedKernel, "time", faults)
    monkeypatch.setattr(api, "Timeouts", functools.partial(Timeouts, answer=6))
    write_settings(HERE)
    assert_unharmed(tune(model, trials=14), model, 14)
    assert not pending
    assert_none_left()


def test_a_device_is_cut_off_in_the_middle_of_an_upload(model, monkeypatch):
    sent, uploads = Channel._send, []

    def cutting(channel, data):
        if data.startswith(b"\x7fELF"):
            uploads.append(data)
            if len(uploads) == 4 or (
                b"__tvm_ffi__library_bin" in data and uploads.count(data) == 1
            ):
                sent(channel, data[: len(data) // 2])
                channel._socket.shutdown(socket.SHUT_RDWR)
        sent(channel, data)

    monkeypatch.setattr(Channel, "_send", cutting)
    write_settings(HERE)
    assert_unharmed(tune(model, trials=8), model, 8)
    assert uploads.count(uploads[3]) > 1 and uploads.count(uploads[-2]) > 1
    assert_none_left()


def test_all_devices_go_and_come_back_and_go_for_good(model, monkeypatch):
    with running_farm(LAB) as farm, contextlib.ExitStack() as servers:
        groups = []

        def plug_in():
            groups.append(servers.enter_context(stock_server("lab", farm.tracker[1]))[1])

        def unplug():
            os.killpg(groups.pop(), signal.SIGKILL)

        def watch(progress):
            if progress.phase == "waiting for a device" and not groups:
                plug_in()

        with monkeypatch.context() as patch:
            pending = before_call(patch, LoadedKernel, "time", {6: unplug})
            assert_unharmed(tune(model, trials=8, on_progress=watch), model, 8)
            assert not pending

        known = committed()
        before_call(monkeypatch, LoadedKernel, "time", {6: unplug})
        (result,) = tune(model, trials=50, wait=4)
        assert result.status == "failed"
        assert "no device of the key 'lab'" in result.error and "lab is offline" in result.error
        assert len(committed() - known) == result.trials > 0


def test_the_coordinator_and_its_tracker_are_killed(model, monkeypatch):
    pending = before_call(
        monkeypatch, LoadedKernel, "time", {6: lambda: state.read().process().kill()}
    )
    write_settings(HERE)
    assert_unharmed(tune(model, trials=10), model, 10)
    assert not pending
    assert_none_left()


def test_a_frozen_coordinator_is_named_and_gets_the_plain_wait(model, monkeypatch):
    notes = []

    def freeze():
        until(lambda: farm.devices()[0].state == "busy")
        time.sleep(2 * monitor.INTERVAL)  # So that the run has last seen its device busy.
        state.read().process().suspend()

    with running_farm(HERE) as farm:
        before_call(monkeypatch, LoadedKernel, "time", {6: freeze})
        try:
            (result,) = tune(model, trials=50, wait=4, on_progress=lambda p: notes.append(p.note))
        finally:
            state.read().process().resume()
    assert "which is suspended) doesn't answer after 4 s" in result.error
    assert "is busy" not in "".join(filter(None, notes))
    assert not [trial for trial in stored_trials(model) if trial.error]


def test_a_run_outlasts_a_coordinator_that_is_frozen_for_a_while(model, monkeypatch):
    def freeze():
        state.read().process().suspend()
        threading.Timer(6, state.read().process().resume).start()

    pending = before_call(monkeypatch, LoadedKernel, "time", {6: freeze})
    monkeypatch.setattr(api, "Timeouts", functools.partial(Timeouts, answer=4))
    write_settings(HERE)
    assert_unharmed(tune(model, trials=8), model, 8)
    assert not pending
    assert_none_left()


def test_a_bench_does_not_blame_the_model_for_a_frozen_coordinator(model, monkeypatch):
    with running_farm(HERE), waiting.limited_to(0):
        before_call(monkeypatch, RemoteModel, "time", {1: state.read().process().suspend})
        try:
            with pytest.raises(FarmError, match=r"^The coordinator .* doesn't answer"):
                bench(model, runs=5)
        finally:
            state.read().process().resume()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_device_that_never_keeps_its_pin_gives_no_timing(model, tmp_path, monkeypatch):
    cpu = min(os.sched_getaffinity(0))
    monkeypatch.setenv("LD_PRELOAD", str(unpinned_library(tmp_path)))
    with running_farm(HERE | {"cpus": [cpu]}):
        with pytest.raises(FarmError, match=r"^the device's threads did not stay on their cores"):
            bench(model, runs=5)
        (result,) = tune(model, trials=5, wait=3)
    assert "here: the device's threads did not stay on their cores" in result.error
    assert not committed()


def test_the_build_workers_are_killed(model, monkeypatch):
    pending = before_call(monkeypatch, LibraryBuilder, "link", {4: lambda: send(BUILD_WORKERS)})
    write_settings(HERE)
    assert_unharmed(tune(model, trials=10), model, 10)
    assert not pending
    assert_none_left()


def test_the_command_is_killed_at_random_moments(cli, model):
    write_settings(HERE)
    draw, known = random.Random(4), set()
    for waits_for_a_trial in (False, True, True):
        with start(model, "--trials", 1000) as process:
            until(lambda: not waits_for_a_trial or committed() - known)  # noqa: B023
            time.sleep(draw.uniform(0, 1 if waits_for_a_trial else 4))
            seen = committed()
            process.kill()
        assert seen >= known
        known = seen
        assert_none_left()
    assert_recovers(cli, model, known)


def test_ctrl_c_ends_the_run_even_with_a_frozen_device(cli, model):
    write_settings(HERE)
    with start(model, "--trials", 1000) as process:
        known = until(committed)
        frozen = send(SERVER, signal.SIGSTOP)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    for server in frozen:
        with contextlib.suppress(psutil.NoSuchProcess):
            server.resume()
    assert process.returncode == 130 and "Traceback" not in errors
    assert committed() >= known
    with open_store() as store:
        assert store.run(stored_trials(model)[0].run_id).status == "interrupted"
    assert_none_left()


def test_the_disk_fills_up(cli, model):
    write_settings(HERE)
    with start(model, "--trials", 1000) as process:
        known = until(committed)
        # No file may grow past the database's log: SQLite sees what it would on a full disk.
        limit = paths.database().with_name("farm.db-wal").stat().st_size
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        output, errors = process.communicate(timeout=300)
    assert process.returncode == 1 and "Traceback" not in errors
    assert "disk" in errors.splitlines()[-1]
    assert json.loads(output)["results"][0]["trials"] == len(committed())
    assert_recovers(cli, model, known)


def test_four_runs_share_the_farm_and_the_database(cli, model):
    write_settings(HERE)
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(start(model, "--trials", 6, "--seed", n)) for n in range(4)]
        outputs = [run.communicate(timeout=600) for run in runs]
    assert [run.returncode for run in runs] == [0] * 4, outputs
    results = [json.loads(output)["results"][0] for output, _ in outputs]
    assert all(result["max_error"] <= 1e-4 for result in results)
    searched = [trial.run_id for trial in stored_trials(model) if not trial.final]
    assert sorted(searched) == sorted(6 * [result["run_id"] for result in results])
    cli("db", "check")
    assert_none_left()

"""The search on simulated devices, behind the real coordinator and tracker."""

import collections
import dataclasses
import math
import time

import pytest

from benchmarks import searches
from benchmarks.simulated import SimulatedBuilder, SimulatedDevice, entry
from farm.builds.timeouts import Timeouts
from farm.frontend.loading import load_model
from farm.host.background import spawn
from farm.records import Outcome
from farm.rpc import session, tracker
from farm.tuning.logbook import Logbook
from tests.support.processes_of_run import until
from tests.support.tuning import running_farm

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def network(tmp_path):
    return load_model(searches.small_network(tmp_path))


@pytest.fixture
def recorded(monkeypatch):
    """The trials so far."""
    trials, record = [], Logbook.record

    def noting(logbook, trial):
        trials.append(record(logbook, trial))
        return trial

    monkeypatch.setattr(Logbook, "record", noting)
    return trials


def join(farm, count, delay=0.2):
    known = sum(device.is_working for device in farm.devices())
    devices = [SimulatedDevice(farm.tracker, delay) for _ in range(count)]
    until(lambda: sum(device.is_working for device in farm.devices()) == known + count)
    return devices


def test_every_device_works_also_one_that_joins_later(network, recorded):
    with running_farm(entry("sim")) as farm:
        devices = join(farm, 3)

        def enough(progress):
            if progress.trials and len(devices) == 3:
                devices.append(SimulatedDevice(farm.tracker, 0.2))
            return len({trial.device for trial in recorded}) == 4

        trials = searches.search(farm, network, SimulatedBuilder, enough)
    assert {trial.device for trial in trials} == {"sim", "sim-2", "sim-3", "sim-4"}
    assert len({(trial.task_id, trial.config) for trial in trials}) == len(trials)


def test_classes_under_one_key_never_share_timings(network, recorded):
    with running_farm(entry("old"), entry("new", mcpu="znver3")) as farm:
        join(farm, 2)

        def enough(_):
            counts = collections.Counter(trial.device for trial in recorded)
            return min(counts["old"], counts["new"]) >= 4

        trials = searches.search(farm, network, SimulatedBuilder, enough)
    runs = {(trial.device, trial.scope.device_class, trial.run_id) for trial in trials}
    assert [len(set(column)) for column in zip(*runs, strict=True)] == [2, 2, 2] and len(runs) == 2


def test_a_failing_device_is_quarantined_and_no_config_is_blamed(network):
    with running_farm(entry("sim")) as farm:
        join(farm, 1)
        join(farm, 1)[0].broken = True

        def enough(progress):
            return progress.trials and farm.devices()[1].state == "quarantined"

        trials = searches.search(farm, network, SimulatedBuilder, enough)
    assert {(trial.device, trial.outcome) for trial in trials} == {("sim", Outcome.OK)}


def test_disturbed_timings_are_taken_again_and_no_config_is_blamed(network):
    with running_farm(entry("sim")) as farm:
        (device,) = join(farm, 1, delay=0)
        device.misses = 0
        disturbances = [session.TIMING_ATTEMPTS + 1]  # More than one session takes again.

        def enough(progress):
            if progress.trials and disturbances:
                device.misses = disturbances.pop()
            return not disturbances and not device.misses

        trials = searches.search(farm, network, SimulatedBuilder, enough)
    assert {trial.outcome for trial in trials} == {Outcome.OK}


def test_a_device_that_never_keeps_its_pins_is_left_to_the_others(network):
    with running_farm(entry("sim")) as farm:
        join(farm, 1)
        join(farm, 1)[0].misses = math.inf
        reasons = []

        def enough(progress):
            reasons.extend(d.reason for d in farm.devices() if d.state == "quarantined")
            return progress.trials and reasons

        trials = searches.search(farm, network, SimulatedBuilder, enough)
    assert {(trial.device, trial.outcome) for trial in trials} == {("sim", Outcome.OK)}
    assert "ran on core 0, not on core 7" in reasons[0]


def test_another_user_gets_the_only_device_during_a_run(network):
    def borrow():
        grant = tracker.request_device(farm.tracker, "simulated", timeout=120)
        with session.connect(grant.host, grant.port, grant.matchkey) as opened:
            return opened.function("runtime.NumThreads")()

    borrowed, counts = [], []

    def enough(progress):
        if progress.trials and not borrowed:
            borrowed.append(spawn(borrow))
        if borrowed and borrowed[0].done():
            counts.append(progress.trials)
        return len(set(counts)) > 2  # The run has gone on.

    with running_farm(entry("sim")) as farm:
        join(farm, 1)
        searches.search(farm, network, SimulatedBuilder, enough, timeouts=Timeouts(lease=2))
    assert borrowed[0].result() == 1


def test_what_was_timed_before_the_heat_was_seen_is_timed_again(network, recorded, monkeypatch):
    hot_at = []

    def enough(progress):
        if progress.trials and not hot_at:
            hot_at.append(time.time())
            hot_at.append(recorded[-1])
        timings = collections.Counter((trial.task_id, trial.config) for trial in recorded)
        return bool(hot_at) and timings[hot_at[1].task_id, hot_at[1].config] == 2

    with running_farm(entry("sim")) as farm:
        join(farm, 1)
        cool = farm.devices

        def devices():
            heat = hot_at[0] if hot_at else None
            return [dataclasses.replace(device, throttled_at=heat) for device in cool()]

        monkeypatch.setattr(farm, "devices", devices)
        trials = searches.search(farm, network, SimulatedBuilder, enough)
    again = [t for t in trials if (t.task_id, t.config) == (hot_at[1].task_id, hot_at[1].config)]
    assert again[0].created < hot_at[0] < again[1].created

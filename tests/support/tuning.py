"""What the tests of tuning runs share."""

import contextlib
import itertools
import json
import os
import signal
from pathlib import Path

import psutil

from farm.coordinator.client import connect
from farm.frontend import lowering
from farm.frontend.loading import load_model
from farm.host import install
from farm.records import Outcome, Scope
from farm.settings import load_settings
from farm.store.database import open_store
from tests.support.processes_of_run import assert_none_left, started_here

HERE = {"name": "here", "key": "local", "via": "local", "threads": 1}
LAB = {
    "name": "lab",
    "key": "lab",
    "via": "external",
    "threads": 1,
    "target": {"mtriple": f"{os.uname().machine}-unknown-linux-gnu"},
}


def write_settings(*devices):
    Path("devices.yaml").write_text(json.dumps({"devices": devices}))


@contextlib.contextmanager
def running_farm(*devices):
    write_settings(*devices)
    with connect(load_settings(None)) as farm:
        yield farm
    assert_none_left()


def stored_trials(model):
    task_ids = lowering.lower(load_model(str(model))).kernels
    with open_store() as store:
        scopes = [Scope(each.id, 1, install.check_install()) for each in store.classes()]
        return [trial for scope in scopes for trial in store.trials(scope, task_ids)]


def assert_unharmed(results, model, trials):
    """The model is right, every trial is stored, and no config is blamed."""
    (result,) = results
    assert (result.status, result.error, result.trials) == ("done", None, trials)
    assert result.max_error <= 1e-4
    stored = stored_trials(model)
    assert sum(not trial.final for trial in stored) == trials
    assert {trial.outcome for trial in stored} == {Outcome.OK}


def before_call(monkeypatch, owner, method, actions):
    """Runs actions[n] before the nth call of a method. Gives those that have not run yet."""
    original, count, remaining = getattr(owner, method), itertools.count(1), dict(actions)

    def wrapper(*arguments, **options):
        if action := remaining.pop(next(count), None):
            action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, wrapper)
    return remaining


def send(command_part, number=signal.SIGKILL):
    """Signals this test's own processes whose command has an argument with that in it."""
    found = []
    for process in started_here():
        with contextlib.suppress(psutil.Error):
            if any(command_part in argument for argument in process.cmdline()):
                found.append(process)
    assert found, command_part
    for process in found:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return found

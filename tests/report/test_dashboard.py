import contextlib
import http.client
import json
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from farm.api.results import results
from farm.records import Run
from tests.support import farms
from tests.support.dashboard import live_state, serving
from tests.support.records import HOSTILE, NET, SCOPE, add_run

PATHS = ["/", "/parts/live", "/parts/results", "/api/status", "/api/report", "/metrics"]


@pytest.fixture
def live():
    return live_state(HOSTILE)


@pytest.fixture
def ask(live):
    def request(path, method="GET", **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
            link.request(method, path, headers=headers)
            response = link.getresponse()
            return response.status, response.read().decode()

    with serving(live) as port:
        yield request


def test_json_follows_the_database(ask, store):
    assert json.loads(ask("/api/status")[1]) == live_state(HOSTILE)
    assert json.loads(ask("/api/report")[1])["results"] == []
    add_run(store)
    assert json.loads(ask("/api/report")[1])["results"][0]["latency_ms"] == 10.0


def test_prometheus_can_read_the_metrics(ask, store):
    add_run(store, model=replace(NET, name=HOSTILE + "\n"))
    families = text_string_to_metric_families(ask("/metrics")[1])
    samples = [sample for family in families for sample in family.samples if sample.value]
    found = {sample.name: sample for sample in samples}
    assert found["farm_device_state"].labels == {"device": HOSTILE, "key": "rpi5", "state": "ready"}
    assert found["farm_model_latency_seconds"].labels["model"] == HOSTILE + "\n"
    expected = {
        "farm_model_latency_seconds": 0.01,
        "farm_trials_total": 5,
        "farm_trial_failures_total": 1,
        "farm_jobs_running": 1,
        "farm_device_temperature_celsius": 48.5,
    }
    assert {name: found[name].value for name in expected} == expected


@pytest.mark.parametrize("path", PATHS)
def test_it_answers_only_to_its_own_names_and_only_reads(ask, path):
    for host in "localhost:9180", "[::1]:9180", "FARM.test":
        assert ask(path, Host=host)[0] == 200
    for host in "elsewhere.test", "localhost.elsewhere.test", "127.0.0.1.elsewhere.test:9180":
        status, body = ask(path, Host=host)
        assert status == 403 and "rpi5" not in body
    assert {ask(path, method)[0] for method in ("POST", "PUT", "DELETE")} == {405}


def test_names_are_escaped_in_the_page(ask, store):
    add_run(store, model=replace(NET, name=HOSTILE), device=HOSTILE, error=HOSTILE)
    for path in PATHS[:3]:
        page = ask(path)[1]
        assert "&lt;img src=x" in page and "<img src=x" not in page


def test_a_suspended_run_is_not_called_running(ask, live, store):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as tune:
        store.add(Run(NET, "rpi5", SCOPE, "0.1.0", {}))
        store.db.rows("UPDATE runs SET pid = ?", tune.pid)
        assert "<b>running</b>" in ask("/parts/results")[1]
        try:
            tune.send_signal(signal.SIGSTOP)
            farms.wait_for(lambda: results().results[0].status == "suspended")
            page = ask("/parts/results")[1]
        finally:
            tune.kill()
    assert "<b>suspended</b>" in page and "run suspended" in page and "running" not in page
    live["jobs"][0]["state"] = "suspended"
    assert 'farm_jobs_running{key="rpi5"} 0.0' in ask("/metrics")[1]


@pytest.mark.parametrize(
    ("holder", "work"), [(1, ": searching"), (2, "by process 2"), (None, "other than farm")]
)
def test_a_busy_device_is_shown_with_whoever_leased_it(ask, live, holder, work):
    live["devices"][0] |= {"state": "busy", "device_class": "pi-1", "holder": holder}
    assert work in ask("/parts/live")[1].partition("Jobs")[0]

import csv
import io
import json
from datetime import date

import pytest

from farm import paths
from farm.api.records import export_records, import_records
from farm.api.results import accept_regressions, results
from farm.nightly.results import NightResult
from farm.report import metrics
from tests.support.records import add_night


@pytest.fixture
def slowed(store):
    """29% slower since the second night."""
    add_night(store, 10.0, 0)
    add_night(store, 12.9, 1, 10.0, ("TVM (0.27 to 0.28)",))
    add_night(store, 12.7, 2)
    add_night(store, 12.9, 3)


def states(**filters):
    return [found.state for found in results(**filters).regressions]


def test_a_regression_stays_open_while_the_model_is_slow(cli, slowed):
    report = results()
    (result,) = report.results
    assert result.regression is None and result.open_regression.latency_ms == 12.9
    text = " ".join(cli("report").stdout.split())
    assert "Regression since 2026-03-02 (pi-1, 4 threads): 29% slower" in text
    assert "farm accept net --key rpi5" in text
    lines = metrics.render({"devices": [], "jobs": []}, report).decode().splitlines()
    values = {line.partition("{")[0]: line.split()[-1] for line in lines}
    assert (values["farm_model_regressed"], values["farm_model_regression_open"]) == ("0.0", "1.0")
    night = NightResult("2026-03-05", (), open_regressions=report.open_regressions)
    assert night.exit_status == 0 and "Still slow since 2026-03-02, net" in night.summary()


def test_it_closes_when_the_same_device_is_fast_again(store, slowed):
    add_night(store, 10.6, 4)
    add_night(store, 9.0, 5, device="a faster pi")
    assert states() == ["open"]
    add_night(store, 10.4, 6)
    assert states() == ["fast again"] and results().results[0].open_regression is None
    assert states(until=date(2026, 3, 5)) == ["open"]


def test_the_user_can_accept_it(cli, store, slowed):
    listed = csv.DictReader(io.StringIO(cli("report", "--regressions", "--csv", status=3).stdout))
    assert [(row["device_class"], row["changes"]) for row in listed] == [
        ("pi-1", "TVM (0.27 to 0.28)")
    ]
    (accepted,) = json.loads(cli("accept", "NET", "--json").stdout)["accepted"]
    assert accepted["baseline_ms"] == 10.0
    assert "[accepted on" in " ".join(cli("report", "--regressions").stdout.split())
    assert accept_regressions("net") == []
    assert states(until=date(2026, 3, 5)) == ["open"]
    add_night(store, 20.0, 4, 12.9)
    assert states() == ["open", "accepted"]


def test_an_acceptance_travels_with_an_export(slowed, tmp_path, monkeypatch):
    export_records(tmp_path / "before")
    accept_regressions("net")
    export_records(tmp_path / "after")
    for order in ("before", "after"), ("after", "before"):
        monkeypatch.setenv("FARM_HOME", str(paths.home() / order[0]))
        import_records([tmp_path / name for name in order])
        assert states() == ["accepted"]

import csv
import io
import json
from datetime import date
from pathlib import Path

import pytest

from farm.api.records import export_records, import_records
from farm.api.results import accept_regressions, results
from farm.host import paths
from farm.nightly.results import NightResult
from farm.report import metrics, words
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


@pytest.mark.parametrize("flags", [(), ("--since", "2026-03-04"), ("--since", "2026-03-05")])
def test_open_regressions_give_the_first_date_the_whole_slowdown_and_each_cause(cli, store, flags):
    add_night(store, 10.0, 0)
    add_night(store, 15.0, 1, 10.0, ("TVM (0.27 to 0.28)",))
    add_night(store, 15.0, 2)
    add_night(store, 16.5, 3, 15.0)
    add_night(store, 16.5, 4)
    cli("report", "--html", "page.html", *flags)
    page = Path("page.html").read_text()
    assert "▲ 65% slower since 2026-03-02" in page
    for text in page, cli("report", *flags).stdout, cli("report", "--csv", *flags).stdout:
        assert (
            "65% slower than on earlier nights (10.0 ms to 16.5 ms), in 2 steps. "
            "On 2026-03-02, 50% slower. What changed with it: TVM (0.27 to 0.28). "
            "On 2026-03-04, 10% slower. Nothing else"
        ) in " ".join(text.split())
    cli("report", "--regressions", *flags, status=3)


def test_since_leaves_out_an_earlier_regression_that_has_ended(store, slowed):
    add_night(store, 10.0, 4, disturbed=True)
    assert states(since=date(2026, 3, 4)) == ["open"]
    add_night(store, 10.0, 5)
    assert states(since=date(2026, 3, 4)) == []


def test_the_whole_slowdown_is_of_one_device(store, slowed):
    add_night(store, 9.0, 4, 8.0, device="a faster pi")
    whole = words.whole(results().results[0].open_regressions)
    assert (whole.baseline_ms, whole.latency_ms) == (10.0, 12.9)

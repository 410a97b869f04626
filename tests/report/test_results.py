import csv
import io
import json
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from itertools import permutations

import pytest
from rich.console import Console, Group

from farm.api.results import results
from farm.errors import InputError
from farm.nightly.judging import judge
from farm.records import Night, Run
from farm.report import curves, spreadsheet, terminal
from farm.report.gathering import gather
from farm.report.series import Filter
from tests.support.records import DAY, HOSTILE, MARCH, NET, PI, SCOPE, add_run, config

PHONE = replace(PI, id="phone-1", description="Cortex-X3")


def day(number):
    return datetime.fromtimestamp(MARCH + number * DAY).date()


def shown(report):
    console = Console(width=80, file=io.StringIO())
    console.print(Group(*terminal.render(report)))
    return console.file.getvalue()


def test_an_empty_database_says_what_to_run(cli):
    assert "farm tune" in cli("report").stdout
    assert json.loads(cli("report", "--json").stdout)["results"] == []


def test_the_json_has_the_latest_latency_and_all_stored_trials(cli, store):
    add_run(store, 10.0)
    add_run(store, 9.0, day=1, device="other pi")
    document = json.loads(cli("report", "--json").stdout)
    (result,) = document["results"]
    expected = {
        "model": "net",
        "key": "rpi5",
        "device_class": "pi-1",
        "status": "done",
        "tasks": 2,
        "tuned_tasks": 2,
        "searched_tasks": 1,
        "trials": 10,
        "latency_ms": 9.0,
        "default_latency_ms": 20.0,
        "previous_latency_ms": 10.0,
        "max_error": 1e-6,
        "devices": {"other pi": 5, "pi": 5},
        "checked": True,
    }
    assert {name: result[name] for name in expected} == expected
    devices = [
        (d["name"], d["trials"], d["failures"], d["temperature"]) for d in document["devices"]
    ]
    assert devices == [("other pi", 5, {"crashed": 1}, 49.0), ("pi", 5, {"crashed": 1}, 50.0)]


def test_a_named_model_lists_its_tasks_by_share_of_time(store):
    add_run(store)
    (result,) = results("models/Net.onnx").results
    big, small = result.task_results
    assert (big.latency_ms, big.count, big.config) == (4.0, 2, str(config(4)))
    assert (big.share, small.share) == pytest.approx((0.8, 0.2))
    assert big.gflops == pytest.approx(2 * 500 * 64 * 32 / 0.004 / 1e9)
    assert (big.trials, big.failures) == (4, {"crashed": 1})


def test_classes_threads_and_namesakes_are_kept_apart(store):
    add_run(store, 1.0)
    add_run(store, 2.0, of=PHONE)
    add_run(store, 3.0, of=replace(PI, threads=1))
    add_run(store, 4.0, model=replace(NET, digest="b" * 64))
    report = results()
    assert sorted(result.latency_ms for result in report.results) == [1.0, 2.0, 3.0, 4.0]
    assert all(label in shown(report) for label in ("rpi5/1", "rpi5/2", "#aaaaaa", "#bbbbbb"))


def test_a_nightly_job_stays_one_result_when_its_model_is_retrained(store):
    for number, digest in enumerate("ab"):
        run = add_run(store, 10.0 + number, number, replace(NET, digest=digest))
        store.add_night(Night(run.id, "net.onnx", 10.0 + number))
    (result,) = results().results
    assert (result.digest, result.latency_ms, result.previous_latency_ms) == ("b", 11.0, 10.0)


def test_filters_by_key_and_date(store):
    for number in range(3):
        add_run(store, 10.0 + number, number)
    add_run(store, of=PHONE, key="android")
    assert [result.key for result in results(key="android").results] == ["android"]
    (result,) = results(since=day(1), until=day(1)).results
    assert (result.latency_ms, result.trials) == (11.0, 5)
    assert results("net", since=day(9)).results == ()


@pytest.mark.parametrize(
    ("filters", "complaint"),
    [
        ({"model": "resnet"}, "one of: 'net'"),
        ({"key": "rpi4"}, "one of: 'rpi5'"),
        ({"since": day(2), "until": day(1)}, "is after"),
    ],
)
def test_a_mistaken_filter_is_explained(store, filters, complaint):
    add_run(store)
    with pytest.raises(InputError, match=complaint):
        results(**filters)


def test_a_regression_is_shown_until_the_next_night(store):
    add_run(store, 10.0)
    first, second = add_run(store, 13.0, 1), add_run(store, 12.0, 1.01)
    store.add_night(Night(first.id, "net", 12.0, 10.0, second.id, True, ("TVM (0.27 to 0.28)",)))
    text = " ".join(shown(results()).split())
    assert "+20.0%" in text
    assert "20% slower than on earlier nights (10.0 ms to 12.0 ms)" in text
    assert "What changed with it: TVM (0.27 to 0.28)." in text
    add_run(store, 12.0, 2)
    assert results().results[0].regression is None


@pytest.mark.parametrize("latencies", list(permutations([12.0, 13.0, 14.0])))
def test_a_night_shows_its_best_timing_once_whenever_that_was_taken(store, latencies):
    for number in range(5):
        judge(store, "net", add_run(store, 10.0, number), [])
    first, *later = (add_run(store, ms, 5 + n / 100) for n, ms in enumerate(latencies))
    judge(store, "net", first, [run.id for run in later])

    gathered = gather(store, Filter())
    (result,), (series,) = gathered.report.results, gathered.series
    assert (result.latency_ms, result.previous_latency_ms) == (12.0, 10.0)
    assert result.regression.latency_ms == 12.0
    curve = curves.history_curve(series, gathered.regressions)
    assert (curve["y"], curve["regressions"]["y"]) == ([10.0] * 5 + [12.0], [12.0])

    add_run(store, 12.5, 6)
    assert results().results[0].previous_latency_ms == 12.0


def test_a_failed_run_keeps_the_earlier_latency_and_gives_its_reason(store):
    add_run(store)
    add_run(store, day=1, error="no device is left")
    (result,) = results().results
    assert (result.status, result.latency_ms) == ("failed", 10.0)
    assert "no device is left" in shown(results())


def test_a_run_whose_process_died_counts_as_interrupted(store):
    store.start_run(Run(NET, "rpi5", SCOPE, "0.1.0", {}))
    assert results().results[0].status == "running"
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    store.db.rows("UPDATE runs SET pid = ?", ended.pid)
    assert results().results[0].status == "interrupted"


def test_long_names_fit_80_columns_and_cut_no_figure(store):
    model = replace(NET, name="segformer_b2_cityscapes_1024x1024_fp32_simplified_v12")
    add_run(store, 12345.6, model=model, of=replace(PI, emulated=True), key="android-flagships")
    text = shown(results(model.name))
    assert max(map(len, text.splitlines())) <= 80
    assert "12346" in text and "emulated" in text and "…" not in text


def test_names_stay_text_in_the_terminal_and_in_csv(store):
    model, of = replace(NET, name=HOSTILE), replace(PI, description=HOSTILE)
    add_run(store, model=model, of=of, device=HOSTILE, error=HOSTILE)
    report = results(HOSTILE)
    assert "[/bold]" in shown(report) and "\x1b" not in shown(report)
    for text in spreadsheet.results_csv(report.results), spreadsheet.tasks_csv(report.results):
        row = next(csv.DictReader(io.StringIO(text)))
        assert row["model"] == "'" + HOSTILE.replace("\x1b", "\\x1b")


def test_csv_has_a_row_per_result_or_per_task(cli, store):
    add_run(store)
    rows = list(csv.DictReader(io.StringIO(cli("report", "--csv").stdout)))
    assert [(row["model"], row["latency_ms"]) for row in rows] == [("net", "10.0")]
    rows = list(csv.DictReader(io.StringIO(cli("report", "net", "--csv").stdout)))
    assert [(row["latency_ms"], row["crashed"]) for row in rows] == [("4.0", "1"), ("2.0", "0")]


def test_a_report_imports_nothing_heavy(store):
    add_run(store)
    command = [sys.executable, "-X", "importtime", "-m", "farm", "report", "net"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert not loaded & {"tvm", "onnx", "numpy", "xgboost", "jinja2", "tornado", "bokeh"}


def test_the_tuning_curve_counts_only_time_spent_in_runs(store):
    add_run(store, 10.0)
    add_run(store, 9.0, day=1)
    (series,) = gather(store, Filter()).series
    assert curves.tuning_curve(store, series) == {
        "kernels": {"x": [5, 20, 25, 120], "y": [18, 14, 8, 8]},
        "model": {"x": [55, 115], "y": [10, 9]},
    }

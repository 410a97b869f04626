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
from farm.records import Incident, IncidentKind, Night, Run, RunStatus
from farm.report import curves, spreadsheet, terminal, words
from farm.report.gathering import gather
from farm.report.series import Filter
from tests.support.records import (
    BIG,
    DAY,
    HOSTILE,
    MARCH,
    NET,
    PI,
    SCOPE,
    SMALL,
    add_int8_run,
    add_run,
    config,
    name_layers,
    selection,
    trial,
)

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
        store.add(Night(run.id, "net.onnx", 10.0 + number))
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


def test_the_regression_field_is_of_the_latest_night_alone(store):
    add_run(store, 10.0)
    first, second = add_run(store, 13.0, 1), add_run(store, 12.0, 1.01)
    store.add(Night(first.id, "net", 12.0, 10.0, second.id, True, ("TVM (0.27 to 0.28)",)))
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
    curve = curves.history_curve(series, gathered.report.regressions)
    assert (curve["y"], curve["regressions"]["y"]) == ([10.0] * 5 + [12.0], [12.0])

    add_run(store, 12.5, 6)
    assert results().results[0].previous_latency_ms == 12.0


def test_a_failed_run_keeps_the_earlier_latency_and_gives_its_reason(store):
    add_run(store)
    add_run(store, day=1, error="no device is left")
    (result,) = results().results
    assert (result.status, result.latency_ms) == ("failed", 10.0)
    assert "no device is left" in " ".join(shown(results()).split())


def test_a_run_whose_process_died_counts_as_interrupted(store):
    store.add(Run(NET, "rpi5", SCOPE, "0.1.0", {}))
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


def test_the_tuning_curve_has_the_whole_models_gain_and_only_time_spent_in_runs(store):
    add_run(store, 10.0)
    add_run(store, 18.0, day=1, default_latency_ms=40.0)  # in a slow spell
    (series,) = gather(store, Filter()).series
    assert curves.tuning_curve(series) == {"x": [0, 60, 120], "y": [100, 50, 45]}


def test_every_call_names_its_nodes(cli, store):
    add_run(store)
    name_layers(store)
    (result,) = json.loads(cli("report", "net", "--json").stdout)["results"]
    big, small = result["task_results"]
    assert big["calls"] == [
        {"position": 0, "nodes": ["stem", "relu"]},
        {"position": 2, "nodes": ["block"]},
    ]
    assert (small["nodes"], big["precision"], big["peak_share"]) == (["head"], "float32", 0.5)
    rows = csv.DictReader(io.StringIO(spreadsheet.tasks_csv(results("net").results)))
    assert [row["nodes"] for row in rows] == ["stem + relu; block", "head"]
    assert all(text in shown(results("net")) for text in ("stem + relu", "block", "stride"))


def test_equal_labels_are_told_apart():
    assert words.told_apart(["conv", "pool", "conv"]) == ["conv #1", "pool", "conv #2"]


def test_a_models_choices_stand_side_by_side(store):
    add_run(store, 10.0, peak_memory_bytes=9_000_000)
    add_run(store, 4.0, model=replace(NET, allowed_precision="int8"), peak_memory_bytes=3_000_000)
    text = " ".join(shown(results("net")).partition("The choices for net")[2].split())
    assert "float32 cpu 4 10.0 0 - 9.0 MB" in text and "cpu 4 4.00 0 - 3.0 MB" in text
    assert "times as fast" not in text


@pytest.mark.parametrize(
    ("timing", "verdict"),
    [
        (
            {"float32_latency_ms": 16.32},
            "1.36 times as fast as float32, which took 16.3 ms in turn",
        ),
        ({"float32_latency_ms": 12.2, "ties": ("float32",)}, "Ties with float32"),
        ({}, "No timing in turn with float32 is stored."),
    ],
)
def test_a_choice_is_compared_only_with_what_was_timed_in_turn(store, timing, verdict):
    add_run(store, 10.0)
    add_int8_run(store, 12.0, **timing)  # in a slow spell
    text = " ".join(shown(results("net")).split())
    assert f"int8, cpu, 4 threads: {verdict}" in text and "don't divide" in text
    assert "0.031 - - - (tolerance 0.05)" in text and "Quantisation error is the RMS" in text


def test_a_choice_gives_its_shares_of_work_and_says_if_its_layers_miss_the_total(store):
    add_run(store, 10.0)
    assert "add up" not in shown(results("net"))
    add_run(store, 7.0, model=(model := replace(NET, allowed_precision="float16")))
    half = replace(SMALL, inputs=tuple(replace(each, dtype="float16") for each in SMALL.inputs))
    store.save_model(model, [(BIG, 2), (half, 25)])
    store.add(trial(1, 0.0002, half))
    lowered = results("net").results[1]
    assert lowered.work_shares == pytest.approx({"float32": 5 / 6, "float16": 1 / 6})
    text = " ".join(shown(results("net")).split())
    assert "Work: 83.3% in float32, 16.7% in float16. The layers add up to 13.0 ms, not" in text


def test_a_disturbed_timing_is_marked_and_never_replaces_a_quiet_one(cli, store):
    def figures():
        (row,) = json.loads(cli("report", "--json").stdout)["results"]
        names = "latency_ms", "previous_latency_ms", "disturbed", "later_disturbed_ms"
        return [row[name] for name in names]

    add_run(store, 30.0, disturbed=True)
    add_run(store, 27.0, 1, disturbed=True)
    assert figures() == [27.0, None, True, None]
    assert "[1] disturbed: other work" in shown(results())
    assert next(csv.DictReader(io.StringIO(cli("report", "--csv").stdout)))["disturbed"] == "True"
    add_run(store, 10.0, 2)
    add_run(store, 26.0, 3, disturbed=True)
    assert figures() == [10.0, None, False, 26.0]
    assert "a later timing was disturbed" in shown(results())
    add_run(store, 11.0, 4)
    assert figures() == [11.0, 10.0, False, None]
    curve = curves.history_curve(gather(store, Filter()).series[0], [])
    assert (curve["y"], curve["disturbed"]["y"]) == ([10.0, 11.0], [30.0, 27.0, 26.0])


def test_a_layer_with_only_disturbed_timings_says_so(store):
    add_run(store)
    store.db.rows("UPDATE trials SET disturbed = seconds IS NOT 0.003")
    big, small = results("net").results[0].task_results
    assert (big.latency_ms, big.disturbed, small.disturbed) == (3.0, False, True)
    assert shown(results("net")).count("timing disturbed") == 1


def test_another_farms_incident_is_listed_but_changes_nothing(store):
    store.add_incident(Incident(IncidentKind.LOST, "pi", "rpi5", "ours", MARCH))
    store.add_incident(Incident(IncidentKind.LOST, "pi", "rpi5", "theirs", MARCH + 1, True))
    listed = [(each.reason, each.is_open) for each in results().incidents]
    assert listed == [("theirs", False), ("ours", True)]


def test_until_shows_the_configs_and_counts_of_that_day(cli, store):
    add_run(store, 10.0)
    run = add_run(store, 8.0, day=2)
    store.add(trial(2, 0.001, SMALL, created=run.started + 40, run_id=run.id))
    store.add(selection(3, 8.0, created=run.started + 58, run_id=run.id))

    def facts(report):
        (result,) = report.results
        big = result.task_results[0]
        return result.latency_ms, result.searched_tasks, big.config, big.trials, big.failures

    assert facts(results("net", until=day(1))) == (10.0, 1, str(config(4)), 4, {"crashed": 1})
    assert facts(results("net")) == (8.0, 2, str(config(3)), 8, {"crashed": 2})
    assert f"Only runs until {day(1)}." in cli("report", "--until", str(day(1))).stdout


def test_of_overlapping_runs_the_last_to_end_gives_the_status(store):
    run = add_run(store)
    other = replace(run, id="other", started=run.started + 10, finished=run.started + 20)
    store.add(replace(other, status=RunStatus.INTERRUPTED))
    assert results().results[0].status == "done"


def test_a_failed_start_stands_until_the_next_run(store):
    store.add_incident(Incident(IncidentKind.FAILED_START, "net", "rpi5", "no board", MARCH - DAY))
    assert "no board" in shown(results("net", key="rpi5"))
    add_run(store)
    assert "no board" not in shown(results()) and not results().incidents[0].is_open
    store.add_incident(Incident(IncidentKind.FAILED_START, "net", "rpi5", "gone", MARCH + DAY))
    (result,) = results().results
    assert (result.status, result.error, shown(results()).count("gone")) == ("failed", "gone", 1)

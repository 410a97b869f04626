import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.api.records import check_files, export_records, import_records
from farm.api.results import results
from farm.errors import FarmError, InputError
from farm.host import paths
from farm.ir.config import Config
from farm.records import Incident, IncidentKind, Night, Outcome, Run, RunStatus
from farm.store import exporting, history, importing
from farm.store.database import open_store
from tests.support import networks
from tests.support.records import (
    BIG,
    NET,
    PI,
    SCOPE,
    SMALL,
    add_run,
    comparison,
    config,
    selection,
    trial,
)

TASKS = [BIG.id, SMALL.id]
LOST = Incident(IncidentKind.LOST, "pi", "rpi5", "its server ended", 5.0)


def exported(store, lines=exporting.Export.all_lines):
    with store.db.reading():
        return list(lines(exporting.Export(store.db)))


def merge(store, lines, path=Path("merged.jsonl")):
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return importing.read_file(path, store.db)


def fresh():
    return open_store(Path(":memory:"))


@pytest.fixture(scope="module")
def three_exports():
    """Of one farm during a run and after it, and of another that describes the class anew."""
    with fresh() as first, fresh() as second:
        again = add_run(first)
        first.add(run := Run(NET, "rpi5", SCOPE, "0.1.0", {}))
        during = exported(first)
        first.finish_run(run.id, RunStatus.DONE)
        night = Night(run.id, "net", 12.0, 10.0, None, True, ("TVM",), later_run_ids=(again.id,))
        first.add(replace(night, disturbed=True))
        first.add_incident(LOST)
        first.add(comparison())
        add_run(second, 9.0, 1, replace(NET, name="mine"), replace(PI, description="Pi 5"), "pi")
        return during, exported(first), exported(second)


@settings(max_examples=20)
@given(st.randoms(use_true_random=False))
def test_any_order_and_any_repeats_give_the_same_store(three_exports, random):
    lines = [line for export in three_exports for line in export]
    mixed = lines + random.sample(lines, 20)
    random.shuffle(mixed)
    with fresh() as tidy, fresh() as untidy:
        assert merge(tidy, lines).problems == merge(untidy, mixed).problems == []
        assert exported(tidy) == exported(untidy)
        assert exported(tidy, exporting.Export.best_lines) == exported(
            untidy, exporting.Export.best_lines
        )
        assert merge(untidy, mixed).added == 0
        assert tidy.classes()[0].description == "Pi 5"
        assert tidy.db.rows("SELECT DISTINCT status FROM runs") == [("done",)]


def test_an_export_survives_a_round_trip(store, three_exports):
    merge(store, three_exports[1])
    assert exported(store) == three_exports[1]


@pytest.mark.parametrize("lines", [exporting.Export.all_lines, exporting.Export.best_lines])
def test_each_back_end_keeps_its_own_selection_and_choices(store, lines):
    gpu = replace(SCOPE, backend="opencl")
    made = [selection(2, choices={"tail of conv3": "apart"}), selection(3, scope=gpu)]
    for each in made:
        store.add(each)
    assert [store.best_selection(NET, scope) for scope in (SCOPE, gpu)] == made
    with fresh() as other:
        assert merge(other, exported(store, lines)).problems == []
        arrived = [other.imported_selection(NET, scope) for scope in (SCOPE, gpu)]
    assert arrived == [replace(each, checked=False) for each in made]


@pytest.mark.parametrize("lines", [exporting.Export.all_lines, exporting.Export.best_lines])
def test_the_latest_comparison_counts_and_this_farms_own_come_first(store, lines):
    own, earlier, latest = comparison(), comparison(), comparison(disturbed=True)
    store.add(latest)
    store.add(earlier)
    with fresh() as other:
        assert merge(other, exported(store, lines)).problems == []
        assert other.comparison(NET, PI.id) == latest
        other.add(own)
        assert other.comparison(NET, PI.id) == own
        assert other.comparison(NET, "another class") is None


def test_an_imported_comparison_offers_no_command_but_a_build(store):
    store.add(comparison())
    lines = [line.replace('["build",', '["db",') for line in exported(store)]
    with fresh() as other:
        (problem,) = merge(other, lines).problems
    assert "`farm build`, `export` or `tune`" in problem


@pytest.mark.parametrize("damage", [("8.0", '"8.0"'), ('"threads":2', '"threads":0'), ("[", "")])
def test_a_damaged_comparison_is_passed_over(store, damage):
    store.add(comparison())
    with store.db.writing():
        store.db.change("UPDATE comparisons SET ways = replace(ways, ?, ?)", damage)
    assert store.comparison(NET, PI.id) is None and store.notices


def test_incidents_arrive_once_and_as_another_farms(store, three_exports):
    merge(store, three_exports[1] * 2)
    assert history.incidents(store.db, (0, 9)) == [replace(LOST, imported=True)]
    with fresh() as own:
        own.add_incident(LOST)
        merge(own, three_exports[1])
        assert history.incidents(own.db, (0, 9)) == [LOST]


def test_disturbance_and_ties_arrive_with_their_timings(store):
    run = add_run(store, disturbed=True, float32_latency_ms=10.1, ties=("float32",))
    store.add(trial(7, 0.5, disturbed=True))
    store.add(selection(7, disturbed=True, created=2e9))
    with fresh() as other:
        assert merge(other, exported(store)).problems == []
        (timing,) = other.model_timings(run.id)
        assert timing.disturbed and (timing.float32_latency_ms, timing.ties) == (10.1, ("float32",))
        assert [t.config for t in other.trials(SCOPE, TASKS) if t.disturbed] == [config(7)]
        assert other.imported_selection(NET, SCOPE).disturbed


def test_damaged_choices_are_counted_and_leave_the_configs(store):
    store.add(made := selection(2, choices={"tail of conv3": "apart"}))
    with store.db.writing():
        store.db.change("UPDATE selections SET choices = '[1]'", ())
    assert store.best_selection(NET, SCOPE) == replace(made, choices={})
    assert store.notices
    export = exporting.Export(store.db)
    assert any(made.id in line for line in list(export.all_lines()))
    assert export.damaged == {"choices": 1}


def test_imported_records_are_unchecked_but_can_be_built(store, three_exports):
    merge(store, three_exports[1])
    assert not any(made.checked for made in store.trials(SCOPE, TASKS))
    assert store.best_selection(NET, SCOPE) is None
    assert store.best_configs(replace(NET, digest="c" * 64), SCOPE, TASKS).unchecked == set(TASKS)
    best = store.best_configs(NET, SCOPE, TASKS)
    assert (best.configs[BIG.id], best.unchecked) == (config(4), set(TASKS))
    assert not results().results[0].checked


def test_what_was_checked_here_outranks_any_import(store, three_exports):
    store.save_class(PI, "rpi5")
    store.add(mine := selection(7, latency_ms=99.0, created=1.0))
    own = exported(store)
    merge(store, [*own, *three_exports[2]])
    assert store.best_configs(NET, SCOPE, TASKS).selection == mine
    assert store.classes() == [PI]
    assert results().results[0].latency_ms == 99.0


def test_best_is_small_and_chooses_the_same_configs_elsewhere(store):
    add_run(store)
    unselected = replace(NET, digest="b" * 64)
    store.save_model(unselected, [(BIG, 1)])
    for rows in range(1, 25):
        store.add(trial(rows, 0.001 * rows, checked=True))
    store.add(selection(9, created=2e9))
    lines = exported(store, exporting.Export.best_lines)
    assert sum('"type":"trial"' in line for line in lines) == 2
    with fresh() as elsewhere:
        merge(elsewhere, lines)
        assert elsewhere.classes("rpi5") == [PI]
        for model, rows in (NET, 9), (unselected, 4):
            theirs, ours = (s.best_configs(model, SCOPE, TASKS) for s in (elsewhere, store))
            assert theirs.configs == ours.configs and ours.configs[BIG.id] == config(rows)
        assert exported(elsewhere, exporting.Export.best_lines) == lines


def test_a_config_that_is_wrong_here_unseats_an_imported_selection(store, three_exports):
    merge(store, three_exports[1])
    store.add(trial(4, Outcome.WRONG))
    assert store.best_configs(NET, SCOPE, TASKS).configs[BIG.id] == config(1)


def test_a_damaged_line_is_named_and_the_rest_is_kept(cli, three_exports):
    lines = [line.encode() for line in three_exports[1]]
    lines[-3] = lines[-3].replace(b'"pi"', b'"p\xff"')
    lines[-1] = lines[-1][:100]
    Path("torn.jsonl").write_bytes(b"\n".join(lines))
    done = cli("db", "import", "torn.jsonl", "missing.jsonl", status=2)
    assert f"torn.jsonl: line {len(lines) - 2}: not UTF-8" in done.stderr
    assert f"torn.jsonl: line {len(lines)}: not JSON" in done.stderr
    assert "missing.jsonl can't be read" in done.stderr
    with open_store() as store:
        assert len(store.trials(SCOPE, TASKS)) == 4


IMPORT_LLVM = [[["Annotate", ["l0", '"define i32 @f()"'], ["pragma_import_llvm"], []]], []]


@pytest.mark.parametrize(
    ("kind", "path", "value", "complaint"),
    [
        ("trial", "config.template", "shell", "unknown to this farm"),
        ("trial", "config.version", 99, "unknown to this farm"),
        ("trial", "config.knobs.extra", 1, "the knobs of matmul are"),
        ("trial", "config.knobs.rows", 10**9, "out of range"),
        ("trial", "config.knobs.rows", "4", "valid integer"),
        ("trial", "config.trace", [[], []], "only metaschedule"),
        ("trial", "config", Config.of_trace(IMPORT_LLVM).to_json(), "not allowed"),
        ("selection", f"configs.{BIG.id}", Config.of_trace(IMPORT_LLVM).to_json(), "not allowed"),
        ("trial", "seconds", -1, "seconds"),
        ("trial", "seconds", float("nan"), "seconds"),
        ("trial", "seconds", None, "seconds if its outcome"),
        ("trial", "created", 1e300, "created"),
        ("trial", "scope.threads", 10**30, "threads"),
        ("trial", "scope.backend", "CPU", "scope.backend"),
        ("trial", "device", "\ud800", "not JSON"),
        ("trial", "imported", False, "Extra inputs"),
        ("class", "target.mcpu", "x -load=evil.so", "mcpu"),
        ("class", "target.mattr", ["+neon\n"], "mattr"),
        ("class", "id", "../../etc", "id"),
        ("task", "task.shape", [7, 7], "doesn't match its id"),
        ("night", "baseline_ms", None, "needs baseline_ms"),
    ],
)
def test_an_invalid_record_is_left_out(store, three_exports, kind, path, value, complaint):
    record = next(r for r in map(json.loads, three_exports[1]) if r["type"] == kind)
    *parents, last = path.split(".")
    place = record
    for parent in parents:
        place = place[parent]
    place[last] = value
    result = merge(store, [three_exports[1][0], json.dumps(record)])
    assert (result.added, result.damaged) == (0, 1)
    assert result.problems[0].startswith("line 2: ") and complaint in result.problems[0]


def test_an_export_that_became_a_json_array_is_named(three_exports):
    Path("array.json").write_text(json.dumps(list(map(json.loads, three_exports[1])), indent=2))
    assert "one record a line" in import_records([Path("array.json")])[0].refusal


def test_a_file_as_windows_saves_it_reads_the_same(store, three_exports):
    text = "\r\n\r\n".join(three_exports[1])
    Path("saved.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert import_records([Path("saved.jsonl")])[0].problems == []
    assert exported(store) == three_exports[1]


@pytest.mark.parametrize(
    ("content", "refusal"),
    [
        (b'{"type":"farm","format":999}\n{"type":"novel"}\n', "newer farm"),
        (b"", "holds no records"),
        (b"name,seconds\n" * 5000, "holds no records"),
        (b"[" * 100_000, "holds no records"),
        ('{"type":"farm","format":1}\n'.encode("utf-16"), "not UTF-8"),
        (b"SQLite format 3\0\x10\0", "is a database"),
        (b'{"i": [["[]", "llvm"], [[], []]], "r": [[0.1], 0, 1, 1], "v": "v0.6"}', "Ansor"),
        (b'[0, [[[], []], [0.1], {"kind": "llvm"}, []]]', "MetaSchedule"),
        (b"llvm\tgANdcQAu\tgANdcQAu\tgANdcQAu\t0.2\t0.8\n", "pickle"),
        (b" " * (importing.MAX_LINE_LENGTH + 1), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_and_refused(content, refusal):
    Path("file").write_bytes(content)
    (result,) = import_records([Path("file")])
    assert refusal in result.refusal
    assert (result.added, result.problems) == (0, [])


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("auto_scheduler-resnet50.json", "auto_scheduler"),
        ("metaschedule-0.12", "MetaSchedule"),
        ("metaschedule-0.12/database_tuning_record.json", "MetaSchedule"),
        ("metaschedule-0.12/database_workload.json", "MetaSchedule"),
    ],
)
def test_real_foreign_records_are_named_and_refused(samples, name, refusal):
    assert refusal in import_records([samples / "records" / name])[0].refusal


def test_checking_a_file_stores_nothing(three_exports):
    Path("file").write_text("\n".join([*three_exports[1], "{"]))
    (result,) = check_files([Path("file")])
    assert (result.records["trial"], result.damaged) == (6, 1)
    assert not paths.database().exists()


def test_an_export_never_destroys_a_good_file(store):
    Path("best.jsonl").write_text("precious")
    with pytest.raises(FarmError, match="nothing to export"):
        export_records(Path("best.jsonl"), best=True)
    assert Path("best.jsonl").read_text() == "precious"
    add_run(store)
    with pytest.raises(InputError, match="the database itself"):
        export_records(paths.database())


def test_the_commands_move_records_between_farms(cli, store, tmp_path, monkeypatch):
    add_run(store)
    written = json.loads(cli("db", "export", "-o", "all.jsonl", "--json").stdout)["records"]
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "other"))
    files = json.loads(cli("db", "import", "all.jsonl", "all.jsonl", "--json").stdout)["files"]
    assert [file["added"] for file in files] == [written, 0]
    assert results().results[0].trials == 5


@pytest.mark.slow
def test_another_machine_builds_the_same_library_from_the_best(cli, tmp_path, monkeypatch):
    networks.small_cnn("net.onnx")
    cli("tune", "net.onnx", "--trials", "15")
    cli("db", "check")
    cli("db", "export", "--best", "-o", "best.jsonl")
    cli("build", "net.onnx", "-o", "here")
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "other-home"))
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "other-cache"))
    cli("db", "import", "best.jsonl")
    assert "right answers (checked on: here)" in cli("build", "net.onnx", "-o", "there").stdout
    assert Path("there/model.so").read_bytes() == Path("here/model.so").read_bytes()

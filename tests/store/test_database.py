import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from farm.errors import FarmError
from farm.records import Outcome, RunStatus
from farm.store import checking
from farm.store.database import open_store
from tests.support.records import BIG, NET, PI, SCOPE, SMALL, add_run, config, selection, trial


def add(store, *trials):
    for made in trials:
        store.add(made)


def best_config(store):
    return store.best_configs(NET, SCOPE, [BIG.id]).configs[BIG.id]


def test_records_come_back_as_they_went_in(store):
    trials = [trial(2, 0.5, checked=True, temperature=41.5), trial(3, Outcome.CRASHED, error="é")]
    chosen = selection(2)
    add(store, *trials)
    store.add(chosen)
    store.save_class(PI, "rpi5")
    store.save_peak(SCOPE, 3e10)
    with open_store() as other:
        assert other.trials(SCOPE, [BIG.id, SMALL.id]) == trials
        assert other.best_selection(replace(NET, name="renamed"), SCOPE) == chosen
        assert (other.classes("rpi5"), other.classes("android")) == ([PI], [])
        assert other.peak(SCOPE) == 3e10


def test_a_run_keeps_its_end(store):
    run = add_run(store)
    store.finish_run(run.id, RunStatus.FAILED, "first " + "x" * 50_000 + " last")
    stored = store.run(run.id)
    assert (stored.status, stored.settings) == (RunStatus.FAILED, {"trials": 5})
    assert stored.error.startswith("first") and stored.error.endswith("last")
    assert len(stored.error) <= 2000


@pytest.mark.parametrize(
    "other",
    [
        {"device_class": "x"},
        {"threads": 1},
        {"tvm_version": "9"},
        {"timing_method": 9},
        {"backend": "opencl"},
    ],
)
def test_nothing_crosses_scopes(store, other):
    add_run(store)
    scope = replace(SCOPE, **other)
    assert store.trials(scope, [BIG.id]) == []
    assert store.best_configs(NET, scope, [BIG.id]).configs == {}


def test_an_unchecked_trial_is_never_best(store):
    add(store, trial(1, 0.9, checked=True), trial(2, 0.5, checked=True), trial(3, 0.1))
    assert best_config(store) == config(2)


def test_a_config_that_was_ever_wrong_is_never_best(store):
    add(store, trial(2, Outcome.WRONG), trial(2, 0.1, checked=True), trial(1, 0.9, checked=True))
    assert best_config(store) == config(1)
    store.save_class(PI, "rpi5")
    store.save_model(NET, [(BIG, 1)])
    assert [found.config for _, _, found in store.experience(SCOPE, 10)] == [config(1)]


def test_the_latest_finals_beat_a_lucky_timing_and_a_faster_day(store):
    add(store, trial(5, 0.01, checked=True))
    for run_id, times in ("monday", {1: 0.2, 2: 0.1}), ("tuesday", {3: 0.3, 2: 0.4}):
        add(
            store, *(trial(r, s, checked=True, final=True, run_id=run_id) for r, s in times.items())
        )
    assert best_config(store) == config(3)


def test_the_best_selection_is_the_latest_that_is_not_known_to_be_wrong(store):
    first, second = selection(2, latency_ms=8.0), selection(3, latency_ms=9.0)
    store.add(second)
    store.add(first)
    assert store.best_selection(NET, SCOPE) == second
    add(store, trial(3, Outcome.WRONG))
    assert store.best_selection(NET, SCOPE) == first


def test_a_build_takes_the_selection_and_else_the_best_trials(store):
    add(store, trial(5, 0.1, checked=True))
    assert store.best_configs(NET, SCOPE, [BIG.id, SMALL.id]).configs == {BIG.id: config(5)}
    store.add(chosen := selection(2))
    best = store.best_configs(NET, SCOPE, [BIG.id, SMALL.id])
    assert (best.configs, best.selection, best.unchecked) == (chosen.configs, chosen, frozenset())


def test_experience_is_bounded_holds_the_fastest_and_starts_with_this_class(store):
    other = replace(PI, id="other")
    add_run(store, of=other)
    store.save_class(PI, "rpi5")
    add(store, *(trial(rows, 1 / rows) for rows in range(1, 25)))
    found = store.experience(SCOPE, 10)
    assert [of for _, of, _ in found] == [PI] * 10
    assert {config(24), config(1)} <= {made.config for _, _, made in found}
    assert store.experience(SCOPE, 100)[-1][1] == other


def test_threads_share_a_store(store):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(store.add, [trial(1, 0.1) for _ in range(400)]))
    assert len(store.trials(SCOPE, [BIG.id])) == 400


WRITER = """
import sys
from farm.store.database import open_store
from tests.support.records import trial
sys.stdin.readline()
with open_store() as store:
    for number in range(int(sys.argv[1])):
        store.add(made := trial(1 + number % 20, 0.1))
        print(made.id, flush=True)
"""


def start_writer(count):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", WRITER, str(count)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes)


def test_four_processes_create_and_fill_one_database():
    writers = [start_writer(200) for _ in range(4)]
    for writer in writers:
        writer.stdin.close()
    written = {line.strip() for writer in writers for line in writer.stdout}
    assert [writer.wait() for writer in writers] == [0] * 4
    with open_store() as store:
        assert {made.id for made in store.trials(SCOPE, [BIG.id])} == written
        assert len(written) == 800
        assert checking.find_problems(store.db) == []


def test_a_killed_writer_loses_no_committed_trial():
    with start_writer(100_000) as writer:
        writer.stdin.close()
        committed = {writer.stdout.readline().strip() for _ in range(300)}
        writer.kill()
    with open_store() as store:
        assert committed <= {made.id for made in store.trials(SCOPE, [BIG.id])}
        assert checking.find_problems(store.db) == []


def test_a_full_disk_is_explained_and_loses_nothing(store):
    store.db.rows(f"PRAGMA max_page_count = {store.db.value('PRAGMA page_count') + 3}")
    stored = 0
    with pytest.raises(FarmError, match="disk may be full"):
        while stored < 10_000:
            store.add(trial(1, 0.1))
            stored += 1
    store.db.rows("PRAGMA max_page_count = 100000")
    store.add(trial(1, 0.1))
    assert len(store.trials(SCOPE, [BIG.id])) == stored + 1
    assert checking.find_problems(store.db) == []

"""The run's pure decisions."""

import math
import os
import time

import pytest

from farm.builds import libraries
from farm.host.timeouts import Timeouts
from farm.ir.config import Config
from farm.measure import comparison, sampling
from farm.measure.comparison import LibraryResult
from farm.records import Outcome, Scope, Trial
from farm.tuning import finals
from farm.tuning.logbook import TaskNotes
from farm.tuning.progress import bottleneck_note

A, B, C = (Config.of("conv", 1, rows=rows) for rows in (1, 2, 3))


def trial(config, seconds, device="one", outcome=Outcome.OK, checked=True, **more):
    return Trial("t", config, Scope("c", 1, "v"), outcome, seconds, device, checked=checked, **more)


def notes_of(*trials):
    notes = TaskNotes()
    for each in trials:
        notes.add(each)
    return notes


def contenders(notes, *nominated):
    return set(finals.contenders(notes, nominated, lambda config: True))


def test_an_unchecked_timing_neither_wins_nor_sets_limits_but_is_invited():
    notes = notes_of(trial(A, 2.0), trial(B, 1e-9, "elsewhere", checked=False))
    assert (notes.winner, notes.best_seconds) == (A, 2.0)
    assert contenders(notes) == {A, B}


def test_a_config_that_was_once_wrong_never_wins():
    notes = notes_of(trial(A, 2.0), trial(B, None, outcome=Outcome.WRONG), trial(B, 1.0))
    assert notes.winner == A
    assert contenders(notes, A, B) == {A}


def test_the_best_of_a_slow_device_is_invited():
    notes = notes_of(trial(A, 1.0), trial(B, 1.5, "slow", checked=False))
    assert contenders(notes, A) == {A, B}


def test_the_latest_finals_outrank_lucky_and_older_timings():
    notes = notes_of(
        trial(C, 0.1),
        trial(A, 1.0, final=True, run_id="cool day"),
        trial(A, 3.0, final=True, run_id="hot day"),
        trial(B, 2.0, final=True, run_id="hot day"),
    )
    assert notes.winner == B


def test_finals_are_not_repeated_without_a_newcomer():
    notes = notes_of(trial(A, 1.0), trial(A, 1.0, final=True), trial(B, 2.0, final=True))
    assert contenders(notes, A, B) == set()
    assert contenders(notes, C) == {A, C}


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (LibraryResult(0, (9, 9, 30)), "new"),
        (LibraryResult(0, (10, 10, 10)), "old"),
        (LibraryResult(0, (9.99, 9.99, 9.99)), "old"),
        (LibraryResult(0, (1, 11, 11)), "old"),
        (LibraryResult(2e-4, (1, 1, 1), "is off"), "old"),
        (LibraryResult(math.nan, (1, 1, 1), "gives NaN"), "old"),
    ],
)
def test_old_configs_stay_unless_the_new_are_right_and_faster(new, expected):
    assert comparison.choose_winner({"old": LibraryResult(0, (10, 10, 10)), "new": new}) == expected


def test_a_wrong_incumbent_yields_to_a_slower_selection():
    wrong, slow = LibraryResult(1.0, (1,), "is off"), LibraryResult(0, (5,))
    assert comparison.choose_winner({"old": wrong, "new": slow}) == "new"
    assert comparison.choose_winner({"old": wrong}) is None


def test_time_limits_follow_the_tasks_own_timings():
    timeouts = Timeouts()
    assert timeouts.for_kernel(3, 1e-4, 10**9) == pytest.approx(timeouts.answer, abs=0.1)
    assert timeouts.for_kernel(3, 20.0, 10**9) > 10 * 3 * 20
    assert timeouts.for_kernel(3, None, 10**9) > 3 * 100


def test_the_typical_timing_ignores_bursts_and_one_lucky_draw():
    assert sampling.typical([9.0, 0.5, 1.0, 7.0, 1.1]) == 1.0


def test_compiling_is_called_the_bottleneck_only_when_it_is():
    assert "could keep 40 build cores busy and have 2" in bottleneck_note(0.5, 0.05, 2, 4)
    assert bottleneck_note(0.5, 0.5, 4, 4) is None
    assert bottleneck_note(0, 0, 2, 1) is None


def test_the_library_cache_drops_the_oldest_but_none_in_use(tmp_path):
    ages = {"now.so": 0, "also.so": 1, "hour.so": 3600, "day.so": 90000, "building-x": 90000}
    for name, age in ages.items():
        path = tmp_path / name
        path.write_bytes(bytes(10)) if name.endswith(".so") else path.mkdir()
        os.utime(path, (time.time() - age,) * 2)
    libraries.trim(tmp_path, limit=30)
    assert {path.name for path in tmp_path.iterdir()} == {"now.so", "also.so", "hour.so"}
    libraries.trim(tmp_path, limit=5)
    assert {path.name for path in tmp_path.iterdir()} == {"now.so", "also.so"}

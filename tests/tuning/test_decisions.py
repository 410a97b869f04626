"""The run's pure decisions."""

from farm.ir.config import Config
from farm.precision.choice import Times, fastest
from farm.precision.recipe import Form
from farm.records import Outcome, Scope, Trial
from farm.search.ledger import Ledger
from farm.tuning import finals, surveying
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


def test_a_disturbed_timing_or_final_never_replaces_a_quiet_one():
    quiet = [trial(A, 1.0, final=True, run_id="1"), trial(B, 1.1, final=True, run_id="1")]
    busy = [trial(c, s, final=True, run_id="2", disturbed=True) for c, s in ((A, 2.9), (B, 2.5))]
    for trials in (quiet + busy, busy + quiet):
        notes, ledger = notes_of(*trials), Ledger()
        for each in trials:
            ledger.add(each)
        assert notes.winner == A
        assert notes.verified == ledger.seconds == {A: 1.0, B: 1.1}
    assert notes_of(*busy).winner == B
    assert contenders(notes_of(*busy), A, B) == {A, B}


def test_a_config_that_lost_under_load_is_timed_again_in_the_next_final():
    trials = [trial(A, 1.0), trial(A, 1.0, final=True), trial(B, 2.0, disturbed=True)]
    assert contenders(notes_of(*trials, trial(C, 2.0)), A) == {A, B}
    assert contenders(notes_of(*trials, trial(B, 1.9, final=True)), A) == set()


def test_a_layer_keeps_float32_where_a_lower_precision_only_ties():
    int8 = {
        "faster": [0.6] * 7 + [2.0],
        "tie": [0.98, 1.01] * 4,
        "in doubt": [0.7] * 5 + [1.5] * 3,
        "slower": [1.2] * 8,
    }
    rounds = [
        Times({k: {Form.FLOAT32: clock, Form.INT8: clock * own[n]} for k, own in int8.items()})
        for n, clock in enumerate([1, 1.5] * 4)
    ]
    assert fastest(surveying.combined(rounds)) == {"faster": Form.INT8, "in doubt": Form.INT8}


def test_compiling_is_called_the_bottleneck_only_when_it_is():
    assert "could keep 40 build cores busy and have 2" in bottleneck_note(0.5, 0.05, 2, 4)
    assert bottleneck_note(0.5, 0.5, 4, 4) is None
    assert bottleneck_note(0, 0, 2, 1) is None

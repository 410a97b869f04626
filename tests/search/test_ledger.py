from dataclasses import replace

from farm.records import Outcome
from farm.search.ledger import Ledger
from tests.support.landscapes import task, tile, trial

TASK, A, B, C = task(10), tile(1, 1), tile(2, 1), tile(3, 1)


def ledger_of(*results, finals=()):
    ledger = Ledger()
    for config, result in results:
        ledger.add(trial(TASK, config, result))
    for config, result in finals:
        ledger.add(trial(TASK, config, result, final=True))
    return ledger


def test_a_final_timing_undoes_a_lucky_short_one():
    ledger = ledger_of((A, 1.0), (B, 0.8), finals=[(B, 1.1)])
    assert (ledger.fastest, ledger.least_seconds) == (A, 1.0)
    ledger.add(trial(TASK, B, 0.7))
    assert ledger.fastest == A


def test_finals_neither_stop_nor_prolong_the_search():
    ledger = ledger_of((A, 1.0), (B, 1.0), finals=[(A, 0.5), (B, 0.6)])
    assert (ledger.steps, ledger.stale, ledger.record) == (2, 1, 1.0)


def test_a_timing_taken_again_replaces_a_throttled_one():
    assert ledger_of((A, 1.8), (A, 1.0)).least_seconds == 1.0


def test_small_gains_are_progress_once_they_add_up():
    assert ledger_of((A, 1.0), (B, 0.985)).stale == 1
    assert ledger_of((A, 1.0), (B, 0.985), (C, 0.975)).stale == 0


def test_a_config_that_was_ever_wrong_never_leads_again():
    ledger = ledger_of((A, 1.0), (B, 0.1), (C, 1.0), (B, Outcome.WRONG))
    assert (ledger.fastest, ledger.record, ledger.stale) == (A, 1.0, 0)
    ledger.add(trial(TASK, B, 0.1))
    assert B not in ledger.leaders(3, margin=1.0)


def test_a_trial_of_new_code_displaces_what_the_old_code_did():
    ledger = ledger_of((A, 1.0), (B, Outcome.WRONG), finals=[(A, 1.0)])
    for config, seconds in (A, 3.0), (B, 2.0):
        ledger.add(replace(trial(TASK, config, seconds), fingerprint="new"))
    assert ledger.seconds == {A: 3.0, B: 2.0}


def test_other_failures_are_forgiven_when_the_config_runs():
    assert ledger_of((A, Outcome.TIMED_OUT), (A, 1.0)).fastest == A

"""The store, a run's logbook and the search agree on what a task's trials show."""

import pytest

from farm.records import Outcome
from farm.records.ranking import Ranking
from farm.search.ledger import Ledger
from farm.store.database import open_store
from farm.tuning.logbook import TaskNotes
from tests.support.records import BIG, NET, SCOPE, config, trial

CHECKED = {"checked": True}
MONDAY, TUESDAY = ({**CHECKED, "final": True, "run_id": day} for day in ("monday", "tuesday"))
OLD, NEW = ({**CHECKED, "fingerprint": code} for code in ("aa", "bb"))

# Each is its trials as (config, result, fields), then the best config and those that have failed.
HISTORIES = {
    "unchecked": ([(1, 0.9, CHECKED), (2, 0.1, {})], 1, []),
    "lucky once": ([(1, 0.5, CHECKED), (2, 0.1, CHECKED), (2, 0.6, CHECKED)], 1, []),
    "later final": ([(3, 0.1, MONDAY), (1, 0.3, TUESDAY), (2, 0.4, TUESDAY)], 1, []),
    "other device": ([(2, 0.1, MONDAY), (1, 0.3, {**MONDAY, "device": "other"})], 1, []),
    "crashed since": ([(1, 0.9, CHECKED), (2, 0.1, MONDAY), (2, Outcome.CRASHED, {})], 1, [2]),
    "ran since": ([(2, 0.9, CHECKED), (1, Outcome.TIMED_OUT, {}), (1, 0.1, CHECKED)], 1, []),
    "earlier final": (
        [(3, 0.1, CHECKED), (1, 0.5, MONDAY), (2, 0.4, TUESDAY), (2, Outcome.WRONG, {})],
        1,
        [2],
    ),
    "wrong code": ([(1, 0.9, OLD), (2, Outcome.WRONG, OLD), (2, 0.1, OLD)], 1, [2]),
    "unknown code": ([(1, 0.9, OLD), (2, Outcome.WRONG, OLD), (2, 0.1, CHECKED)], 1, [2]),
    "mended code": ([(1, 0.9, OLD), (2, Outcome.WRONG, OLD), (2, 0.1, NEW)], 2, []),
    "mended but unchecked": (
        [(1, 0.9, OLD), (2, Outcome.WRONG, OLD), (2, 0.1, {"fingerprint": "bb"})],
        1,
        [2],
    ),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_all_go_by_one_rule(name):
    history, best, failed = HISTORIES[name]
    notes, ledger = TaskNotes(), Ledger()
    with open_store() as store:
        for rows, result, fields in history:
            for add in (store.add, notes.add, ledger.add):
                add(trial(rows, result, **fields))
        assert store.best_configs(NET, SCOPE, [BIG.id]).configs == {BIG.id: config(best)}
    assert notes.winner == config(best)
    assert list(notes.failed) == list(ledger.failed) == [config(rows) for rows in failed]


def test_of_nearly_equal_finalists_the_one_that_needs_least_memory_wins():
    ranking, memory = Ranking(), {config(1): 30, config(2): 20, config(3): 10}
    assert ranking.leanest(memory.get) is None
    for number, seconds in enumerate((1.0, 1.01, 1.05), 1):
        ranking.add(trial(number, seconds, **MONDAY))
    assert (ranking.best.config, ranking.leanest(memory.get)) == (config(1), config(2))

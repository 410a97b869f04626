"""Which findings hold for which code."""

from dataclasses import replace
from pathlib import Path

import pytest

from farm.api.records import export_records, import_records
from farm.records import Check, Outcome
from farm.store.database import open_store
from tests.support.records import BIG, MARCH, NET, SCOPE, add_run, selection, trial


def check(problem, second, fingerprint="aa"):
    return Check(NET, SCOPE, fingerprint, "pi", problem, created=MARCH + second)


def test_the_latest_check_of_the_same_library_and_model_counts(store):
    store.add(wrong := check("is off", 1))
    store.add(check(None, 2, fingerprint="bb"))
    assert store.latest_check(NET, SCOPE, "aa") == wrong
    assert store.latest_check(replace(NET, digest="b"), SCOPE, "aa") is None
    store.add(right := check(None, 3))
    assert store.latest_check(NET, SCOPE, "aa") == right


@pytest.mark.parametrize("best", [False, True])
def test_another_farms_check_counts_only_against_a_library(store, best, monkeypatch, tmp_path):
    add_run(store)
    for each in (check("is off", 1), check("is off", 1, "bb"), check(None, 2, "bb")):
        store.add(each)
    store.add(selection(2, fingerprint="bb", created=MARCH + 1000))
    export_records(Path("out.jsonl"), best=best)
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "other"))
    import_records([Path("out.jsonl")])
    with open_store() as other:
        assert other.imported_selection(NET, SCOPE).fingerprint == "bb"
        assert other.latest_check(NET, SCOPE, "aa").problem == "is off"
        assert other.latest_check(NET, SCOPE, "bb") is None
        other.add(ours := check(None, 0))
        assert other.latest_check(NET, SCOPE, "aa") == ours


def test_a_wrong_answer_holds_only_until_other_code_is_checked(store):
    store.add(trial(2, Outcome.WRONG, fingerprint="aa"))
    store.add(trial(2, 0.1, checked=True, fingerprint="aa"))
    assert store.best_configs(NET, SCOPE, [BIG.id]).configs == {}
    store.add(mended := trial(2, 0.2, checked=True, fingerprint="bb"))
    assert store.best_configs(NET, SCOPE, [BIG.id]).configs == {BIG.id: mended.config}

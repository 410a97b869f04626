"""Finals that are disturbed, or whose records are of other code."""

import collections

import pytest

from farm.api.tuning import tune
from farm.builds.builder import LibraryBuilder
from farm.measure.runner import LoadedKernel
from farm.store.database import open_store
from farm.tuning import trials
from tests.support import networks
from tests.support.tuning import HERE, stored_trials, write_settings


@pytest.fixture
def product(tmp_path):
    write_settings(HERE)
    text = "g (float[8,32] x) => (float[8,64] y) { y = MatMul (x, w) }"
    return networks.save(tmp_path / "product.onnx", text, {"w": (32, 64)})


@pytest.fixture
def finals(monkeypatch):
    """Scripts the timings: each config is 2% slower than the one first timed before it.

    Gives counts: of the finals "held", and of the first so many that are "disturbed". In those
    the leader takes three times as long and the others twice.
    """
    counts, ranks, racing, race = collections.Counter(), {}, [], trials.Trials._time_finalists

    def time(kernel, number, repeat, timeout):
        rank = ranks.setdefault(kernel.subject, len(ranks)) if kernel.subject else 0
        disturbed = racing and counts["held"] <= counts["disturbed"]
        return [1e-3 * 1.02**rank * ((2 if rank else 3) if disturbed else 1)] * repeat

    def counted(*arguments):
        counts["held"] += 1
        racing.append(True)
        try:
            return race(*arguments)
        finally:
            racing.clear()

    monkeypatch.setattr(LoadedKernel, "time", time)
    monkeypatch.setattr(trials.Trials, "_time_finalists", counted)
    monkeypatch.setattr(trials, "RETAKE_PAUSES", (0, 0))
    return counts


def final_seconds(model):
    return [trial.seconds for trial in stored_trials(model) if trial.final]


def test_a_disturbed_final_is_held_again_and_not_kept(product, finals):
    finals["disturbed"] = 2
    tune(product, trials=3)
    assert finals["held"] == 3
    assert sorted(final_seconds(product)) == pytest.approx([1e-3, 1.02e-3, 1.0404e-3])


def test_a_final_that_stayed_disturbed_is_held_again_by_the_next_run(product, finals):
    finals["disturbed"] = 3
    tune(product, trials=3)
    assert min(final_seconds(product)) > 2e-3
    tune(product, trials=1)
    assert min(final_seconds(product)) == pytest.approx(1e-3)


def test_finals_are_repeated_only_for_records_of_other_code(product, finals, monkeypatch):
    tune(product, trials=8)
    compiled, kernel = [], LibraryBuilder.kernel
    monkeypatch.setattr(
        LibraryBuilder, "kernel", lambda *given: compiled.append(1) or kernel(*given)
    )
    tune(product, trials=1)
    assert (finals["held"], len(compiled)) == (1, 1)

    with open_store() as store:  # As the first formats stored them.
        store.db.rows("UPDATE trials SET fingerprint = NULL")
    tune(product, trials=1)
    assert finals["held"] == 2
    retimed = [trial for trial in stored_trials(product) if trial.final and trial.fingerprint]
    assert all(trial.checked for trial in retimed)
    assert min(trial.seconds for trial in retimed) == pytest.approx(1e-3)

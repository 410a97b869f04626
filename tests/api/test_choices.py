"""A selection's choices decide the program that every command compiles."""

import pytest

import farm
from farm.devices.local import local_class
from farm.frontend.loading import load_model
from farm.host import install
from farm.measure import comparison, watching
from farm.records import Scope, Selection
from farm.store.database import open_store
from tests.support import farms, networks

GATED = "g (float[4,16] x) => (float[4,16] y) { p = MatMul (x, w) [gate] y = Sigmoid (p) }"
APART = {"tail of gate": "apart"}


@pytest.fixture
def where():
    networks.save("m.onnx", GATED, {"w": (16, 16)})
    return load_model("m.onnx").identity, Scope(local_class().id, 1, install.check_install())


def choose(where, choices):
    with open_store() as store:
        store.add(Selection(*where, {}, 1.0, 2.0, 0.0, "d", choices=choices))


def test_a_stored_choice_drives_a_build(where):
    choose(where, APART)
    chosen = farm.build("m.onnx", "chosen", threads=1)
    untuned = farm.build("m.onnx", "untuned", threads=1, untuned=True)
    assert (chosen.tasks, chosen.checked, untuned.tasks) == (2, True, 1)
    assert chosen.library.read_bytes() != untuned.library.read_bytes()


def test_a_choice_that_is_not_on_offer_is_ignored(where):
    choose(where, {"tail of gate": "sideways", "tail of gone": "apart"})
    assert len(farm.tasks("m.onnx", threads=1).tasks) == 1


def test_timing_and_tuning_go_on_with_the_choices_on_offer(where, monkeypatch):
    monkeypatch.setattr(comparison, "choose_winner", lambda results: list(results)[-1])
    choose(where, {**APART, "tail of gone": "apart"})
    timed = farm.bench("m.onnx", threads=1, runs=2, profile=True)
    assert (len(timed.kernels), timed.tuned.runs) == (2, 2)

    (tuned,) = farm.tune("m.onnx", threads=1, trials=2)
    with open_store() as store:
        kept = store.best_selection(*where)
    assert (kept.run_id, kept.choices, len(kept.configs)) == (tuned.run_id, APART, 2)
    farms.assert_nothing_left()


def test_tuning_keeps_an_alternative_that_wins_in_the_model(where, monkeypatch):
    honest = watching.time_steps

    def apart_is_faster(*arguments):
        fused, apart = honest(*arguments)
        assert (fused.shape[1], apart.shape[1]) == (1, 2) and apart.min() > 0
        return fused + 1, apart

    monkeypatch.setattr(watching, "time_steps", apart_is_faster)
    monkeypatch.setattr(comparison, "choose_winner", lambda results: list(results)[-1])
    (tuned,) = farm.tune("m.onnx", threads=1, trials=12)
    with open_store() as store:
        assert (store.best_selection(*where).choices, tuned.tasks) == (APART, 2)
    farms.assert_nothing_left()

"""Whole runs on a device that has other work."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

import farm
from farm.measure import comparison
from farm.precision.mixed import MixedModel
from farm.store.database import open_store
from farm.tuning.trials import Trials
from tests.support import networks, pins
from tests.support.precision import save_samples
from tests.support.tuning import HERE, stored_trials, write_settings

CPUS = sorted(os.sched_getaffinity(0))


@pytest.fixture
def product(tmp_path):
    write_settings(HERE)
    text = "g (float[64,128] x) => (float[64,128] y) { y = MatMul (x, w) }"
    return networks.save(tmp_path / "product.onnx", text, {"w": (128, 128)})


@pytest.mark.slow
def test_a_tune_beside_busy_loops_is_marked_and_can_be_built(product):
    write_settings({**HERE, "cpus": CPUS[-1:]})
    with pins.busy_loops(CPUS[-1:] * 2):
        (result,) = farm.tune(product, trials=2)
        # A turn of fewer passes can fit into one time slice, and is then truly undisturbed.
        assert farm.bench(product, runs=30_000).disturbed
    assert (result.status, result.disturbed) == ("done", True)
    with open_store() as store:
        (timing,) = store.model_timings(result.run_id)
        assert timing.disturbed and store.selection(timing.selection_id).disturbed
    assert any(trial.disturbed for trial in stored_trials(product))
    assert farm.build(product, "out").checked


def test_more_threads_than_cores_get_a_warning(product):
    write_settings({**HERE, "cpus": CPUS[-1:]})
    (result,) = farm.tune(product, trials=0, threads=2)
    assert any("--threads 2 is more than the 1 core" in notice for notice in result.notices)


@pytest.mark.slow
def test_int8_that_lost_once_is_timed_again_and_must_win_by_more_than_the_noise(
    product, monkeypatch
):
    save_samples(Path("samples"), (64, 128))
    made_up, time_in_turn, compare = {}, Trials.time_in_turn, comparison.compare

    def factor(label):
        return made_up["layer"] if label.startswith("int8") else 9.0 if "16" in label else 1.0

    def time_layers(trials, configs):
        rounds = time_in_turn(trials, configs)
        assert rounds.kept[0].keys() == configs.keys() and min(rounds.kept[0].values()) > 0
        tasks = {task_id: trials.kernels[task_id].task for task_id in configs}
        seconds = {
            task_id: factor(task.label()) if task.op == "matmul" else 1e-6
            for task_id, task in tasks.items()
        }
        return replace(rounds, kept=[seconds] * 3)

    def time_models(libraries, *arguments):
        found = compare(libraries, *arguments)
        for library, model in libraries.items():
            samples = made_up["model"] if isinstance(model, MixedModel) else (1.0,) * 5
            found.results[library] = replace(found.results[library], samples_ms=samples)
        return found

    def tune(layer, model):
        made_up.update(layer=layer, model=model)
        return farm.tune(product, precision="int8", calibrate="samples", trials=1)[0]

    monkeypatch.setattr(Trials, "time_in_turn", time_layers)
    monkeypatch.setattr(comparison, "compare", time_models)
    assert "No layer is faster" in " ".join(tune(2.7, ()).notices)
    tied = tune(0.6, (0.8, 1.1, 0.8, 0.8, 1.2))
    assert tied.precision == "float32" and "which is a tie" in " ".join(tied.notices)
    won = tune(0.6, (0.5,) * 5)
    assert (won.precision, won.latency_ms, won.float32_latency_ms) == ("int8", 0.5, 1.0)
    with open_store() as store:
        assert store.model_timings(won.run_id)[0].float32_latency_ms == 1.0

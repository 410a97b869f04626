"""The search on real timings, with another CPU's estimate."""

import statistics

import numpy as np
import pytest

from benchmarks import recordings, replay
from farm.ir.machine import AVX512
from farm.search.cost_model import CostModel, TaskTimings


@pytest.fixture(scope="module")
def recording():
    return recordings.read()


def test_the_planner_beats_simpler_policies_and_needs_its_cost_model(recording):
    budgets = [trials * len(recording.tasks) for trials in replay.TRIALS_PER_TASK]
    random, by_estimate, untrained, planned = (
        statistics.mean(replay.mean_excess(recording.foreign(AVX512), policy, budgets, seeds=6))
        for policy in replay.POLICIES.values()
    )
    assert planned < min(random / 2, by_estimate, untrained)


def test_the_cost_model_picks_better_than_chance_for_a_task_it_never_saw(recording):
    model, tasks = CostModel(0), []
    for recorded in recording.foreign(AVX512).tasks:
        configs = list(recorded.timings)
        rows = model.encode(configs, [recorded.features[c] for c in configs], recorded.flops)
        tasks.append(TaskTimings(rows, np.log([recorded.seconds(config) for config in configs])))

    picked, chance = [], []
    for unseen in tasks:
        model.fit([timings for timings in tasks if timings is not unseen])
        loss = unseen.log_seconds - unseen.log_seconds.min()
        picked.append(loss[np.argsort(model.predict(unseen.rows))[:5]].mean())
        chance.append(loss.mean())
    assert statistics.mean(picked) < statistics.mean(chance) / 2


def test_a_recording_survives_being_written(recording, tmp_path):
    recordings.write(recording, tmp_path / "copy.jsonl")
    assert recordings.read(tmp_path / "copy.jsonl") == recording

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.ir.config import Config
from farm.records import Outcome
from farm.search.task_search import MAX_SAMPLES
from tests.support.landscapes import (
    DEFAULT,
    FASTEST,
    FLOPS_PER_ROW,
    IMPORTED,
    OTHER_FORMS,
    TILES,
    bowl,
    flat,
    planner_for,
    play,
    repeats,
    task,
    tile,
    trial,
    tried,
)

ONE = task(1000)
EVENTS = ["ask", "ask", "ask", "lose", 1e-3, 3e-3, Outcome.WRONG, Outcome.CRASHED]
NETWORK = [(task(1000 + 100 * layer), 1 + layer % 3) for layer in range(30)]


def test_defaults_come_first_and_the_heaviest_leads():
    light, often, heavy = task(100), task(300), task(1000)
    tasks = [(light, 1), (heavy, 1), (often, 5)]
    trials = play(planner_for(tasks), tasks, trials=3)
    assert [trial.task_id for trial in trials] == [often.id, heavy.id, light.id]
    assert {trial.config for trial in trials} == {DEFAULT}


def test_finds_the_bottom_of_a_bowl_in_a_fraction_of_its_space():
    planner = planner_for([(ONE, 1)])
    trials = play(planner, [(ONE, 1)])
    assert planner.finalists(ONE.id)[0] == FASTEST
    assert len(trials) < len(TILES) / 4


def test_trials_go_where_the_time_is():
    often, once, negligible = task(1000), task(1001), task(1)
    tasks = [(often, 20), (once, 1), (negligible, 1)]
    trials = play(planner_for(tasks), tasks)
    assert len(tried(trials, often)) > 2 * len(tried(trials, once)) > 2
    assert tried(trials, negligible) == [DEFAULT]


def test_a_noisy_network_finishes_by_itself_near_its_best():
    planner = planner_for(NETWORK)
    trials = play(planner, NETWORK, depth=16, noise=0.04)
    assert len(trials) < 20 * len(NETWORK)
    found = sum(count * bowl(task, planner.finalists(task.id)[0]) for task, count in NETWORK)
    assert found < 1.05 * sum(count * bowl(task, FASTEST) for task, count in NETWORK)


def test_a_second_template_gets_a_try_though_the_estimate_puts_it_behind():
    either = task(1000, "either")
    planner = planner_for([(either, 1)])
    play(planner, [(either, 1)], lambda _, c: 1e-4 if c in OTHER_FORMS else 1e-3)
    assert planner.finalists(either.id)[0] in OTHER_FORMS


def test_a_task_near_the_peak_stops_unless_another_algorithm_can_beat_it():
    either = task(1000, "either")
    tasks = [(ONE, 1), (either, 1)]
    trials = play(planner_for(tasks, peak_flops=FLOPS_PER_ROW / 0.97e-6), tasks, flat)
    assert tried(trials, ONE) == [DEFAULT]
    assert set(tried(trials, either)) & set(OTHER_FORMS)


def test_running_again_after_the_end_costs_nothing():
    history = play(planner_for(NETWORK[:8]), NETWORK[:8], depth=8, noise=0.04)
    assert planner_for(NETWORK[:8], history).finished


def test_running_again_with_a_budget_repeats_no_trial():
    tasks, history = NETWORK[:3], []
    for _ in range(3):
        history += play(planner_for(tasks, history), tasks, trials=50)
    assert len(history) == 150
    assert not repeats(history)


def test_a_task_that_another_model_tuned_costs_nothing_though_it_weighs_more_here():
    shared, new = NETWORK[0][0], task(77)
    history = play(planner_for(NETWORK[:8]), NETWORK[:8])
    tasks = [(shared, 9), (new, 10)]
    trials = play(
        planner_for(tasks, [t for t in history if t.task_id == shared.id]), tasks, depth=32
    )
    assert {trial.task_id for trial in trials} == {new.id}


def test_trials_of_a_retired_template_are_ignored():
    planner = planner_for([(ONE, 1)], [trial(ONE, Config.of("tile", 0, rows=4), 1e-9)])
    assert planner.best_seconds(ONE.id) is None
    assert planner.propose().config == DEFAULT


def test_keeps_many_devices_fed_with_one_task():
    planner = planner_for([(ONE, 1)])
    assert len({planner.propose().config for _ in range(128)}) == 128
    assert not planner.finished


def test_offers_every_config_once_and_then_nothing():
    tasks = [(ONE, 1), (task(5, "fixed"), 1)]
    planner = planner_for(tasks)
    trials = play(planner, tasks, trials=10_000, depth=64)
    assert len(trials) == len(TILES) + 1
    assert not repeats(trials)
    assert planner.finished


def test_a_withdrawn_default_is_offered_again():
    tasks = [(task(5, "fixed"), 1)]
    planner = planner_for(tasks)
    proposal = planner.propose()
    assert planner.propose() is None
    assert not planner.finished
    planner.withdraw(proposal)
    assert planner.propose() == proposal


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(EVENTS), st.integers(0, 9)), max_size=40))
def test_answers_in_any_order_lose_and_repeat_nothing(events):
    tasks = [(task(1000, "either"), 1), (task(900, "fixed"), 2), (task(800, "onnx"), 1)]
    by_id = {task.id: task for task, _ in tasks}
    planner, out, trials = planner_for(tasks), [], []
    for event, choice in events:
        if event == "ask":
            out += filter(None, [planner.propose()])
        elif out and event == "lose":
            planner.withdraw(out.pop(choice % len(out)))
        elif out:
            proposal = out.pop(choice % len(out))
            config = proposal.config or Config.of_trace([[], [proposal.seed]])
            trials.append(trial(by_id[proposal.task_id], config, event))
            planner.observe(proposal, trials[-1])
    for proposal in out:
        planner.withdraw(proposal)
    trials += play(planner, tasks, flat, depth=4)
    assert planner.finished
    assert not repeats(trials)
    assert all({DEFAULT, IMPORTED} & set(tried(trials, task)) for task, _ in tasks)


def test_searches_on_when_the_default_fails():
    planner = planner_for([(ONE, 1)])
    play(planner, [(ONE, 1)], lambda t, c: Outcome.CRASHED if c["rows"] == 1 else bowl(t, c))
    assert planner.best_seconds(ONE.id) < 1.2 * bowl(ONE, FASTEST)


def test_gives_up_when_everything_fails_and_tries_the_default_in_the_next_run():
    planner = planner_for([(ONE, 1)])
    history = play(planner, [(ONE, 1)], lambda *_: Outcome.BUILD_FAILED)
    assert len(history) <= 33
    assert planner.estimated_seconds() is None

    mended = planner_for([(ONE, 1)], history)
    assert play(mended, [(ONE, 1)])[0].config == DEFAULT
    assert mended.best_seconds(ONE.id) < bowl(ONE, DEFAULT)


def test_finalists_are_the_close_ones_and_the_default():
    timings = {DEFAULT: 2.0, tile(2, 1): 1.03, tile(3, 1): 1.0, tile(4, 1): 1.5}
    planner = planner_for([(ONE, 3)], [trial(ONE, *timing) for timing in timings.items()])
    assert planner.finalists(ONE.id) == [tile(3, 1), tile(2, 1), DEFAULT]
    assert planner.estimated_seconds() == pytest.approx(3.0)


def test_only_a_costly_imported_operator_is_sampled():
    costly, cheap = task(1000, "onnx"), task(10, "onnx")
    tasks = [(costly, 1), (cheap, 1), (task(5000, "fixed"), 1)]
    trials = play(planner_for(tasks), tasks, flat, trials=10_000, depth=8)
    assert tried(trials, cheap) == [IMPORTED]
    default, *sampled = tried(trials, costly)
    assert default == IMPORTED
    assert len({config.trace for config in sampled}) == MAX_SAMPLES - 1


def test_the_same_seed_samples_new_traces_in_a_later_run():
    tasks = [(task(1000, "onnx"), 1)]
    history = play(planner_for(tasks, seed=7), tasks, trials=6)
    assert not repeats(history + play(planner_for(tasks, history, seed=7), tasks, trials=6))


def test_the_same_seed_and_timings_give_the_same_search():
    tasks = [*NETWORK[:3], (task(900, "onnx"), 1)]
    first, second = (play(planner_for(tasks, seed=3), tasks, trials=60) for _ in range(2))
    assert [trial.config for trial in first] == [trial.config for trial in second]


def test_a_model_with_no_tasks_is_finished():
    planner = planner_for([])
    assert planner.finished
    assert planner.propose() is None

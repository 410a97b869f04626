from dataclasses import replace

from farm.ir.machine import AVX2, NEON
from farm.ir.task import Task
from farm.search import transfer
from tests.support.landscapes import (
    DEFAULT,
    FASTEST,
    SCOPE,
    bowl,
    planner_for,
    play,
    task,
    tile,
    trial,
    tried,
)

NEW = task(1000)


def won_by(config, task, machine=AVX2):
    scope = replace(SCOPE, device_class=str(machine))
    timings = {DEFAULT: 2.0, config: 1.0}
    return [(task, machine, trial(task, *timing, scope)) for timing in timings.items()]


def guesses(experience):
    return transfer.first_guesses(NEW, AVX2, transfer.precedents(experience))


def test_the_nearest_tasks_of_the_same_operator_give_the_guesses():
    sizes = {2: 10, 3: 1100, 4: 4000, 5: 700}
    experience = [row for rows, size in sizes.items() for row in won_by(tile(rows, 1), task(size))]
    experience += won_by(tile(6, 1), task(1000, "either"))
    assert guesses(experience) == [tile(3, 1), tile(5, 1), tile(4, 1)]


def test_a_similar_task_here_counts_for_more_than_the_same_task_on_other_registers():
    experience = won_by(tile(2, 1), NEW, NEON) + won_by(tile(3, 1), task(1500))
    assert guesses(experience) == [tile(3, 1), tile(2, 1)]


def test_a_default_that_met_no_rival_is_no_guess():
    assert guesses(won_by(FASTEST, task(900))[:1]) == []


def test_a_new_class_starts_from_another_but_takes_none_of_its_timings():
    planner = planner_for([(NEW, 1)], experience=won_by(FASTEST, NEW, NEON))
    assert planner.best_seconds(NEW.id) is None
    assert tried(play(planner, [(NEW, 1)], trials=2), NEW) == [DEFAULT, FASTEST]


def test_a_guess_outside_the_space_becomes_the_nearest_config_inside():
    planner = planner_for([(NEW, 1)], experience=won_by(tile(14, 60, 2), task(900)))
    assert play(planner, [(NEW, 1)], trials=2)[1].config == tile(12, 64, 2)


def test_a_resumed_task_gets_guesses_too():
    planner = planner_for([(NEW, 1)], [trial(NEW, DEFAULT, 1.0)], won_by(FASTEST, task(900)))
    assert planner.propose().config == FASTEST


def test_experience_that_the_templates_cant_read_is_passed_over():
    planner = planner_for([(NEW, 1)], experience=won_by(FASTEST, Task(NEW.operator, (), ())))
    assert len(play(planner, [(NEW, 1)], trials=5)) == 5


def test_another_size_needs_a_third_of_the_trials():
    known = [(task(1000 + 300 * layer), 1) for layer in range(6)]
    resized = [(task(510 + 150 * layer), 1) for layer in range(6)]
    by_id = {task.id: task for task, _ in known}
    experience = [(by_id[t.task_id], AVX2, t) for t in play(planner_for(known), known)]
    goal = 1.05 * sum(bowl(task, FASTEST) for task, _ in resized)

    def trials_needed(experience):
        planner = planner_for(resized, experience=experience)
        for trials in range(1, 500):
            play(planner, resized, trials=1)
            if (planner.estimated_seconds() or goal) < goal:
                return trials

    assert 3 * trials_needed(experience) <= trials_needed([])

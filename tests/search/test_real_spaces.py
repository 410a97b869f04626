from farm.backends import space
from farm.frontend import lowering
from farm.frontend.loading import load_model
from farm.ir.machine import AVX2, NEON
from farm.search.planner import Planner
from tests.support.landscapes import play, repeats, tried
from tests.support.networks import small_cnn


def as_estimated(machine):
    return lambda task, config: space.features(task, config, machine)["estimate"] * 1e-9


def test_one_class_warms_another_with_configs_that_it_can_build(tmp_path):
    kernels = lowering.lower(load_model(str(small_cnn(tmp_path / "small.onnx")))).kernels
    tasks = [(kernel.task, kernel.count) for kernel in kernels.values()]
    first = play(Planner(tasks, NEON), tasks, as_estimated(NEON), depth=8)
    experience = [(kernels[trial.task_id].task, NEON, trial) for trial in first]

    trials = play(Planner(tasks, AVX2, experience=experience), tasks, as_estimated(AVX2), depth=8)

    assert not repeats(trials)
    for task, _ in tasks:
        configs = tried(trials, task)
        assert configs[0] == space.default_config(task, AVX2)
        assert all(space.fits(task, config, AVX2) for config in configs)
    assert {"conv", "winograd"} <= {trial.config.template for trial in trials}

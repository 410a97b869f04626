"""Trials a minute against stock MetaSchedule with RPCRunner: same cores, model, tracker and device.

Each side is timed from the start of its search to its last trial: without loading the model, the
first import of the compiler, or building the whole model.

MetaSchedule's pace depends on its batch, since its builder starts anew for each, so it runs twice.
With farm's number of trials spread over all tasks, it gives a tuned model as farm does. With its
default batch it is faster, but those trials reach only a few tasks. Either would take long,
so both run on one sample of the tasks, taken evenly from the heaviest to the lightest.
"""

import argparse
import logging
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import ClassVar
from unittest import mock

from benchmarks import searches
from benchmarks.markdown import print_table
from farm.builds.builder import Built
from farm.coordinator.client import Farm
from farm.frontend.loading import load_model
from farm.frontend.model import Model
from farm.host import cores
from farm.tuning.trials import Pace

DEFAULT_BATCH = 64
Row = tuple[str, int, float]


class ClockedBuilder(searches.SearchBuilder):
    started: ClassVar[list[float]] = []

    def peak_kernel(self) -> Built:
        """A run's first build, which waits for the workers' imports."""
        built = super().peak_kernel()
        self.started.append(time.time())
        return built


def farm_rate(farm: Farm, model: Model, count: int) -> tuple[int, float, float]:
    """Trials, trials a minute, and the build cores that would keep the device busy."""
    with mock.patch.object(Pace, "note", autospec=True) as note:
        trials = searches.search(
            farm, model, ClockedBuilder, lambda now: now.trials >= count, compiles=True
        )
    building, timing = (sum(call.args[side] for call in note.call_args_list) for side in (1, 2))
    seconds = trials[-1].created - ClockedBuilder.started[-1]
    return len(trials), 60 * len(trials) / seconds, building / timing


def stock_rate(farm: Farm, model: Model, sampled: int, batch: Callable[[int], int]) -> Row:
    """`batch` gives the trials for each task, from the number of the model's tasks."""
    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx
    from tvm.s_tir import meta_schedule

    network = onnx.ModelProto()
    network.CopyFrom(model.graph)
    for name, weight in model.weights.items():
        network.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    device_class = farm.devices()[0].device_class
    assert device_class
    target = tvm.target.Target(device_class.target.for_tvm(1))
    with target:
        module = relax.get_pipeline("zero")(from_onnx(network))
    tasks = meta_schedule.relax_integration.extract_tasks(module, target)
    flops = tvm.s_tir.analysis.estimate_tir_flops
    tasks = sorted(tasks, key=lambda task: -task.weight * flops(task.dispatched[0]))
    count = batch(len(tasks))
    tasks = tasks[:: math.ceil(len(tasks) / sampled)]
    host, port = farm.tracker
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder, mock.patch("builtins.print"):
        contexts, weights = meta_schedule.relax_integration.extracted_tasks_to_tune_contexts(
            tasks, folder, num_threads=cores.available(), seed=1
        )
        rpc = meta_schedule.runner.RPCConfig(host, port, "local", session_timeout_sec=60)
        started = time.time()
        database = meta_schedule.tune_tasks(
            tasks=contexts,
            task_weights=weights,
            work_dir=folder,
            max_trials_global=count * len(tasks),
            max_trials_per_task=count,
            num_trials_per_iter=count,
            builder=meta_schedule.builder.LocalBuilder(
                max_workers=cores.available(), timeout_sec=300
            ),
            runner=meta_schedule.runner.RPCRunner(rpc, max_workers=1),
        )
        seconds = time.time() - started
        records = database.get_all_tuning_records()
    if not any(float(record.run_secs[0]) < 1e9 for record in records):
        sys.exit("None of MetaSchedule's trials succeeded.")
    return f"MetaSchedule, in batches of {count}", len(records), 60 * len(records) / seconds


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark stock", description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--stock-tasks", type=int, default=6, help="the size of the sample")
    options = parser.parse_args(argv)
    model = load_model(options.model, random_weights=not options.model.endswith(".onnx"))
    with searches.new_farm({"name": "here", "key": "local", "via": "local", "threads": 1}) as farm:
        trials, ours, build_cores = farm_rate(farm, model, options.trials)
        spread = stock_rate(
            farm, model, options.stock_tasks, lambda tasks: math.ceil(trials / tasks)
        )
        default = stock_rate(farm, model, options.stock_tasks, lambda _: DEFAULT_BATCH)
    print_table(
        ["Tuner", "Trials", "Trials a minute", "farm over it"],
        [
            [name, count, f"{rate:.1f}", f"{ours / rate:.1f}"]
            for name, count, rate in (spread, default, ("farm", trials, ours))
        ],
    )
    print(f"Build cores that keep one such device busy: {build_cores:.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])

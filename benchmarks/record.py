"""Records timings of some networks' heaviest tasks on this machine, for `replay`."""

import argparse
import random
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import recordings, subjects
from benchmarks.kernel_timing import GpuTimer, KernelTimer
from benchmarks.markdown import print_table
from benchmarks.recordings import RecordedTask, Recording
from farm import backends
from farm.backends import space
from farm.devices.local import local_class
from farm.frontend import lowering
from farm.host import install
from farm.ir.config import Config
from farm.ir.target import BACKEND_NAMES


def sample(configs: Sequence[Config], size: int) -> list[Config]:
    """A quarter from the head of the prior, where most winners are, and a draw from the rest."""
    size = min(size, len(configs))
    head = max(size // 4, 1)
    drawn = random.Random(0).sample(range(head, len(configs)), size - head)
    return [configs[index] for index in (*range(head), *sorted(drawn))]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark record", description=__doc__)
    parser.add_argument("networks", nargs="+")
    parser.add_argument("--tasks", type=int, default=4, help="of each network")
    parser.add_argument("--configs", type=int, default=64, help="for each task")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each config")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--backend", choices=BACKEND_NAMES, default="cpu")
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)

    device_class = local_class(backend=options.backend)
    machine = backends.machine_for(device_class.target, 1)
    chosen, kernels = [subjects.subject(name, options.work) for name in options.networks], []
    for subject in chosen:
        own = lowering.lower(subject.load(), machine).kernels.values()
        kernels += sorted(own, key=lambda k: -k.count * k.task.flops())[: options.tasks]
    timer = GpuTimer(device_class.target) if machine.gpu else KernelTimer(device_class.target, 1)
    tasks = []
    for kernel in kernels:
        task = kernel.task
        print(f"Timing {task.label()}", file=sys.stderr)
        configs = sample(space.configs(task, machine), options.configs)
        features = {config: space.features(task, config, machine) for config in configs}
        timings = timer.measure(kernel, configs, options.rounds)
        tasks.append(RecordedTask(task, kernel.count, task.flops(), timings, features))

    names = ", ".join(subject.name for subject in chosen)
    about = f"{names} on {device_class.description}, 1 thread, TVM {install.check_install()}"
    recordings.write(Recording(about, machine, tasks), options.output)
    print_table(
        ["Task", "Configs", "Default, ms", "Best", "Worst"],
        [
            [recorded.task.label(), len(times)]
            + [f"{seconds * 1e3:.2f}" for seconds in (times[0], min(times), max(times))]
            for recorded in tasks
            if (times := [recorded.seconds(config) for config in recorded.timings])
        ],
    )


if __name__ == "__main__":
    main(sys.argv[1:])

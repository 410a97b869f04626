"""How long to wait for a device, a kernel or a build."""

from dataclasses import dataclass

from farm.ir.program import Program
from farm.ir.task import Task

# A kernel that takes this many times its task's best time is as good as endless.
ENDLESS_FACTOR = 50
# Until a task has a timing. An emulated board manages several times this.
SLOWEST_FLOPS = 5e6
# Seconds for a driver to compile one task's kernels. Some leave part of it to the first call.
DRIVER_SECONDS = 45.0


@dataclass(frozen=True)
class Timeouts:
    """A run's time limits, in seconds. Those for kernels grow with the task's own timings."""

    # For a device, when none is left. Ten times this while devices are busy or cooling.
    device: float = 120.0
    # For any answer from a device.
    answer: float = 15.0
    # A lease takes no new work after this, so that other users get their turn.
    lease: float = 10.0
    # A lease without work is given back.
    idle: float = 1.0
    # Before a config that was running when its device went silent runs again. Devices tend to
    # go together, and that must not count twice.
    retry: float = 2.0
    build: float = 120.0

    def for_kernel(self, calls: int, best_seconds: float | None, flops: int) -> float:
        each = ENDLESS_FACTOR * best_seconds if best_seconds else flops / SLOWEST_FLOPS
        return self.answer + calls * each

    def for_pass(self, program: Program, has_driver: bool) -> float:
        """For a model that may never have run."""
        work = sum(kernel.count * work_of(kernel.task) for kernel in program.kernels.values())
        return self.for_kernel(1, None, work) + has_driver * DRIVER_SECONDS * len(program.kernels)


def work_of(task: Task) -> int:
    """In flops, with a byte moved counting as one, for the kernels that only move."""
    return task.flops() + task.traffic()

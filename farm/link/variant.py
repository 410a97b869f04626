"""One of the things that a library holds."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from farm.backends import machine_for, space
from farm.ir.config import Config
from farm.ir.program import Kernel, Program
from farm.ir.target import Target


def suits(kernel: Kernel, config: Config, target: Target, threads: int) -> bool:
    return space.fits(kernel.task, config, machine_for(target, threads))


@dataclass(frozen=True)
class Part:
    """One kernel of a library. Those of one name have the same code."""

    kernel: Kernel
    config: Config
    target: Target
    threads: int

    @property
    def name(self) -> str:
        # A library's code for SME2 shares its other kernels with the code that it falls back to.
        plain = self.target.without_matrix_unit()
        is_plain = plain == self.target or suits(self.kernel, self.config, plain, self.threads)
        target = plain if is_plain else self.target
        identity = self.kernel.task.id, self.config.text, target, self.threads
        return f"kernel_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Variant:
    """A model at one set of input shapes, for one target and thread count.

    `cores` are the Arm part numbers of the cores that it was tuned on. They tell apart, at load,
    classes that have the same features.
    """

    program: Program
    configs: Mapping[str, Config]
    target: Target
    threads: int
    cores: tuple[int, ...] = ()

    def all_configs(self) -> dict[str, Config]:
        """By task. One that has no config takes its default."""
        machine = machine_for(self.target, self.threads)
        return {
            task_id: self.configs.get(task_id) or space.default_config(kernel.task, machine)
            for task_id, kernel in self.program.kernels.items()
        }

    def parts(self) -> list[Part]:
        """Those that are compiled on the host, and not by the device's driver."""
        return [
            Part(self.program.kernels[task_id], config, self.target, self.threads)
            for task_id, config in self.all_configs().items()
            if not space.owner(config).compiles_on_device
        ]

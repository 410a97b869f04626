"""What every back end provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from farm.backends.driver import Driver
from farm.backends.signature import Candidate
from farm.backends.template import Template
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.program import Kernel, Program
from farm.ir.target import PROCESSORS, Target
from farm.ir.task import Task


class CompileError(Exception):
    """A failure that says whose fault it is. It counts against the config, unlike the host's."""


class Backend(ABC):
    """A kind of processor, with the templates and the code generator for it.

    A task for which it has no template runs on the CPU. Only the methods that compile may import
    TVM, so that reports and the search start at once.
    """

    name: ClassVar[str]
    templates: ClassVar[Mapping[str, type[Template]]]
    longest_epilogue: ClassVar[int] = 32  # steps
    computes_on_integers: ClassVar[bool]  # Otherwise a quantised layer computes on floats.
    keeps_caches: ClassVar[bool]  # Then a kernel's time depends on the kernels before it.
    driver: ClassVar[Driver | None] = None

    @property
    def processor(self) -> str:
        return PROCESSORS[self.name]

    @property
    def compiles_on_device(self) -> bool:
        """Then a kernel's code is source text, and loading it may take seconds."""
        return self.driver is not None

    def templates_for(self, task: Task, machine: Machine) -> list[Template]:
        kinds = (kind for kind in self.templates.values() if task.op in kind.ops)
        return [template for kind in kinds if (template := kind.of(task, machine)).computes()]

    def usual_config(self, task: Task, machine: Machine) -> Config | None:
        """The default, where estimates are too rough to choose one or to rule any config out."""
        return None

    def settled(self, kind: str) -> bool | None:
        """Whether alternatives of this kind are always taken or never. None leaves it to a plan."""
        return None

    def notices(self, program: Program, machine: Machine) -> tuple[str, ...]:
        """What a user should know about how the program runs."""
        return ()

    @abstractmethod
    def sums_in_float16(self, machine: Machine) -> bool:
        """Whether float16 layers also compute in float16, which adds to their error."""

    @abstractmethod
    def compile(
        self, kernel: Kernel, config: Config, template: Template, target: Target, name: str | None
    ) -> Candidate:
        """A library's function of this name or, with no name, a kernel to be timed alone.

        Both trust their arguments. Raises CompileError.
        """

    def sample_config(self, kernel: Kernel, target: Target, threads: int, seed: int) -> Config:
        """A random config for a kernel from TVM's importer, which has no template to list them."""
        raise ValueError(f"the {self.name} back end takes no imported kernels")

    @abstractmethod
    def peak_kernel(self, target: Target, machine: Machine) -> Candidate:
        """A kernel that computes as fast as the machine can."""

    @abstractmethod
    def peak_flops(self, machine: Machine) -> int:
        """Of one call of the peak kernel."""

"""What every back end provides."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

from farm.backends.signature import Packing, Parameter
from farm.backends.template import Template
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.program import Kernel, Program
from farm.ir.strides import Array
from farm.ir.target import Target
from farm.ir.task import Task


class CompileError(Exception):
    """A failure that says whose fault it is. It counts against the config, unlike the host's."""


class Backend(ABC):
    """A kind of processor, with the templates and the code generator for it.

    Only the methods that compile may import TVM, so that reports and the search start at once.
    """

    name: ClassVar[str]
    templates: ClassVar[Mapping[str, type[Template]]]
    longest_epilogue: ClassVar[int]  # steps
    processor: ClassVar[str] = "CPU"
    computes_on_integers: ClassVar[bool] = True
    keeps_caches: ClassVar[bool] = True
    compiles_on_device: ClassVar[bool] = False

    def sums_in_float16(self, machine: Machine) -> bool:
        return "fullfp16" in machine.features

    def notices(self, program: Program, machine: Machine) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def machine_for(self, target: Target, threads: int) -> Machine: ...

    def templates_for(self, task: Task, machine: Machine) -> Sequence[type[Template]]:
        return [kind for kind in self.templates.values() if task.op in kind.ops]

    def settled(self, kind: str) -> bool | None:
        """Whether alternatives of this kind are always taken or never. None leaves it to a plan."""
        return None

    @abstractmethod
    def compile(
        self,
        name: str,
        kernel: Kernel,
        template: Template,
        config: Config,
        target: Target,
        for_timing: bool = False,
    ) -> Any:
        """A TVM module with one function, which trusts its arguments. Raises CompileError.

        One that is `for_timing` has `signature.with_cold_weights`.
        """

    @abstractmethod
    def pack(self, packing: Packing, weights: Array, machine: Machine) -> Array:
        """Runs the packing on this host."""

    @abstractmethod
    def packer(self, packing: Packing, size: int, dtype: str, machine: Machine) -> Hashable:
        """The code that packs `size` weights. It equals another's if it does the same."""

    @abstractmethod
    def compile_packers(self, packers: Mapping[str, Any], target: Target) -> Any:
        """A TVM module with a function of each name, from the weights to the packed buffer."""

    @abstractmethod
    def peak_kernel(
        self, name: str, target: Target, machine: Machine
    ) -> tuple[Any, list[Parameter]]:
        """A module whose one function computes as fast as the machine can, and its parameters."""

    @abstractmethod
    def peak_flops(self, machine: Machine) -> int:
        """Of one call of the peak kernel."""

"""A model as a sequence of kernel calls over flat buffers."""

from collections.abc import Mapping
from dataclasses import dataclass

from farm.ir.strides import Array
from farm.ir.task import Operand, Task


@dataclass(frozen=True)
class Kernel:
    """A task, how often the model calls it, and the ONNX nodes of its first call.

    `source` is set where TVM's importer lowered the task; see `ImportedFunction`.
    """

    task: Task
    count: int = 1
    nodes: tuple[str, ...] = ()
    source: bytes | None = None


@dataclass(frozen=True)
class Call:
    """One call of a task. `inputs` are the buffers of its inputs, then of its tail's operands."""

    task: Task
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Port:
    """An input or output of a program: its buffer, and what is seen of that."""

    buffer: int
    view: Operand


@dataclass(frozen=True)
class Program:
    """`offers` has the alternatives of each decision that the passes made, the default first.

    `choices` has those that were taken in a default's place. With a config for each kernel, they
    are the plan that a selection stores.
    """

    kernels: dict[str, Kernel]
    calls: tuple[Call, ...]
    constants: Mapping[int, Array]
    inputs: Mapping[str, Port]
    outputs: tuple[Port, ...]
    offers: Mapping[str, tuple[str, ...]]
    choices: Mapping[str, str]
    output_names: tuple[str, ...] = ()

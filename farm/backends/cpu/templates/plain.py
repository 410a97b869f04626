"""Templates with no knobs, for the operators that bring their own code."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from farm.backends.cpu.template import CpuTemplate
from farm.backends.template import Template
from farm.ir.config import Config
from farm.operators import COMPUTATIONS
from farm.operators.plain import PlainComputation

if TYPE_CHECKING:
    from farm.backends.cpu.finisher import Finisher
    from farm.loops.emitter import Emitter, Pointer


class ImportedTemplate(Template):
    """The default schedule of an operator that TVM's importer lowers."""

    name = "default"
    ops = ("onnx",)


class Plain(CpuTemplate):
    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        assert isinstance(self.task.operator, PlainComputation)
        if not self.task.operator.only_moves:
            inputs = [each.widening() if each.itemsize < 4 else each for each in inputs]
        self.task.operator.emit(e, self.task, inputs, finish)


def templates() -> list[type[Template]]:
    ops = collections.defaultdict(list)
    for op, kind in COMPUTATIONS.items():
        if issubclass(kind, PlainComputation):
            ops[kind.template_name()].append(op)
    return [type(name, (Plain,), {"name": name, "ops": tuple(own)}) for name, own in ops.items()]

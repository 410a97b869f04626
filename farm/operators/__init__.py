"""The operators. A file defines some, and its `RULES` say which ONNX nodes they compute."""

import importlib
from collections.abc import Mapping
from typing import Any

from farm.ir.operator import Computation
from farm.ir.task import Operand, Step, Tail, Task
from farm.operators.onnx_node import Rule

_FILES = (
    "arithmetic",
    "coded_matmul",
    "concat",
    "conv",
    "copy",
    "gather",
    "imported",
    "layer_norm",
    "matmul",
    "pool",
    "quantize",
    "reduce",
    "resize",
    "softmax",
    "views",
)
_MODULES = [importlib.import_module(f"{__name__}.{file}") for file in _FILES]

RULES: dict[str, Rule] = {
    op_type: rule for module in _MODULES for op_type, rule in getattr(module, "RULES", {}).items()
}
COMPUTATIONS: dict[str, type[Computation]] = {
    kind.name: kind
    for module in _MODULES
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Computation) and hasattr(kind, "name")
}


def task_from_json(data: Mapping[str, Any]) -> Task:
    """Rebuilds what `Task.to_json` gave. Data from outside needs validating first."""
    tail, shape = data["tail"], tuple(data["shape"])
    return Task(
        COMPUTATIONS[data["op"]].from_attributes(_with_tuples(data["attributes"]), shape),
        tuple(Operand(**_with_tuples(operand)) for operand in data["inputs"]),
        shape,
        Tail(
            tuple(Operand(**_with_tuples(operand)) for operand in tail["operands"]),
            tuple(Step(**_with_tuples(step)) for step in tail["steps"]),
            tuple(tail["outputs"]),
        ),
    )


def _with_tuples(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}

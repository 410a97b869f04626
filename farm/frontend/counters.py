"""The number of iterations of a `while` loop whose integer counters start as constants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from farm.ir.graph import Node, Value
from farm.ir.strides import Array
from farm.operators.arithmetic import Pointwise
from farm.operators.steps import STEPS
from farm.operators.typed_steps import as_type
from farm.operators.views import View

_MOST_TURNS, _MOST_STEPS = 2**16, 2**19  # that are followed before the model runs


@dataclass(frozen=True)
class Count:
    """Unless it `is_exact`, the data may end the loop sooner."""

    turns: int
    is_exact: bool


@dataclass(frozen=True)
class Carried:
    """A variable of a loop, with its value for the first turn and for the next."""

    first: Value
    following: Value


def count_turns(
    nodes: Sequence[Node],
    constants: Mapping[Value, Array],
    number: Value,
    carried: Mapping[Value, Carried],
    goes_on: Value,
) -> Count | None:
    """`nodes` are one turn, whose `number` starts at 0, and which gives the flag `goes_on`."""
    producers = {node.outputs[0]: node for node in nodes if _is_exact(node)}
    conditions = _conditions(goes_on, producers)
    needs = {each: _needs(each, producers, constants, number, carried) for each in conditions}
    known = {condition: needed for condition, needed in needs.items() if needed is not None}
    needed = set().union(*known.values())
    steps = [node for value, node in producers.items() if value in needed]
    variables = needed & carried.keys()
    values = {value: constants[value] for value in needed & constants.keys()}
    values |= {variable: constants[carried[variable].first] for variable in variables}
    for turn in range(min(_MOST_TURNS, _MOST_STEPS // max(len(steps), 1)) if known else 0):
        values[number] = np.array(turn, np.int64)
        for node in steps:
            values[node.outputs[0]] = _meaning(node, [values[each] for each in node.inputs])
        if not all(values[condition].item() for condition in known):
            return Count(turn + 1, len(known) == len(needs))
        values |= {variable: values[carried[variable].following] for variable in variables}
    return None


def _is_exact(node: Node) -> bool:
    operator = node.operator
    is_typed = isinstance(operator, Pointwise) and STEPS[operator.step].typed
    return is_typed or isinstance(operator, View)


def _conditions(flag: Value, producers: Mapping[Value, Node]) -> list[Value]:
    """The flags that must all be true for this one to be."""
    found, pending, seen = [], [flag], set()
    while pending:
        if (flag := pending.pop()) in seen:
            continue
        seen.add(flag)
        node = producers.get(flag)
        joins = node and (not isinstance(node.operator, Pointwise) or node.operator.step == "and")
        if node and joins and all(max(each.shape, default=1) == 1 for each in node.inputs):
            pending += node.inputs
        else:
            found.append(flag)
    return found


def _needs(
    value: Value,
    producers: Mapping[Value, Node],
    constants: Mapping[Value, Array],
    number: Value,
    carried: Mapping[Value, Carried],
) -> set[Value] | None:
    """All that it is computed from, in any turn. None if the data is among that."""
    needed, pending = set(), [value]
    while pending:
        if (value := pending.pop()) in needed:
            continue
        needed.add(value)
        if value in producers:
            pending += producers[value].inputs
        elif value in carried and carried[value].first in constants:
            pending.append(carried[value].following)
        elif value not in constants and value != number:
            return None
    return needed


@np.errstate(all="ignore")
def _meaning(node: Node, arrays: Sequence[Array]) -> Array:
    if isinstance(node.operator, View):
        return node.operator.meaning(*arrays)
    assert isinstance(node.operator, Pointwise)
    return as_type(STEPS[node.operator.step].meaning(*arrays), node.operator.dtype)

"""If, Loop and Scan: folded where their conditions are constant, and run where they are not."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from farm.frontend.counters import Carried, count_turns
from farm.frontend.fixed import MOST_ELEMENTS
from farm.frontend.open_node import OpenNode
from farm.frontend.padded import Padded, Size, padded
from farm.frontend.sequences import Named, tensor
from farm.ir.graph import Value
from farm.ir.program import Control
from farm.operators import control
from farm.operators.control import Turn, Variable
from farm.operators.onnx_node import Invalid, Unsupported

# Imports a node's subgraph on these inputs, and gives its outputs.
Body = Callable[[onnx.GraphProto, Sequence[Named]], Sequence[Named]]

_MOST_UNROLLED = 256  # turns


def _whole(node: OpenNode, values: Sequence[Named | None]) -> list[Value]:
    return [node.padding.whole(tensor(value)) for value in values]


def _if(node: OpenNode, body: Body) -> Sequence[Named]:
    op, graph, padding = node.op, node.op.graph, node.padding
    flag = op("Reshape", node.padding.whole(node[0]), [])
    branches = node.get("then_branch"), node.get("else_branch")
    if flag in graph.constants:
        return body(branches[not graph.constants[flag]], [])
    first, origin, taken = len(graph.nodes), graph.origin, []
    for branch, holds in zip(branches, (True, False), strict=True):
        try:
            results = [padded(tensor(result)) for result in body(branch, [])]
        except Invalid as reason:  # as where a model has a branch for each size of input
            del graph.nodes[first:]
            message = f"the branch for this data can't run at these shapes ({reason})"
            control.require(graph, op("Xor", flag, np.array(holds)), message)
            return body(branches[holds], [])
        taken.append((graph.nodes[first:], results))
        del graph.nodes[first:]

    graph.origin = origin
    merged = [_merged(node, pair) for pair in zip(*(results for _, results in taken), strict=True)]
    otherwise, end = control.new_label(graph), control.new_label(graph)
    control.steer(graph, Control("goto", label=otherwise), flag)
    for (nodes, results), following in zip(taken, (otherwise, end), strict=True):
        graph.nodes += nodes
        for whole, own in zip(merged, results, strict=True):
            sizes = [op("Identity", own.sizes[axis]) for axis in whole.open_axes]
            values = [padding.in_room(own.value, whole.value.shape), *sizes]
            control.assign(
                graph, [whole.value, *(s for s in whole.sizes if isinstance(s, Value))], values
            )
        if following == otherwise:
            control.steer(graph, Control("goto", label=end))
        control.steer(graph, Control("label", label=following))
    return [padding.tensor(whole.value, whole.sizes) for whole in merged]


def _merged(node: OpenNode, results: Sequence[Padded]) -> Padded:
    """Variables that can hold the result of either branch."""
    graph, (first, second) = node.op.graph, results
    if len(first.sizes) != len(second.sizes):
        raise Unsupported("its branches give results of different ranks")
    room = tuple(map(max, first.value.shape, second.value.shape))
    sizes: list[Size] = []
    for one, other, most in zip(first.sizes, second.sizes, room, strict=True):
        if isinstance(one, int) and one == other:
            sizes.append(one)
        else:
            sizes.append(size := graph.add(Variable((), "int64")))
            node.op.bounds.narrow(size, 0, most)
    return Padded(graph.add(Variable(room, first.value.dtype)), tuple(sizes))


def _loop(node: OpenNode, body: Body) -> Sequence[Named]:
    """One that carries a sequence, or a shape that changes, can only be unrolled."""
    graph, first = node.op.graph, len(node.op.graph.nodes)
    turns = node.sizes(0)
    try:
        return _run_loop(node, body, turns)
    except Unsupported:
        if not (turns and isinstance(turns[0], int) and turns[0] <= _MOST_UNROLLED):
            raise
        del graph.nodes[first:]
        if unrolled := _unrolled(node, body, turns[0]):
            return unrolled
        raise


def _carried(node: OpenNode) -> list[Named]:
    given = enumerate(node.inputs_from(2), 2)
    return [each or node.sequences[at] for at, each in given]


def _run_loop(node: OpenNode, body: Body, turns: Sequence[Size]) -> Sequence[Named]:
    op, graph, subgraph = node.op, node.op.graph, node.get("body")
    initial = _whole(node, _carried(node))
    true, start = op("Identity", np.array(True)), _starts(node)
    most = min(op.bounds[op("Identity", turns[0])][1].item(), 2**62) if turns else 2**62
    planned: Size | None = None  # turns, if the data can't end the loop before those

    def is_true(flag: Value) -> bool:
        return flag in graph.constants and bool(graph.constants[flag].item())

    def goes_on(number: Value, carried: Sequence[Value]) -> Value:
        return op("And", op("Less", number, turns[0]), carried[0]) if turns else carried[0]

    def turn(number: Value, carried: Sequence[Value]) -> Turn:
        nonlocal planned, most
        op.bounds.narrow(number, 0, max(most, 1))
        first = len(graph.nodes)
        flag, *results = _whole(node, body(subgraph, [number, true, *carried[1:]]))
        following, stacked = results[: len(initial)], results[len(initial) :]
        _check_carried(initial, following)
        if is_true(flag):
            planned = turns[0] if turns else None
        elif stacked:
            variables = dict(zip(carried[1:], map(Carried, initial, following), strict=True))
            if count := count_turns(graph.nodes[first:], graph.constants, number, variables, flag):
                most = min(most, count.turns)
                is_exact = count.is_exact and all(isinstance(each, int) for each in turns)
                planned = int(most) if is_exact else None
        if any(most * math.prod(value.shape) > MOST_ELEMENTS for value in stacked):
            raise Unsupported("it stacks a result of each iteration, and their number has no bound")
        return Turn([op("Reshape", flag, []), *following], stacked, max(int(most), 0))

    count, last = control.loop(op.graph, [start, *initial], goes_on, turn, max(int(most), 0))
    op.bounds.narrow(count, 0, max(most, 1))
    size = node.padding.size("Max", planned, 0) if planned is not None and is_true(start) else count
    stacks = (node.padding.tensor(s, (size, *s.shape[1:])) for s in last.stacked)
    return [*last.carried[1:], *stacks]


def _starts(node: OpenNode) -> Value:
    return node.op(
        "Reshape", node.padding.whole(node.optional(1)) if node.optional(1) else np.array(True), []
    )


def _unrolled(node: OpenNode, body: Body, turns: int) -> Sequence[Named] | None:
    op, constants, flag = node.op, node.op.graph.constants, _starts(node)
    carried, stacked = _carried(node), []
    for number in range(turns):
        if flag not in constants:
            return None
        if not constants[flag].item():
            break
        goes_on, *results = body(node.get("body"), [op("Identity", number), flag, *carried])
        (flag,), carried = _whole(node, [goes_on]), results[: len(carried)]
        stacked.append([op("Unsqueeze", x, [0]) for x in _whole(node, results[len(carried) :])])
    stacks = [op("Concat", *parts, axis=0) for parts in zip(*stacked, strict=True)]
    return [*carried, *stacks] if stacked else None


def _scan(node: OpenNode, body: Body) -> Sequence[Named]:
    op, inputs, count = node.op, _whole(node, node.inputs_from(0)), node.get("num_scan_inputs")
    initial = inputs[:-count]

    def setting(name: str, number: int) -> int:
        return int((node.get(f"scan_{name}") or [0] * (number + 1))[number])

    def directed(value: Value, is_reverse: int) -> Value:
        return (
            op("Slice", value, [-1], [-len(value.shape) - value.shape[0]], [0], [-1])
            if is_reverse
            else value
        )

    def moved(value: Value, source: int, destination: int) -> Value:
        order = list(range(len(value.shape)))
        order.insert(destination % len(value.shape), order.pop(source))
        return op("Transpose", value, perm=order)

    scanned = [
        directed(moved(value, setting("input_axes", at), 0), setting("input_directions", at))
        for at, value in enumerate(inputs[-count:])
    ]

    def turn(number: Value, carried: Sequence[Value]) -> Turn:
        given = [*carried, *(op("Gather", value, number) for value in scanned)]
        results = _whole(node, body(node.get("body"), given))
        _check_carried(initial, results[: len(initial)])
        return Turn(results[: len(initial)], results[len(initial) :])

    last = control.repeat(op.graph, scanned[0].shape[0], initial, turn)
    stacks = (
        moved(directed(stack, setting("output_directions", at)), 0, setting("output_axes", at))
        for at, stack in enumerate(last.stacked)
    )
    return [*last.carried, *stacks]


def _check_carried(before: Sequence[Value], after: Sequence[Value]) -> None:
    if [value.shape for value in before] != [value.shape for value in after]:
        raise Unsupported("a value that it carries changes its shape between iterations")


RULES = {"If": _if, "Loop": _loop, "Scan": _scan}

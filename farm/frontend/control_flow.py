"""If, Loop and Scan: folded where their conditions are constant, and run where they are not."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from farm.frontend.fixed import MOST_ELEMENTS
from farm.frontend.lone_node import Invalid, Unsupported
from farm.frontend.open_node import OpenNode
from farm.frontend.padded import Padded, Size, Tensor, padded
from farm.ir.graph import Value
from farm.ir.program import Control
from farm.operators import control
from farm.operators.control import Turn, Variable

# Imports a node's subgraph on these inputs, and gives its outputs.
Body = Callable[[onnx.GraphProto, Sequence[Tensor]], Sequence[Tensor]]

_MOST_UNROLLED = 256  # turns


def _if(node: OpenNode, body: Body) -> Sequence[Tensor]:
    op, graph, padding = node.op, node.op.graph, node.padding
    flag = op("Reshape", node.padding.whole(node.inputs[0]), [])
    branches = node.get("then_branch"), node.get("else_branch")
    if flag in graph.constants:
        return body(branches[not graph.constants[flag]], [])
    first, origin, taken = len(graph.nodes), graph.origin, []
    for branch, holds in zip(branches, (True, False), strict=True):
        try:
            results = list(map(padded, body(branch, [])))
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
    """Variables that can hold either."""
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


def _loop(node: OpenNode, body: Body) -> Sequence[Tensor]:
    """One whose shapes change from turn to turn can only be unrolled."""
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


def _run_loop(node: OpenNode, body: Body, turns: Sequence[Size]) -> Sequence[Tensor]:
    op, subgraph, initial = (
        node.op,
        node.get("body"),
        list(map(node.padding.whole, node.inputs[2:])),
    )
    true, start = op("Identity", np.array(True)), _starts(node)
    most = min(op.bounds[op("Identity", turns[0])][1].item(), 2**62) if turns else 2**62
    always = [start in op.graph.constants and bool(op.graph.constants[start])]

    def goes_on(number: Value, carried: Sequence[Value]) -> Value:
        return op("And", op("Less", number, turns[0]), carried[0]) if turns else carried[0]

    def turn(number: Value, carried: Sequence[Value]) -> Turn:
        op.bounds.narrow(number, 0, max(most, 1))
        flag, *results = map(node.padding.whole, body(subgraph, [number, true, *carried[1:]]))
        always.append(flag in op.graph.constants and bool(op.graph.constants[flag]))
        following, stacked = results[: len(initial)], results[len(initial) :]
        _check_carried(initial, following)
        if any(most * math.prod(value.shape) > MOST_ELEMENTS for value in stacked):
            raise Unsupported("it stacks a result of each turn, and their number has no bound")
        return Turn([op("Reshape", flag, []), *following], stacked)

    count, last = control.loop(op.graph, [start, *initial], goes_on, turn, max(int(most), 0))
    size = node.padding.size("Max", turns[0], 0) if turns and all(always) else count
    stacks = (node.padding.tensor(s, (size, *s.shape[1:])) for s in last.stacked)
    return [*last.carried[1:], *stacks]


def _starts(node: OpenNode) -> Value:
    return node.op(
        "Reshape", node.padding.whole(node.optional(1)) if node.optional(1) else np.array(True), []
    )


def _unrolled(node: OpenNode, body: Body, turns: int) -> Sequence[Tensor] | None:
    op, constants, flag = node.op, node.op.graph.constants, _starts(node)
    carried, stacked = list(filter(None, node.inputs[2:])), []
    for number in range(turns):
        if flag not in constants:
            return None
        if not constants[flag].item():
            break
        goes_on, *results = body(node.get("body"), [op("Identity", number), flag, *carried])
        flag, carried = node.padding.whole(goes_on), results[: len(carried)]
        stacked.append(
            [op("Unsqueeze", node.padding.whole(each), [0]) for each in results[len(carried) :]]
        )
    stacks = [op("Concat", *parts, axis=0) for parts in zip(*stacked, strict=True)]
    return [*carried, *stacks] if stacked else None


def _scan(node: OpenNode, body: Body) -> Sequence[Tensor]:
    op, inputs, count = (
        node.op,
        list(map(node.padding.whole, node.inputs)),
        node.get("num_scan_inputs"),
    )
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
        results = list(map(node.padding.whole, body(node.get("body"), given)))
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
        raise Unsupported("a value that it carries changes its shape from turn to turn")


RULES = {"If": _if, "Loop": _loop, "Scan": _scan}

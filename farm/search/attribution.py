"""Finds which of the compiler's alternatives made one plan of a model faster than another."""

import collections
from collections.abc import Hashable, Iterator

from farm.ir.program import WHOLE_MODEL, Call, Program
from farm.ir.strides import Array
from farm.search import ties

# A decision is changed only if its own calls gain this much, and more than their timing noise.
GAIN = 0.01

_Step = tuple[int, int]  # which program, and where in it


def better_flipped(
    program: Program, seconds: Array, rival: Program, rival_seconds: Array
) -> Iterator[str]:
    """The decisions that are faster the rival's way. The seconds are by round and step."""
    flipped = sorted(program.choices.keys() ^ rival.choices.keys())
    for decisions, steps in _groups((program, rival), flipped):
        before, after = (
            table[:, [at for own, at in steps if own == side]].sum(1)
            for side, table in enumerate((seconds, rival_seconds))
        )
        if ties.ratio(after, before).wins(GAIN):
            yield from (decision for decision in decisions if decision in program.offers)


def _groups(
    programs: tuple[Program, Program], decisions: list[str]
) -> Iterator[tuple[list[str], set[_Step]]]:
    """Groups of decisions, each with the steps whose time counts for it.

    Those are the steps of its node that differ between the programs, and any differing steps that
    share a node or a buffer with them.
    """
    steps = {(side, at): s for side in (0, 1) for at, s in enumerate(programs[side].steps)}
    nodes = {decision: decision.partition(" of ")[2] for decision in decisions}
    if WHOLE_MODEL in nodes.values():
        yield decisions, set(steps)
        return
    calls = [{(c.task.id, c.nodes) for c in program.calls} for program in programs]
    links: dict[_Step, list[set[Hashable]]] = {}
    for (side, at), step in steps.items():
        buffers: set[Hashable] = {(side, buffer) for buffer in (*step.inputs, *step.outputs)}
        if isinstance(step, Call) and (step.task.id, step.nodes) not in calls[1 - side]:
            links[side, at] = [set(step.nodes), buffers]
        elif not isinstance(step, Call) and step.shifts:
            links[side, at] = [set(), buffers]
    # Decisions that meet in one call can only be judged together.
    owners: dict[Hashable, frozenset[str]] = {n: frozenset([d]) for d, n in nodes.items()}
    for own_nodes, _ in links.values():
        joint = frozenset[str]().union(*(owners.get(node, ()) for node in own_nodes))
        owners |= dict.fromkeys((nodes[decision] for decision in joint), joint)
    groups: dict[frozenset[str], set[_Step]] = collections.defaultdict(set)
    while found := next(_next_linked(links, owners), None):
        place, owner = found
        groups[owner].add(place)
        owners = dict.fromkeys(set().union(*links.pop(place)), owner) | owners
    yield from ((sorted(owner), places) for owner, places in groups.items())


def _next_linked(
    links: dict[_Step, list[set[Hashable]]], owners: dict[Hashable, frozenset[str]]
) -> Iterator[tuple[_Step, frozenset[str]]]:
    """Steps that can join a group: first those that share a node with it, then a buffer."""
    for kind in (0, 1):
        for place, own in links.items():
            yield from ((place, owners[link]) for link in own[kind] if link in owners)

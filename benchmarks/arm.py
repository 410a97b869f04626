"""Counts instructions on emulated Arm cores, and estimates cycles, for farm and its peers.

Nothing here is a timing. Each network runs on one thread, and farm uses its default configs.
"""

import argparse
import functools
import itertools
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks import subjects
from benchmarks.emulated import cycles, kernels, networks, peers, tracing
from benchmarks.emulated.cores import A76, A710, CORES, Core
from benchmarks.emulated.tracing import Profile
from benchmarks.markdown import print_table
from benchmarks.subjects import Subject
from farm.backends import machine_for, space
from farm.frontend.lowering import lower
from farm.frontend.model import Model
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.program import Kernel

_MILLION = 1e6


@dataclass(frozen=True)
class Cost:
    """In millions. A core that llvm-mca isn't asked about has no cycles."""

    instructions: float
    cycles: float | None

    def __str__(self) -> str:
        return " / ".join(
            f"{each:.{int(each < 100)}f}" for each in (self.instructions, self.cycles) if each
        )


def costs(profiles: Sequence[Profile], core: Core) -> list[Cost]:
    estimates = cycles.estimate(profiles, core.model) if core.model else [None] * len(profiles)
    return [
        Cost(tracing.instructions(profile) / _MILLION, estimate and estimate / _MILLION)
        for profile, estimate in zip(profiles, estimates, strict=True)
    ]


def least(found: Sequence[Cost]) -> Cost:
    return Cost(min(cost.instructions for cost in found), min(cost.cycles for cost in found))


def profile_farm(model: Model, core: Core, options: argparse.Namespace) -> Profile:
    """The sum of its kernels, each as often as the model calls it."""
    machine = machine_for(core.target, 1)
    chosen = [
        (kernel, config)
        for kernel in lower(model, machine).kernels.values()
        if options.only in f"{kernel.task.id} {kernel.task.label()}"
        for config in space.configs(kernel.task, machine)[: options.configs]
    ]
    profiles = [
        Counter({block: runs * kernel.count for block, runs in profile.items()})
        for (kernel, _), profile in zip(chosen, kernels.profile(chosen, core), strict=True)
    ]
    if options.kernels:
        print_kernels(chosen, costs(profiles, core), machine)
    total: Profile = Counter()
    for (kernel, config), profile in zip(chosen, profiles, strict=True):
        if config == space.default_config(kernel.task, machine):
            total.update(profile)
    return total


def print_kernels(
    chosen: Sequence[tuple[Kernel, Config]], found: Sequence[Cost], machine: Machine
) -> None:
    rows = []
    for (kernel, config), cost in zip(chosen, found, strict=True):
        task, calls = kernel.task, kernel.count
        knobs = " ".join([config.template, *(f"{name}={value}" for name, value in config.knobs)])
        guess = calls * space.features(task, config, machine)["estimate"] / _MILLION
        figures = cost.instructions, cost.cycles, guess, calls * task.flops() / 2 / _MILLION
        rows.append(
            [task.id, task.label(), calls, knobs, *(f"{n:.3f}" if n else "" for n in figures)]
        )
    millions = "Instructions", "Cycles", "farm's estimate", "Multiply-adds"
    print_table(["Task", "Kernel", "Calls", "Config", *(f"{n}, M" for n in millions)], rows)


def profile_peers(
    subject: Subject, precision: str, core: Core, names: Sequence[str]
) -> dict[str, list[Profile]]:
    """With its kernels for this core, then for an A76. llvm-mca can misjudge the former."""
    found = {}
    for peer in names if core.model else ():  # They have no wheels for 32-bit Arm.
        try:
            found[peer] = [peers.profile(peer, subject, precision, each) for each in (core, A76)]
        except NotImplementedError as reason:
            print(f"{peer} is left out of {subject.name}, {precision}: {reason}", file=sys.stderr)
    return found


def print_blocks(name: str, profile: Profile, core: Core, count: int) -> None:
    hottest = sorted(profile, key=lambda block: -len(block) * profile[block])[:count]
    assert core.model
    each = cycles.of_blocks(hottest, core.model)
    for block, lines in zip(hottest, cycles.disassemble(hottest), strict=True):
        share = len(block) * profile[block] / tracing.instructions(profile)
        print(
            f"{name}: {share:.1%} of instructions, in {profile[block]} runs of {len(block)} "
            f"that take {each[block]:.1f} cycles"
        )
        print("".join(f"    {line}\n" for line in lines))


def over_best_peer(row: Mapping[str, Cost]) -> tuple[float, float] | None:
    """In instructions and in cycles, each against the peer that has the fewest."""
    others = [cost for name, cost in row.items() if name != "farm"]
    if not others or "farm" not in row:
        return None
    return (
        row["farm"].instructions / min(cost.instructions for cost in others),
        row["farm"].cycles / min(cost.cycles for cost in others),
    )


def print_results(core: str, rows: Mapping[tuple[str, str], Mapping[str, Cost]]) -> None:
    names = {"farm": "farm", **peers.NAMES}
    shown = [name for name in names if any(name in row for row in rows.values())]
    ratios = {key: ratio for key, row in rows.items() if (ratio := over_best_peer(row))}
    print(f"Emulated {core}, in millions of instructions / estimated cycles:\n")
    print_table(
        ["Network", "Precision", *map(names.get, shown), "Over the best peer"],
        [
            [
                *key,
                *(row.get(name, "") for name in shown),
                " / ".join(f"{each:.2f}" for each in ratios.get(key, ())),
            ]
            for key, row in rows.items()
        ],
    )
    for at, what in enumerate(("Instructions", "Cycles") if ratios else ()):
        column = [ratio[at] for ratio in ratios.values()]
        mean = statistics.geometric_mean(column)
        print(f"{what}: {mean:.2f} in the geometric mean, and {max(column):.2f} at worst.\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark arm", description=__doc__)
    add = parser.add_argument
    add("networks", nargs="*", default=networks.NETWORKS, help="names or ONNX files")
    add("--precisions", nargs="+", choices=networks.PRECISIONS, default=networks.PRECISIONS)
    add("--cores", nargs="+", choices=CORES, default=list(CORES))
    add("--peers", nargs="*", choices=peers.NAMES, default=list(peers.NAMES))
    add("--no-farm", action="store_true", help="profile only the peers")
    add("--kernels", action="store_true", help="list farm's kernels, with all their calls")
    add("--only", default="", metavar="TEXT", help="only the kernels with this in their id or name")
    add("--configs", type=int, default=1, metavar="N", help="each kernel's first N configs")
    add("--blocks", type=int, default=0, metavar="N", help="show the N hottest blocks' assembly")
    subjects.add_work_option(parser)
    return parser.parse_args(argv)


def measure(
    network: str, precision: str, options: argparse.Namespace
) -> Iterator[tuple[Core, dict[str, Cost]]]:
    subject = networks.subject(network, precision, options.work)
    model = None if options.no_farm else networks.model(subject, precision)
    ours = functools.cache(lambda core: profile_farm(model, core, options))
    for core in map(CORES.__getitem__, options.cores):
        if precision == "float16" and "asimdhp" not in core.flags:
            continue
        # farm's code for floats uses nothing that an A710 has beyond an A76.
        ran_on = A76 if core == A710 and precision != "int8" and not options.kernels else core
        found = {"farm": [ours(ran_on)]} if model else {}
        found |= profile_peers(subject, precision, core, [] if options.only else options.peers)
        for name, (profile, *_) in found.items() if options.blocks and core.model else ():
            print_blocks(name, profile, core, options.blocks)
        yield core, {name: least(costs(profiles, core)) for name, profiles in found.items()}


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    results: dict[str, dict[tuple[str, str], dict[str, Cost]]] = defaultdict(dict)
    for network, precision in itertools.product(options.networks, options.precisions):
        for core, row in measure(network, precision, options):
            results[core.name][network, precision] = row
            figures = ", ".join(f"{name} {cost}" for name, cost in row.items())
            print(f"{network} in {precision} on {core.name}: {figures}", file=sys.stderr)
    for name, rows in results.items():
        print_results(name, rows)


if __name__ == "__main__":
    main(sys.argv[1:])

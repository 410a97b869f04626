"""Estimates a profile's cycles: each block costs what llvm-mca gives for it in a steady loop.

Every load hits L1, and every branch is predicted.
"""

import array
import contextlib
import re
import sqlite3
import subprocess
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from benchmarks.emulated import tracing
from benchmarks.emulated.tracing import Block, Profile
from benchmarks.inner_loops import LLVM_MCA

_LLVM_MC = LLVM_MCA.replace("mca", "mc")
_ANY_INSTRUCTION = ("-triple=aarch64", "-mattr=+all")
# The blocks that hold this share of a profile's instructions are analysed, and stand for the rest.
_ANALYSED = 0.995
# A block is repeated up to this length, and runs for two numbers of turns. The difference between
# them leaves out the filling of the pipeline.
_SHORTEST, _TURNS = 48, (2, 5)
_WHOLE_REGISTERS = r"(ld|st)1\t\{ (.*\.(?:16b|8h|4s|2d)) \}, (.*)"


def estimate(profiles: Sequence[Profile], model: str) -> list[float]:
    hot = [dict(_hottest(profile)) for profile in profiles]
    cycles = of_blocks({block for blocks in hot for block in blocks}, model)
    return [
        sum(runs * cycles[block] for block, runs in blocks.items())
        * tracing.instructions(profile)
        / sum(runs * len(block) for block, runs in blocks.items())
        for profile, blocks in zip(profiles, hot, strict=True)
    ]


def of_blocks(blocks: Collection[Block], model: str) -> dict[Block, float]:
    """The cycles of one run of each."""
    path = tracing.made_from(Path(__file__), f"-{LLVM_MCA}-{model}.db")
    keys = {block: array.array("I", block).tobytes() for block in blocks}
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as known:
        known.execute("CREATE TABLE IF NOT EXISTS blocks (code BLOB PRIMARY KEY, cycles REAL)")
        query = "SELECT cycles FROM blocks WHERE code = ?"
        rows = {block: known.execute(query, [key]).fetchone() for block, key in keys.items()}
        new = [block for block, row in rows.items() if row is None]
        analysed = dict(zip(new, _analyse(new, model) if new else (), strict=True))
        with known:
            added = ((keys[block], cycles) for block, cycles in analysed.items())
            known.executemany("INSERT OR IGNORE INTO blocks VALUES (?, ?)", added)
    return {block: row[0] for block, row in rows.items() if row} | analysed


def disassemble(blocks: Collection[Block]) -> list[list[str]]:
    words = sorted({word for block in blocks for word in block})
    text = "\n".join(" ".join(map(hex, word.to_bytes(4, "little"))) for word in words)
    lines = _run([_LLVM_MC, "-disassemble", *_ANY_INSTRUCTION], text).splitlines()
    code = (line.partition("//")[0].strip() for line in lines)
    texts = dict(zip(words, (line for line in code if line and line[0] != "."), strict=True))
    return [[texts[word] for word in block] for block in blocks]


def _hottest(profile: Profile) -> Iterator[tuple[Block, int]]:
    left = _ANALYSED * tracing.instructions(profile)
    for block, runs in sorted(profile.items(), key=lambda each: -len(each[0]) * each[1]):
        if left > 0:
            yield block, runs
        left -= len(block) * runs


def _analyse(blocks: Sequence[Block], model: str) -> list[float]:
    copies = [-(-_SHORTEST // len(block)) for block in blocks]
    text = "".join(
        "# LLVM-MCA-BEGIN\n" + "\n".join(_evened(lines, model) * count) + "\n# LLVM-MCA-END\n"
        for lines, count in zip(disassemble(blocks), copies, strict=True)
    )
    command = [LLVM_MCA, "-mtriple=aarch64", f"-mcpu={model}", "-call-latency=1"]
    command += ["-all-views=false", "-summary-view"]
    command += ["-skip-unsupported-instructions=lack-sched"]  # a few atomic ones
    few, many = (
        map(int, re.findall(r"Total Cycles: +(\d+)", _run([*command, f"-iterations={n}"], text)))
        for n in _TURNS
    )
    turns = _TURNS[1] - _TURNS[0]
    return [(b - a) / turns / count for a, b, count in zip(few, many, copies, strict=True)]


def _evened(lines: Sequence[str], model: str) -> list[str]:
    """Leaves out two faults of LLVM's models, which would slow the peers' hand-written loops.

    A load that moves its pointer on makes the next one wait for its data. And on an A55, a byte
    costs up to three times as much if it is loaded along with other registers.
    """
    evened = []
    for line in lines:
        line = re.sub(r"( \[[^]]+\])(!|, \S+)$", r"\1", line)
        pair = re.match(r"(ld|st)n?p\tq(\d+), q(\d+), (\[\w+)", line)
        if model == "cortex-a55" and pair:
            evened += [f"{pair[1]}r q{number}, {pair[4]}]" for number in pair.group(2, 3)]
        elif model == "cortex-a55" and (several := re.match(_WHOLE_REGISTERS, line)):
            numbers = re.findall(r"v(\d+)", several[2])
            evened += [f"{several[1]}r q{number}, {several[3]}" for number in numbers]
        else:
            evened.append(line)
    return evened


def _run(command: Sequence[str], given: str) -> str:
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-500:]}")
    return done.stdout

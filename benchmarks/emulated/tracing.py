"""Runs a program under QEMU, and tells which blocks of instructions ran how often."""

import hashlib
import os
import subprocess
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from farm.host import cache, disk, paths
from farm.measure.host_model import Emulator

Block = tuple[int, ...]  # the instructions from one branch or branch's target to the next
Profile = Counter[Block]  # how often each ran

_SECONDS = 3600


def instructions(profile: Profile) -> int:
    return sum(len(block) * runs for block, runs in profile.items())


def folder() -> Path:
    """For what never changes: compiled tools, and llvm-mca's answers."""
    path = paths.cache() / "emulated"
    path.mkdir(parents=True, exist_ok=True)
    return path


def made_from(source: Path, suffix: str) -> Path:
    return (
        folder() / f"{source.stem}-{hashlib.sha256(source.read_bytes()).hexdigest()[:16]}{suffix}"
    )


def trace(
    emulator: Emulator, command: Sequence[str | Path], given: str = "", exact: bool = False
) -> list[Profile]:
    """One profile for each piece of work that the guest marks. `given` is its standard input.

    Unless it is `exact`, the guest's products give wrong answers: see blocks.c.
    """
    with disk.scratch() as scratch:
        plugin = f"{_plugin()},out={scratch / 'counts'}" + ",exact=on" * exact
        qemu = [emulator.program, "-cpu", emulator.cpu, "-L", emulator.root, "-plugin", plugin]
        done = subprocess.run(
            [*qemu, *command],
            input=given,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            cwd=scratch,
            env={"PATH": os.environ["PATH"], "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
        )
        if done.returncode:
            raise RuntimeError(f"QEMU ended with status {done.returncode}: {done.stderr[-500:]}")
        return list(_read(scratch / "counts"))


def _plugin() -> Path:
    source = Path(__file__).with_name("blocks.c")

    def build(path: Path) -> None:
        flags = ["-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-Werror"]
        subprocess.run(["cc", *flags, source, "-o", path], check=True)

    return cache.cached_file(made_from(source, ".so"), build)


def _read(path: Path) -> Iterator[Profile]:
    overwritten: dict[int, int] = {}
    words: dict[int, int] = {}
    runs: Counter[int] = Counter()
    with path.open() as lines:
        for kind, *fields in map(str.split, lines):
            numbers = [int(field, 16) for field in fields]
            if kind == "was":
                overwritten[numbers[0]] = numbers[1]
            elif kind == "ran":
                for number, word in enumerate(numbers[2:]):
                    address = numbers[0] + 4 * number
                    words[address] = overwritten.get(address, word)
                    runs[address] += numbers[1]
            else:
                yield _blocks(words, runs)
                runs.clear()


def _blocks(words: Mapping[int, int], runs: Counter[int]) -> Profile:
    """QEMU's own blocks also end with a page, and run on into the first turn of a loop."""
    profile: Profile = Counter()
    block: list[int] = []
    for address in sorted(runs):
        block.append(words[address])
        if _is_branch(block[-1]) or runs[address + 4] != runs[address]:
            profile[tuple(block)] += runs[address]
            block = []
    return profile


def _is_branch(word: int) -> bool:
    """In AArch64. Only the count of a 32-bit core's instructions is used."""
    is_system = word >> 24 == 0xD5
    return word >> 26 & 0b111 == 0b101 and not is_system

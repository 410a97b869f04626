"""Reads the inner loops that come out for NEON and AVX-512: a static estimate, not a timing."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from farm.backends import machine_for, space
from farm.backends.cpu.codegen import compile_kernel
from farm.ir.config import Config
from farm.ir.program import Kernel
from farm.ir.target import Target
from farm.ir.task import Epilogue, Operand, Step, Task
from farm.operators.conv import Conv

CPUS = (
    Target("aarch64-unknown-linux-android", "cortex-a55"),
    Target("aarch64-unknown-linux-gnu", "cortex-a72"),
    Target("x86_64-unknown-linux-gnu", "skylake-avx512"),
)
ANDROID = "aarch64-unknown-linux-android"
A76 = Target(ANDROID, "cortex-a76")
# For each instruction: a CPU that uses it, the layer's type, and the multiply-adds in one.
ARM_INSTRUCTIONS = {
    "fmla, float32": (A76, "float32", 4),
    "fmla, float16": (A76, "float16", 8),
    "sdot": (A76, "uint8", 16),
    "smlal": (Target(ANDROID, "cortex-a72"), "uint8", 4),
    "smmla": (Target(ANDROID, "cortex-a710", ("-sve",)), "uint8", 32),
}
LLVM_MCA = "llvm-mca-19"
# LLVM times a Cortex-A76 as if it were an A57. The Neoverse N1 is the same core.
_NEAREST_MODELS = {"cortex-a76": "neoverse-n1"}
_MULTIPLY_ADDS = ("fmla", "vfmadd", "sdot", "smlal", "smmla", "usmmla")
LAYERS = {"1x1": (1, 1), "3x3, stride 2": (3, 2), "3x3": (3, 1)}
_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t.*\n)*?\t(?:b\.?\w\w|cbn?z|j\w+)\t.*\1)$", re.MULTILINE)


@dataclass(frozen=True)
class InnerLoop:
    target: Target
    config: Config
    instructions: tuple[str, ...]

    @property
    def multiply_adds(self) -> list[str]:
        return [line for line in self.instructions if line.startswith(_MULTIPLY_ADDS)]

    @property
    def spills(self) -> list[str]:
        return [line for line in self.instructions if re.search(r"\[sp|\(%rsp", line)]

    def cycles(self) -> float:
        """For one turn of the loop, by llvm-mca, with every load hitting L1."""
        model = _NEAREST_MODELS.get(self.target.mcpu, self.target.mcpu)
        command = [LLVM_MCA, f"-mtriple={self.target.mtriple}", f"-mcpu={model}"]
        body = "\n".join(self.instructions[:-1]) + "\n"
        report = subprocess.run(command, input=body, capture_output=True, text=True, check=True)
        turns, cycles = re.findall(r"(?:Iterations|Total Cycles): +(\d+)", report.stdout)
        return int(cycles) / int(turns)


def layer(
    window: int, stride: int, dtype: str = "float32", channels: int = 192, size: int = 30
) -> Task:
    """As many channels out as in, with bias and ReLU, giving the type that it takes."""
    shape = (1, size // stride, size // stride, channels)
    image = Operand.dense((1, size, size, channels), dtype)
    weights = Operand.dense((channels, channels, window, window), dtype.lstrip("u"), constant=True)
    conv = Conv(shape[1:3], (stride, stride), (1, 1), (window // 2, window // 2), groups=1)
    bias = Operand(shape, (0, 0, 0, 1), channels, constant=True)
    if dtype == "uint8":
        steps = Step("affine", ("x", "e0", "e1")), Step("clamp", ("s0", 0.0, 255.0), dtype)
        return Task(conv, (image, weights), shape, Epilogue((bias, bias), steps, ("s1",)))
    steps = Step("add", ("x", "e0")), Step("max", (0.0, "s0"), dtype)
    return Task(conv, (image, weights), shape, Epilogue((bias,), steps, ("s1",)))


def inner_loop(task: Task, target: Target) -> InnerLoop:
    """The default config's loop with the most multiply-adds."""
    machine = machine_for(target, 1)
    config = space.default_config(task, machine)
    kernel = Kernel(task), space.template_for(task, config, machine), config
    assembly = compile_kernel("kernel", *kernel, target, for_timing=False).inspect_source("s")
    code = re.sub(r"^(\t\.|\.Ltmp).*\n", "", assembly, flags=re.MULTILINE)
    loops = [
        InnerLoop(target, config, tuple(line.strip() for line in body.splitlines()))
        for _, body in _LOOP.findall(code)
    ]
    return max(loops, key=lambda loop: len(loop.multiply_adds))


def main(argv: Sequence[str]) -> None:
    print("| CPU | Layer | Tile | Multiply-adds | Other instructions | Spills | Cycles |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for target in CPUS:
        for name, geometry in LAYERS.items():
            loop = inner_loop(layer(*geometry), target)
            count, config = len(loop.multiply_adds), loop.config
            width = config["vectors"] * machine_for(target, 1).lanes
            print(
                f"| {target.mcpu} | {name} | {config.template} {config['rows']}x{width} | {count} "
                f"| {len(loop.instructions) - count} | {len(loop.spills)} "
                f"| {loop.cycles():.0f} |"
            )
    print("\n| Instruction | CPU | Layer | Spills | Multiply-adds a cycle |")
    print("| --- | --- | --- | --- | --- |")
    for instruction, (target, dtype, products) in ARM_INSTRUCTIONS.items():
        for name, geometry in LAYERS.items():
            loop = inner_loop(layer(*geometry, dtype), target)
            rate = products * len(loop.multiply_adds) / loop.cycles()
            print(f"| {instruction} | {target.mcpu} | {name} | {len(loop.spills)} | {rate:.1f} |")


if __name__ == "__main__":
    main([])

"""A few float rows times weights of 8 or 4 bits, which are widened in registers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from farm.backends.cpu.template import CpuTemplate
from farm.backends.signature import Packing
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.strides import ceil_div
from farm.ir.task import Task
from farm.operators.coded_matmul import WeightOnlyMatmul

if TYPE_CHECKING:
    from farm.backends.cpu.finisher import Finisher
    from farm.loops.emitter import Emitter, Expr, Index, Pointer


class Coded(CpuTemplate):
    """All the rows by `vectors` of columns stay in registers, so each weight is fetched once.

    A 32-bit word holds a column's next few weights. A panel's words lie in the order of their use.
    """

    name = "coded_matmul"
    ops = ("coded_matmul",)
    knobs: ClassVar[Mapping[str, range]] = {"vectors": range(1, 9)}

    def __init__(self, task: Task, machine: Machine) -> None:
        super().__init__(task, machine)
        assert isinstance(task.operator, WeightOnlyMatmul)
        self.bits, (self.rows, self.depth) = task.operator.bits, task.inputs[0].shape
        self.blocks, self.columns = task.inputs[2].shape
        self.in_word = 32 // self.bits

    def choices(self) -> Iterable[Mapping[str, int]]:
        most = min(8, (self.machine.registers - 3) // (self.rows + 2))
        return [{"vectors": vectors} for vectors in range(1, max(most, 1) + 1)]

    def features(self, config: Config) -> dict[str, float]:
        vectors, lanes = config["vectors"], self.machine.lanes
        panels = ceil_div(ceil_div(self.columns, vectors * lanes), self.machine.threads)
        step = max(vectors * (self.rows + 3) / 3, 4, vectors * lanes * self.bits / 8 / 4.8)
        return {"estimate": 1000 + panels * self.depth * (step + 0.1)}

    def packings(self, config: Config) -> Mapping[int, Packing]:
        width, words = config["vectors"] * self.machine.lanes, self.depth // self.in_word

        def emit(e: Emitter, weights: Pointer, packed: Pointer) -> None:
            for column, lanes in e.vectors(self.columns):
                panel, across = e.divide(column, width)
                for word in e.loop(words):
                    value = e.constant(0, lanes, "uint32")
                    for k in range(self.in_word):
                        bits = (weights + ((word * self.in_word + k) * self.columns + column)).load(
                            lanes
                        )
                        value |= e.cast(bits, "uint32") << e.constant(
                            k * self.bits, lanes, "uint32"
                        )
                    (packed + ((panel * words + word) * width + across)).store(value, lanes)

        return {1: Packing(ceil_div(self.columns, width) * words * width, "uint32", emit)}

    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        lanes = self.machine.lanes
        width = config["vectors"] * lanes
        whole, rest = divmod(self.columns, width)
        for (panel,) in e.grid(whole + bool(rest)):
            for is_whole in e.branch(panel < whole if rest else True):
                used = width if is_whole else rest
                vectors = [(at, min(lanes, used - at)) for at in range(0, used, lanes)]
                totals = e.stack(self.rows * width, "float32", "totals")
                e.clear(totals, self.rows * width)
                for block in e.loop(self.blocks):
                    self._add_block(e, inputs, totals, width, vectors, panel, block)
                for row in e.loop(self.rows):
                    for at, count in vectors:
                        finish(
                            row,
                            panel * width + at,
                            (totals + (row * width + at)).load(count),
                            count,
                        )

    def _add_block(
        self,
        e: Emitter,
        inputs: Sequence[Pointer],
        totals: Pointer,
        width: int,
        vectors: Sequence[tuple[int, int]],
        panel: Index,
        block: Index,
    ) -> None:
        left, packed, scales, zeros = inputs
        (down, across), words = self.task.inputs[0].strides, self.depth // self.in_word
        first, count = block * self.columns + panel * width, words // self.blocks
        zero = [e.let((zeros.widening() + (first + at)).load(lanes)) for at, lanes in vectors]
        sums = [[e.register(e.constant(0, n), n) for _ in range(self.rows)] for _, n in vectors]
        for word in e.loop(count, block * count):
            place = packed + (panel * words + word) * width
            held = [e.let((place + at).load(lanes)) for at, lanes in vectors]
            for k in range(self.in_word):
                for line, vector, taken in zip(sums, held, zero, strict=True):
                    weight = e.let(self._quantised(e, vector, k) - taken)
                    for row, total in enumerate(line):
                        value = left.widening() + (row * down + (word * self.in_word + k) * across)
                        total.set(e.fma(weight, value.load(total.lanes, 0), total.value))
        for (at, lanes), line in zip(vectors, sums, strict=True):
            scale = e.let((scales + (first + at)).load(lanes))
            for row, total in enumerate(line):
                kept = totals + (row * width + at)
                kept.store(e.fma(total.value, scale, kept.load(lanes)), lanes)

    def _quantised(self, e: Emitter, words: Expr, k: int) -> Expr:
        bits = (words >> e.constant_like(k * self.bits, words)) & e.constant_like(
            2**self.bits - 1, words
        )
        return e.cast(e.cast(bits, "int32"), "float32")

"""The tiled product behind convolutions, matrix products and Winograd's form.

A work item sums a tile of some rows by some slices, a slice being four columns. Neighbouring work
items take other rows of the same slices, so that they all read the same weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from farm.backends.opencl.source import Function, GpuProgram, Memory, lanes_left
from farm.backends.opencl.template import (
    BYTES_MOVED,
    FLOATS,
    GROUP,
    LAUNCH_CYCLES,
    MULTIPLY_ADDS,
    GpuTemplate,
    Knobs,
    power_of_two,
    viewed,
)
from farm.ir.config import Config
from farm.ir.strides import ceil_div

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Index

# From a batch and a row to this: from a tap to where its values start, and whether they are there.
Left = Callable[[str, str], Callable[[str], tuple[str, str | None]]]
# Takes a batch, a row, a column, a quad and its count.
Write = Callable[[str, str, str, str, str | None], None]

_MOST_SUMS = 24  # quads
# A sum in float16, or a long one, is moved to a second sum in float32 after each run of quads.
_RUN, _LONG_RUN, _LONG_SUM = 16, 64, 5120
_FLAG = range(2)


@dataclass(frozen=True)
class Problem:
    """For each batch, (rows, taps * depth) times (taps * depth, columns)."""

    batches: int
    rows: int
    columns: int
    taps: int
    depth: int


@dataclass(frozen=True)
class Panels:
    """The right matrices, packed so that a tile reads its columns from start to end."""

    problem: Problem
    slices: int

    @property
    def width(self) -> int:
        return 4 * self.slices

    @property
    def count(self) -> int:
        return ceil_div(self.problem.columns, self.width)

    @property
    def size(self) -> int:
        return (
            self.problem.batches * self.count * self.problem.taps * self.problem.depth * self.width
        )

    def place(self, e: Emitter, batch: Index, tap: Index, k: Index, column: Index) -> Index:
        (panel, lane), problem = e.divide(column, self.width), self.problem
        line = ((batch * self.count + panel) * problem.taps + tap) * problem.depth + k
        return line * self.width + lane


class ProductTemplate(GpuTemplate):
    """`group` work items lie along the rows, times `across` along the columns.

    `image` and `weights_image` read those through the texture cache, and `local` has a group fetch
    its weights together. `wide` computes on pairs of slices.
    """

    knobs: ClassVar[Mapping[str, range]] = {
        **{"rows": range(1, 17), "slices": range(1, 9), "group": GROUP, "across": GROUP},
        **{"image": _FLAG, "weights_image": _FLAG, "local": _FLAG, "wide": _FLAG},
        "unroll": range(1, 9),
    }

    def problem(self, knobs: Knobs) -> Problem:
        raise NotImplementedError

    def has_pixels(self, knobs: Knobs) -> bool:
        """Whether the left side can be an image."""
        return self._input_can_be_image and self.problem(knobs).depth % 4 == 0

    @cached_property
    def _input_can_be_image(self) -> bool:
        return self.can_be_image(self.task.inputs[0])

    @property
    def sums_in_half(self) -> bool:
        return self.gpu.half and all(each.dtype == "float16" for each in self.task.inputs)

    def panels(self, knobs: Knobs) -> Panels:
        return Panels(self.problem(knobs), knobs["slices"])

    def computes(self) -> bool:
        return all(each.dtype in FLOATS for each in self.task.inputs) and super().computes()

    @cached_property
    def usual(self) -> Knobs:
        return self.usual_tiling({})

    def usual_tiling(self, others: Knobs) -> Knobs:
        problem, family = self.problem(others), self.family
        all_slices = ceil_div(problem.columns, 4)
        quads = problem.batches * problem.rows * all_slices
        rows, slices = family.tile(quads / self.gpu.units, problem.taps > 1)
        rows, slices = min(rows, power_of_two(problem.rows)), min(slices, all_slices)
        group = min(self.usual_group, power_of_two(problem.rows / rows))
        across = min(self.usual_group // group, power_of_two(all_slices / slices))
        is_imaged = Panels(problem, slices).size <= 4 * self.gpu.image_pixels
        return {
            **others,
            **{"rows": rows, "slices": slices, "group": group, "across": across},
            "image": int(family.prefers_images and self.has_pixels(others)),
            "weights_image": int(family.prefers_images and is_imaged),
            **{"local": 0, "wide": 0},
            "unroll": 2 if rows * slices <= 2 and not family.prefers_images else 1,
        }

    def options(self) -> Mapping[str, Sequence[int]]:
        problem = self.problem(self.usual)
        most_rows, most_slices = power_of_two(problem.rows), power_of_two(problem.columns / 4)
        return {
            "rows": [n for n in (1, 2, 4, 6, 8) if n <= most_rows],
            "slices": [n for n in (1, 2, 4) if n <= most_slices],
            "group": [min(n, most_rows) for n in (4, 16, 64, 128)],
            "across": [min(n, most_slices) for n in (1, 4, 16)],
            # On Mali, the texture unit has no cache of its own worth a trial for weights.
            "image": _FLAG,
            "weights_image": _FLAG[: 1 + self.family.has_own_local_memory],
            "local": _FLAG[: 1 + self.family.has_own_local_memory],
            "wide": _FLAG,
            "unroll": (1, 2) if problem.depth >= 8 else (1,),
        }

    def suits(self, knobs: Knobs) -> bool:
        staged = knobs["across"] * _RUN * 4 * knobs["slices"] * 16
        if (
            knobs["group"] * knobs["across"] > self.gpu.group
            or knobs["rows"] * knobs["slices"] > _MOST_SUMS
            or knobs["weights_image"] + knobs["local"] + knobs["wide"] > 1
            or (knobs["wide"] and knobs["slices"] % 2)
            or (knobs["local"] and staged > self.gpu.local_bytes)
            or (knobs["image"] and not self.has_pixels(knobs))
        ):
            return False
        size = self.panels(knobs).size
        return self.holds(size, 4) and size * knobs["weights_image"] <= 4 * self.gpu.image_pixels

    def is_sensible(self, knobs: Knobs) -> bool:
        """Groups of a size that GPUs like, and that aren't mostly idle."""
        items, problem = knobs["group"] * knobs["across"], self.problem(knobs)
        return (
            min(16, self.usual["group"] * self.usual["across"]) <= items <= 256
            and (knobs["group"] <= 4 or knobs["group"] * knobs["rows"] < 4 * problem.rows)
            and (knobs["across"] == 1 or knobs["across"] * knobs["slices"] * 2 < problem.columns)
            and not (knobs["local"] and knobs["group"] < 16)
        )

    def cycles(self, knobs: Knobs) -> float:
        problem, panels = self.problem(knobs), self.panels(knobs)
        padded = ceil_div(problem.rows, knobs["rows"]) * knobs["rows"] * panels.size
        rate = MULTIPLY_ADDS * (2 if self.sums_in_half else 1)
        return LAUNCH_CYCLES + (padded / rate + self.task.traffic() / BYTES_MOVED) / self.gpu.units

    def features(self, config: Config) -> dict[str, float]:
        knobs = dict(config.knobs)
        problem, rows, slices = self.problem(knobs), knobs["rows"], knobs["slices"]
        items = problem.batches * ceil_div(problem.rows, rows) * self.panels(knobs).count
        return {
            **super().features(config),
            "sums": rows * slices,
            "loads per sum": (rows + 4 * slices) / (rows * slices),
            "group size": knobs["group"] * knobs["across"],
            "groups per unit": items / (knobs["group"] * knobs["across"] * self.gpu.units),
            "depth": problem.taps * problem.depth,
        }

    def multiply(
        self,
        program: GpuProgram,
        f: Function,
        knobs: Knobs,
        sides: tuple[Memory, Memory],
        left: Left,
        write: Write,
        stride: int = 1,
    ) -> None:
        """Makes `f` the product's kernel. `stride` is the left side's along the depth."""
        if self.sums_in_half:
            program.declarations["half"] = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable"
        source, weights = viewed(sides[0], knobs["image"]), viewed(sides[1], knobs["weights_image"])
        kind = "half" if self.sums_in_half else "float"
        _Tile(f, knobs, self.panels(knobs), kind, source, stride, weights).emit(left, write)


class _Tile:
    """The code of one work item."""

    def __init__(
        self,
        f: Function,
        knobs: Knobs,
        panels: Panels,
        kind: str,
        source: Memory,
        stride: int,
        weights: Memory,
    ) -> None:
        self._f, self._knobs, self._panels, self._problem = f, knobs, panels, panels.problem
        self._kind, self._source, self._stride, self._weights = kind, source, stride, weights
        self._lanes = 8 if knobs["wide"] else 4
        self._sums = self._zeros(kind)
        is_long = kind == "half" or self._problem.taps * self._problem.depth > _LONG_SUM
        self._totals = self._zeros("float") if is_long else []

    def emit(self, left: Left, write: Write) -> None:
        f, knobs, panels, problem = self._f, self._knobs, self._panels, self._problem
        items = ceil_div(problem.rows, knobs["rows"]), panels.count, problem.batches
        group, is_inside = (knobs["group"], knobs["across"]), None
        if knobs["local"]:
            (tile, panel, batch), is_inside = f.whole_groups(items, group)
        else:
            tile, panel, batch = f.grid(items, group)
        rows = [f.let(f"{tile} * {knobs['rows']} + {row}") for row in range(knobs["rows"])]
        is_ragged = problem.rows % knobs["rows"]
        at_taps = [
            left(batch, f.let(f"min({r}, {problem.rows - 1})") if is_ragged else r) for r in rows
        ]
        with f.loop(problem.taps) as tap:
            lines = f"(({batch} * {panels.count} + {panel}) * {problem.taps} + {tap})"
            start = f.let(f"{lines} * {problem.depth * panels.width}")
            self._add_tap([at(tap) for at in at_taps], start)
        for row, quads in zip(rows, self._results(), strict=True):
            for number, quad in enumerate(quads):
                column = f.let(f"{panel} * {panels.width} + {4 * number}")
                with f.when(
                    is_inside,
                    f"{row} < {problem.rows}" if is_ragged else None,
                    f"{column} < {problem.columns}" if problem.columns % panels.width else None,
                ):
                    write(batch, row, column, quad, lanes_left(column, problem.columns))

    def _add_tap(self, places: Sequence[tuple[str, str | None]], start: str) -> None:
        f, knobs, width = self._f, self._knobs, self._panels.width
        quads, rest = divmod(self._problem.depth, 4)
        is_short = knobs["local"] or self._kind == "half"
        run = min(quads, _RUN if is_short else _LONG_RUN if self._totals else quads)

        def from_memory(at: str) -> str:
            return f.load_vector(self._weights, f"{start} + {at}", self._lanes, self._kind)

        if rest:
            self._add_quad(places, str(quads), rest, from_memory)
        if not quads:
            self._end_run()
            return
        with f.loop(ceil_div(quads, run)) as number:
            first = f.let(f"{number} * {run}")
            count = f.let(f"min({run}, {quads} - {first})") if quads % run else run
            weight = from_memory
            if knobs["local"]:
                staged = f.local_array(f"{self._kind}4", knobs["across"] * run * width)
                own = f.let(f"(int)get_local_id(1) * {run * width} - {first} * {width}")
                f.barrier()
                begin, end = f"{first} * {width}", f"({first} + {count}) * {width}"
                with f.loop(end, f"{begin} + (int)get_local_id(0)", knobs["group"]) as at:
                    f.add(f"{staged}[{own} + {at}] = {from_memory(f'4 * {at}')};")
                f.barrier()

                def weight(at: str) -> str:
                    return f"{staged}[{own} + (({at}) >> 2)]"

            with f.loop(count, unroll=knobs["unroll"]) as step:
                self._add_quad(places, f.let(f"{first} + {step}"), 4, weight)
            self._end_run()

    def _add_quad(
        self,
        places: Sequence[tuple[str, str | None]],
        quad: str,
        count: int,
        weight: Callable[[str], str],
    ) -> None:
        f, kind, width = self._f, self._kind, self._panels.width
        inputs = []
        for place, is_there in places:
            at = f"{place} + {quad} * {4 * self._stride}"
            value = f.load_quad(self._source, at, self._stride, count % 4 or None, kind)
            value = f.let(value, f"{kind}4")
            # Multiplying by 0 would let in a NaN from the pixel that stands in for the padding.
            inputs.append(
                f.let(f"{is_there} ? {value} : ({kind}4)(0)", f"{kind}4") if is_there else value
            )
        for lane in range(count):
            starts = range(lane * width, (lane + 1) * width, self._lanes)
            line = [
                f.let(weight(f"{quad} * {4 * width} + {at}"), f"{kind}{self._lanes}")
                for at in starts
            ]
            for value, sums in zip(inputs, self._sums, strict=True):
                # Not fma(), which some GPUs emulate.
                f.add(
                    " ".join(
                        f"{s} += {value}.s{lane} * {w};" for s, w in zip(sums, line, strict=True)
                    )
                )

    def _end_run(self) -> None:
        for totals, sums in zip(self._totals, self._sums, strict=False):
            for total, own in zip(totals, sums, strict=True):
                self._f.add(f"{total} += convert_float{self._lanes}({own}); {own} = 0;")

    def _zeros(self, kind: str) -> list[list[str]]:
        vectors, vector = self._panels.width // self._lanes, f"{kind}{self._lanes}"
        return [
            [self._f.variable(vector, 0) for _ in range(vectors)]
            for _ in range(self._knobs["rows"])
        ]

    def _results(self) -> Iterator[list[str]]:
        halves = (".lo", ".hi") if self._lanes == 8 else ("",)
        return (
            [each + half for each in row for half in halves] for row in self._totals or self._sums
        )

"""The one routine that runs on the matrix unit: sums of outer products.

It takes both matrices as panels of `width` lines: rows of the left one, or columns of the right.
A panel holds one 32-bit word of each line, then the next word of each, and so on. A word is one
float32, two 16-bit values or four bytes, so only the multiplying instruction depends on the type.

It is assembly because TVM can't write SME2's loads of several vectors, and because LLVM's own way
into streaming mode calls routines that older toolchains lack.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.ir.dtype import DTYPES

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Index, Pointer

WORD = 4  # bytes
_UNROLL = 4  # steps


@dataclass(frozen=True)
class OuterProduct:
    """An instruction that adds a column of `left` words times a row of `right` ones to a tile."""

    instruction: str
    left: str
    right: str
    total: str

    @property
    def depth(self) -> int:
        """How many values a word holds."""
        return WORD // DTYPES[self.left].itemsize


FLOAT32 = OuterProduct("fmopa", "float32", "float32", "float32")
FLOAT16 = OuterProduct("fmopa", "float16", "float16", "float32")
BYTES = OuterProduct("usmopa", "uint8", "int8", "int32")
INT16 = OuterProduct("smopa", "int16", "int16", "int32")


@dataclass(frozen=True)
class Routine:
    """For lines of `steps` words. The rows of its sums lie `stride` words apart.

    It is fastest where `width` is the words of two of the unit's vectors. But it reads their length
    in each call, and is right at any, since an app's thread may set its own.
    """

    outer: OuterProduct
    width: int
    steps: int
    stride: int

    def call(
        self, e: Emitter, left: Pointer, right: Pointer, sums: Pointer, rows: Index, columns: Index
    ) -> None:
        """It reads whole panels, and may write sums as far as the last panel's end."""
        from tvm import tirx
        from tvm.ir import StringImm

        sizes = (e.cast(size, "int64") for size in (rows, columns))
        places = (pointer.address() for pointer in (left, right, sums))
        call = tirx.Evaluate(tirx.call_extern("void", "on_matrix_unit", *places, *sizes))
        e.add(tirx.AttrStmt(0, "pragma_import_llvm", StringImm(self._function()), call))

    def _function(self) -> str:
        """As LLVM's IR, which TVM inlines."""
        parameters = "ptr %left, ptr %right, ptr %sums, i64 %rows, i64 %columns"
        constants = WORD * self.steps, WORD * self.stride, self.steps // _UNROLL - 1
        # A change of mode zeroes every vector and predicate register.
        changed = [f"x{n}" for n in (1, 2, 3, *range(8, 18))] + ["cc", "memory", "ffr"]
        changed += [f"v{n}" for n in range(32)] + [f"p{n}" for n in range(16)]
        constraints = ",".join(["r"] * 8 + [f"~{{{name}}}" for name in changed])
        return f"""
            define void @on_matrix_unit({parameters}) {{
              call void asm sideeffect "{self.assembly()}", "{constraints}"
                ({parameters}, {", ".join(f"i64 {each}" for each in constants)})
              ret void
            }}"""

    def assembly(self) -> str:
        """Only what is legal in streaming mode lies between SMSTART and SMSTOP, and no SVE outside.

        Some chips have SME but no SVE, and few have NEON in streaming mode.
        """
        left, right, sums, rows, columns, line_bytes, row_bytes, _ = (f"${n}" for n in range(8))
        return f"""
            .arch_extension sme2
            {_SAVE_CALLERS_TILES}
            mrs x8, fpsr        // A change of mode sets every flag, even that for overflow.
            smstart
            cntw x9             // A tile's side. ZA holds four tiles, which make a square.
            mov x1, #{self.width}
            lsl x2, x1, #1
            add x3, x2, x1
            cmp x1, x9, lsl #1
            lsl x10, x9, #1
            csel x10, x1, x10, lo   // As much of the square's side as a panel fills.
            ptrue p0.b
            whilelo p1.s, xzr, x10
            whilelo p2.s, x9, x10
            whilelo pn8.s, xzr, x10, vlx2
            mov x11, #0         // column
        1:  mov x13, #0         // row
        2:  {self._find("x14", left, "x13", line_bytes)}
            {self._find("x15", right, "x11", line_bytes)}
            zero {{za}}
            {self._accumulate()}
            madd x14, x13, {row_bytes}, {sums}
            add x14, x14, x11, lsl #2
            mov x12, #0         // The row in the square. A tile takes it modulo its side.
        4:  cmp x12, x9
            b.hs 5f
            st1w {{za0h.s[w12, 0]}}, p1, [x14]
            st1w {{za1h.s[w12, 0]}}, p2, [x14, x9, lsl #2]
            b 6f
        5:  st1w {{za2h.s[w12, 0]}}, p1, [x14]
            st1w {{za3h.s[w12, 0]}}, p2, [x14, x9, lsl #2]
        6:  add x14, x14, {row_bytes}
            add x12, x12, #1
            add x13, x13, #1
            cmp x13, {rows}
            b.hs 7f
            cmp x12, x10
            b.lo 4b
            b 2b
        7:  add x11, x11, x10
            cmp x11, {columns}
            b.lo 1b
            smstop
            msr fpsr, x8
        """

    def _find(self, place: str, matrix: str, line: str, line_bytes: str) -> str:
        """Where a line's first word lies."""
        return f"""
            and x16, {line}, #{self.width - 1}
            sub x17, {line}, x16
            madd {place}, x17, {line_bytes}, {matrix}
            add {place}, {place}, x16, lsl #2"""

    def _accumulate(self) -> str:
        """Each step's vectors are loaded a turn of the loop before they are multiplied."""
        turns, rest = divmod(self.steps, _UNROLL)
        turn, lines = range(_UNROLL), list[str]()
        advance = [f"add {at}, {at}, #{_UNROLL * self.width * WORD}" for at in ("x14", "x15")]
        if turns:
            lines += [*map(_load, turn), *advance]
            if turns > 1:
                body = [line for step in turn for line in (self._multiply(step), _load(step))]
                lines += ["mov x16, $7", "3:", *body, *advance, "subs x16, x16, #1", "b.ne 3b"]
            lines += map(self._multiply, turn)
        return "\n".join([*lines, *map(_load, range(rest)), *map(self._multiply, range(rest))])

    def _multiply(self, step: int) -> str:
        size, first = {1: "s", 2: "h", 4: "b"}[self.outer.depth], 4 * step
        return "\n".join(
            f"{self.outer.instruction} za{2 * down + across}.s, p0/m, p0/m, "
            f"z{first + down}.{size}, z{first + 2 + across}.{size}"
            for down in range(2)
            for across in range(2)
        )


def _load(step: int) -> str:
    """Two vectors of each matrix. x1 to x3 hold the offsets of a turn's later steps."""
    offset = f", x{step}, lsl #2" if step else ""
    return "\n".join(
        f"ld1w {{z{first}.s, z{first + 1}.s}}, pn8/z, [{place}{offset}]"
        for first, place in ((4 * step, "x14"), (4 * step + 2, "x15"))
    )


# A caller may have left its own data in ZA, and a block that says where to save it. Arm's procedure
# call standard calls this committing a lazy save, and demands an abort if reserved bytes are set.
_SAVE_CALLERS_TILES = """
    mrs x8, tpidr2_el0
    cbz x8, 3f
    ldp x9, x10, [x8]       // the buffer, and the number of slices in 16 bits
    cmp x10, #16, lsl #12
    b.lo 1f
    brk #1
1:  cbz x9, 2f
    cbz x10, 2f
    sub w12, w10, #1
    rdsvl x11, #1
    madd x11, x12, x11, x9
    str za[w12, 0], [x11]
    mov x10, x12
    b 1b
2:  msr tpidr2_el0, xzr
3:"""

"""Resizing by tables, which say what each output row and column is a weighted sum of.

The inputs are the image, then for rows and for columns the (outputs, taps) indices and weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from farm.kernels.config import Config
from farm.kernels.conv import pixel
from farm.kernels.sums import Runs
from farm.kernels.template import Template

if TYPE_CHECKING:
    from farm.kernels.emitter import Emitter, Expr, Index, Pointer
    from farm.kernels.tail import Finisher

_MOST_UNROLLED_TAPS = 16
_RUN = 256  # taps; more are summed in runs


class Resize(Template):
    name = "resize"
    ops = ("resize",)

    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        source, rows, row_weights, columns, column_weights = inputs
        image = self.task.inputs[0]
        down, across = self.task.inputs[1].shape[1], self.task.inputs[3].shape[1]
        batches, height, width, channels = self.task.shape

        def tap(batch: Index, y: Index, x: Index, number: Index) -> tuple[Pointer, Expr]:
            i, j = e.divide(number, across)
            i, j = y * down + i, x * across + j
            place = pixel(
                source, image, batch, e.let((rows + i).load()), e.let((columns + j).load())
            )
            return place, e.let((row_weights + i).load() * (column_weights + j).load())

        for batch, y, x in e.grid(batches, height, width):
            count = down * across
            known = [tap(batch, y, x, n) for n in range(count) if count <= _MOST_UNROLLED_TAPS]
            for channel, lanes in e.vectors(channels):
                total = e.register(e.constant(-0.0, lanes), lanes)  # -0 changes no value
                runs = Runs(e, [total], count > _RUN)
                for place, weight in known or (tap(batch, y, x, n) for n in runs.loop(count, _RUN)):
                    value = (place + channel).load(lanes)
                    total.set(e.fma(value, e.broadcast(weight, lanes), total.value))
                runs.finish()
                finish((batch * height + y) * width + x, channel, total.value, lanes)

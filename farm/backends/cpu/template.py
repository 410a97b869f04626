"""What a template for the CPU adds: its loop nest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from farm.backends.template import Template
from farm.ir.config import Config

if TYPE_CHECKING:
    from farm.backends.cpu.finisher import Finisher
    from farm.loops.emitter import Emitter, Pointer


class CpuTemplate(Template):
    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        """Writes the loops, handing each vector of the result to `finish`."""
        raise NotImplementedError

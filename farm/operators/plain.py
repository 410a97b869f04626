"""Operators that bring their own kernel."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.ir.operator import Computation
from farm.ir.task import Task

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Finish, Pointer


@dataclass(frozen=True)
class PlainComputation(Computation):
    """A computation with one loop nest and no knobs. The CPU back end makes a template of it."""

    @classmethod
    def template_name(cls) -> str:
        """What stored configs call that template."""
        return cls.name

    @abstractmethod
    def emit(self, e: Emitter, task: Task, inputs: Sequence[Pointer], finish: Finish) -> None:
        """Writes the loops, handing each vector of the result to `finish`."""

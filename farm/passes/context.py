"""What a pass knows beside the graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from farm.backends.backend import Backend
from farm.loops.machine import Machine


@dataclass
class Context:
    """The target, and the alternatives that a plan `wants`. It notes what the passes offer."""

    backend: Backend
    machine: Machine
    wants: Mapping[str, str]
    offers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    choices: dict[str, str] = field(default_factory=dict)

    def choose(self, decision: str, default: str, *others: str) -> str:
        """Offers alternatives that give the same answer. Selections store these names."""
        self.offers[decision] = (default, *others)
        if self.wants.get(decision) in others:
            self.choices[decision] = self.wants[decision]
        return self.choices.get(decision, default)

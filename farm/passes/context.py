"""What a pass knows beside the graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from farm.backends.backend import Backend
from farm.ir.machine import Machine


@dataclass
class Context:
    """The target, and the alternatives that a plan `wants`. It notes what the passes offer.

    With no plan, each decision goes the way that usually wins.
    """

    backend: Backend
    machine: Machine
    wants: Mapping[str, str] | None
    offers: dict[str, str] = field(default_factory=dict)
    choices: dict[str, str] = field(default_factory=dict)

    def takes(self, kind: str, node: str, alternative: str, usually: bool = False) -> bool:
        """Offers a node an alternative that gives the same answer. Selections store these names."""
        if (settled := self.backend.settled(kind)) is not None:
            return settled
        decision = f"{kind} of {node}"
        is_wanted = usually if self.wants is None else self.wants.get(decision) == alternative
        # Nodes that share a name share a decision, or no plan could spell it.
        is_taken = decision in self.choices if decision in self.offers else is_wanted
        self.offers[decision] = alternative
        if is_taken:
            self.choices[decision] = alternative
        return is_taken

"""A config: one way to compute a task."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

METASCHEDULE = "metaschedule"
THREADS = "threads"  # A knob that any config may have: how many of the threads it uses.


@dataclass(frozen=True)
class Config:
    """A template's name and version with its knob values, or a MetaSchedule trace as JSON text."""

    template: str
    version: int
    knobs: tuple[tuple[str, int], ...] = ()
    trace: str | None = None

    @staticmethod
    def of(template: str, version: int, **knobs: int) -> "Config":
        return Config(template, version, tuple(sorted(knobs.items())))

    @staticmethod
    def of_trace(trace: Any) -> "Config":
        return Config(METASCHEDULE, 1, trace=_canonical(trace))

    def __getitem__(self, knob: str) -> int:
        return dict(self.knobs)[knob]

    def __str__(self) -> str:
        return " ".join([self.template, *(f"{name}={value}" for name, value in self.knobs)])

    @cached_property
    def text(self) -> str:
        """Canonical JSON: equal configs give equal text."""
        return _canonical(self.to_json())

    def to_json(self) -> dict[str, Any]:
        body = {"trace": json.loads(self.trace)} if self.trace else {"knobs": dict(self.knobs)}
        return {"template": self.template, "version": self.version, **body}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Config":
        """Rebuilds what `to_json` gave. Data from outside needs validating first."""
        trace = _canonical(data["trace"]) if "trace" in data else None
        knobs = tuple(sorted(data.get("knobs", {}).items()))
        return Config(data["template"], data["version"], knobs, trace)


def _canonical(data: Any) -> str:
    return json.dumps(data, sort_keys=True, separators=(",", ":"))

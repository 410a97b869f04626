"""Which waiting request gets a free device."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

SECONDS_PER_PRIORITY_LEVEL = 5.0
OVERDUE_SECONDS = 15.0


@dataclass(frozen=True)
class Selector:
    """What farm asks for, as JSON in a request's `user` field. `pid` is the process that asks."""

    device: str | None = None
    device_class: str | None = None
    for_check: bool = False
    pid: int | None = None


@dataclass(frozen=True)
class Listing:
    """What the coordinator knows of an RPC server."""

    device: str
    device_class: str | None
    withheld: bool
    accelerators: tuple[str, ...] = ()  # their classes


@dataclass(frozen=True, eq=False)
class Request:
    """A client's wait for a device. A stock client has no selector."""

    selector: Selector | None
    priority: float
    since: float


def parse_selector(user: str) -> Selector | None:
    try:
        return Selector(**json.loads(user))
    except (TypeError, ValueError):
        return None


def accepts(selector: Selector | None, listing: Listing | None) -> bool:
    """A server that the settings don't list has no known target, so only stock clients get it."""
    if listing is None:
        return selector is None
    selector = selector or Selector()
    return (
        (selector.for_check or not listing.withheld)
        and selector.device in (None, listing.device)
        and selector.device_class in (None, listing.device_class, *listing.accelerators)
    )


def in_turn(requests: Iterable[Request], now: float) -> list[Request]:
    """Health checks, then the overdue by age, then the rest by priority plus time waited."""

    def rank(request: Request) -> tuple[int, float]:
        waited = now - request.since
        if request.selector and request.selector.for_check:
            return 0, -waited
        if waited >= OVERDUE_SECONDS:
            return 1, -waited
        return 2, -request.priority - waited / SECONDS_PER_PRIORITY_LEVEL

    return sorted(requests, key=rank)

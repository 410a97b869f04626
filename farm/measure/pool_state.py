"""What a device pool's threads share, and the events by which alone it changes."""

import threading
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import assert_never

from farm.rpc.session import RpcSession


@dataclass(frozen=True)
class PoolState:
    """A snapshot of a device pool."""

    leases: Counter[str] = field(default_factory=Counter)  # by device
    sessions: frozenset[RpcSession] = frozenset()
    # Seconds that jobs have waited with no session open, since a device last ran one.
    unserved: float = 0.0
    # Seconds spent waiting for the host's cores, since a device last had them.
    locked_out: float = 0.0
    first_trouble: str | None = None
    # The devices that can't run the number of threads asked for.
    mismatched: frozenset[str] = frozenset()


@dataclass(frozen=True)
class LeaseGranted:
    device: str


@dataclass(frozen=True)
class LeaseEnded:
    device: str


@dataclass(frozen=True)
class SessionOpened:
    session: RpcSession


@dataclass(frozen=True)
class SessionClosed:
    session: RpcSession


@dataclass(frozen=True)
class JobsWaited:
    seconds: float


@dataclass(frozen=True)
class JobRan:
    pass


@dataclass(frozen=True)
class CoresAwaited:
    seconds: float


@dataclass(frozen=True)
class CoresTaken:
    pass


@dataclass(frozen=True)
class DeviceFailed:
    device: str
    error: str


@dataclass(frozen=True)
class ThreadsRefused:
    device: str


PoolEvent = (
    LeaseGranted
    | LeaseEnded
    | SessionOpened
    | SessionClosed
    | JobsWaited
    | JobRan
    | CoresAwaited
    | CoresTaken
    | DeviceFailed
    | ThreadsRefused
)


def after(state: PoolState, event: PoolEvent) -> PoolState:
    match event:
        case LeaseGranted(device):
            return replace(state, leases=state.leases + Counter([device]))
        case LeaseEnded(device):
            return replace(state, leases=state.leases - Counter([device]))
        case SessionOpened(session):
            return replace(state, sessions=state.sessions | {session})
        case SessionClosed(session):
            return replace(state, sessions=state.sessions - {session})
        case JobsWaited(seconds):
            return state if state.sessions else replace(state, unserved=state.unserved + seconds)
        case JobRan():
            return replace(state, unserved=0.0)
        case CoresAwaited(seconds):
            return replace(state, locked_out=state.locked_out + seconds)
        case CoresTaken():
            return replace(state, locked_out=0.0)
        case DeviceFailed(device, error):
            return replace(state, first_trouble=state.first_trouble or f"{device}: {error}")
        case ThreadsRefused(device):
            return replace(state, mismatched=state.mismatched | {device})
        case _:
            assert_never(event)


class PoolLedger:
    """The one owner of a pool's state. Any thread may read `state`, or `note` an event."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._state = PoolState()

    @property
    def state(self) -> PoolState:
        return self._state

    def note(self, event: PoolEvent) -> PoolState:
        with self._lock:
            self._state = after(self._state, event)
            return self._state

"""What the coordinator tells others about a device."""

from dataclasses import dataclass
from enum import StrEnum

from farm.target import DeviceClass


class State(StrEnum):
    """Whether a device can take work, or why not."""

    STARTING = "starting"
    READY = "ready"
    BUSY = "busy"
    COOLING = "cooling"
    OFFLINE = "offline"
    QUARANTINED = "quarantined"


@dataclass(frozen=True)
class DeviceStatus:
    """A snapshot of one device.

    `throttled_at` is when the device was last seen hot, in Unix seconds.
    """

    name: str
    key: str
    state: State
    reason: str | None = None
    device_class: DeviceClass | None = None
    cpus: tuple[int, ...] = ()
    threads: int = 1
    shares_host_cores: bool = False
    temperature: float | None = None
    software: str = ""
    throttled_at: float | None = None

    @property
    def is_working(self) -> bool:
        return self.state in (State.READY, State.BUSY)

    def to_json(self) -> dict[str, object]:
        known = self.device_class
        return {
            "name": self.name,
            "key": self.key,
            "state": self.state.value,
            "reason": self.reason,
            "device_class": known.id if known else None,
            "description": known.description if known else None,
            "emulated": known.emulated if known else None,
            "target": known.target.for_tvm(self.threads) if known else None,
            "cpus": list(self.cpus),
            "threads": self.threads if known else None,
            "temperature": self.temperature,
        }

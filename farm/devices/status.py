"""What the coordinator tells others about a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from farm.ir.target import BACKEND_NAMES, PROCESSORS, DeviceClass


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

    `throttled_at` is when the device was last seen hot, in Unix seconds. `accelerators` is empty
    until the device has been asked. Then it has, for each back end with a driver, the class or why
    there is none. `holder` is the process of farm's that has leased it. `cores` is how many it may
    run threads on, or 0 if that is unknown.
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
    accelerators: Mapping[str, DeviceClass | str] = field(default_factory=dict, hash=False)
    holder: int | None = None
    cores: int = 0

    @property
    def classes(self) -> list[DeviceClass]:
        found = (self.device_class, *self.accelerators.values())
        return [known for known in found if isinstance(known, DeviceClass)]

    def class_for(self, backend: str) -> DeviceClass | None:
        return next((known for known in self.classes if known.target.backend == backend), None)

    def problem_with(self, backend: str) -> str | None:
        reason = self.accelerators.get(backend)
        return lack_text(self.name, backend, reason) if isinstance(reason, str) else None

    def is_of(self, class_id: str) -> bool:
        return any(known.id == class_id for known in self.classes)

    @property
    def is_working(self) -> bool:
        return self.state in (State.READY, State.BUSY)

    def to_json(self) -> dict[str, object]:
        known = self.device_class
        fields: dict[str, object] = {
            "name": self.name,
            "key": self.key,
            "state": self.state.value,
            "reason": self.reason,
            "holder": self.holder,
            "device_class": known.id if known else None,
            "description": known.description if known else None,
            "emulated": known.emulated if known else None,
            "target": known.target.for_tvm(self.threads) if known else None,
            "cpus": list(self.cpus),
            "threads": self.threads if known else None,
            "temperature": self.temperature,
        }
        for backend in BACKEND_NAMES[1:]:
            name, known = PROCESSORS[backend].lower(), self.class_for(backend)
            fields[name] = known and {"device_class": known.id, **known.target.to_json()[name]}
            fields[f"{name}_problem"] = None if known else self.accelerators.get(backend)
        return fields


def lack_text(device: str, backend: str, reason: str) -> str:
    return f"{device} has no usable {PROCESSORS[backend]}. {reason}"

"""What the coordinator tells others about a device."""

from dataclasses import dataclass
from enum import StrEnum

from farm.ir.target import BACKEND_NAMES, DeviceClass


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

    `throttled_at` is when the device was last seen hot, in Unix seconds. `gpu` is its GPU's class,
    or why it has none, or None until it has been asked. `holder` is the process of farm's that has
    leased it. `cores` is how many it may run threads on, or 0 if that is unknown.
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
    gpu: DeviceClass | str | None = None
    holder: int | None = None
    cores: int = 0

    def class_for(self, backend: str) -> DeviceClass | None:
        if backend == "cpu":
            return self.device_class
        return self.gpu if isinstance(self.gpu, DeviceClass) else None

    def is_of(self, class_id: str) -> bool:
        return any(known and known.id == class_id for known in map(self.class_for, BACKEND_NAMES))

    @property
    def is_working(self) -> bool:
        return self.state in (State.READY, State.BUSY)

    def to_json(self) -> dict[str, object]:
        known, gpu = self.device_class, self.class_for("opencl")
        return {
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
            "gpu": gpu and {"device_class": gpu.id, **gpu.target.to_json()["gpu"]},
            "gpu_problem": self.gpu if isinstance(self.gpu, str) else None,
        }

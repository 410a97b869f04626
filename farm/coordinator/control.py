"""The coordinator's side of its control socket: a line of JSON in, a line of JSON out."""

import asyncio
import contextlib
import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from farm.coordinator.registry import DeviceRegistry
from farm.host import waiting

LINE_LIMIT = 1 << 24
# Commands publish every second, but loading a large model can hold that up.
_SILENT_AFTER = 20.0


@dataclass
class _Published:
    """One command's jobs, and when it last told of them."""

    jobs: list[dict[str, Any]] = field(default_factory=list)
    heard: float = 0.0

    def current(self) -> list[dict[str, Any]]:
        return [
            job | {"state": state} | ({} if state == "active" else {"seconds_left": None})
            for job in self.jobs
            for state in [self._state(job["pid"])]
        ]

    def _state(self, pid: int) -> str:
        if (process := waiting.find_process(pid)) and process.is_suspended:
            return "suspended"
        return "silent" if time.monotonic() - self.heard > _SILENT_AFTER else "active"


class Control:
    """The server that answers commands' requests.

    It sets `finished` when the coordinator has no reason left to run. One that a command started
    for itself ends after its last client. That of `farm up` ends with the command that started it,
    unless it is told to stay.
    """

    def __init__(self, registry: DeviceRegistry, description: Mapping[str, Any]) -> None:
        self.finished = asyncio.Event()
        self._registry, self._description = registry, description
        self._jobs_by_client: dict[asyncio.StreamWriter, _Published] = {}
        self._stays = False

    def live(self) -> dict[str, Any]:
        """What the dashboard shows."""
        return {
            "tracker": self._description["tracker"],
            "devices": [status.to_json() for status in self._registry.statuses()],
            "jobs": [job for each in self._jobs_by_client.values() for job in each.current()],
        }

    async def serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, is_starter: bool = False
    ) -> None:
        published = self._jobs_by_client[writer] = _Published()
        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):
                while not self.finished.is_set() and (line := await reader.readline()):
                    request = json.loads(line)
                    if request["do"] == "leave":
                        self._leave(writer, is_starter)
                    writer.write(json.dumps(self._answer(request, published)).encode() + b"\n")
                    await writer.drain()
        finally:
            self._leave(writer, is_starter)
            writer.close()

    def _leave(self, client: asyncio.StreamWriter, is_starter: bool) -> None:
        self._jobs_by_client.pop(client, None)
        is_needed = not is_starter if self._description["is_up"] else self._jobs_by_client
        if not (self._stays or is_needed):
            self.finished.set()

    def _answer(self, request: Mapping[str, Any], published: _Published) -> object:
        device = self._registry.find(request.get("device", ""))
        match request["do"]:
            case "describe":
                return self._description
            case "devices":
                return [asdict(status) for status in self._registry.statuses()]
            case "fault" if device:
                device.report_fault(request["text"])
            case "success" if device:
                device.report_success()
            case "publish":
                published.jobs, published.heard = request["jobs"], time.monotonic()
            case "jobs":
                return self.live()["jobs"]
            case "start":
                self._registry.start(request["keys"])
            case "stay":
                self._stays = True
            case "leave":
                return self.finished.is_set()
        return None

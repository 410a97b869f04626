"""How `up`, `status` and `doctor` look. What devices and settings say is shown as plain text."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from farm.api.fleet import FleetStatus
from farm.devices.status import DeviceStatus, State
from farm.ir.target import PROCESSORS

if TYPE_CHECKING:
    from farm.api.doctor import Finding

_STYLES = {
    State.STARTING: "cyan",
    State.READY: "green",
    State.BUSY: "green",
    State.COOLING: "yellow",
    State.OFFLINE: "red",
    State.QUARANTINED: "red",
}


def print_status(status: FleetStatus) -> None:
    console = Console()
    table = Table(box=None, pad_edge=False)
    for heading in ("Device", "Key", "Class", "Threads", "State"):
        table.add_column(heading, overflow="fold")
    for device in status.devices:
        known = device.device_class
        cells = [device.name, device.key, *((known.id, str(device.threads)) if known else "--")]
        table.add_row(*map(_plain, cells), Text(device.state, _STYLES[device.state]))
    console.print(table)
    console.print()
    classes = {device.device_class for device in status.devices if device.device_class}
    lines = sorted({f"{known.id}: {known.description}" for known in classes})
    for each in status.devices:
        for beside in filter(None, map(each.class_for, each.accelerators)):
            processor = PROCESSORS[beside.target.backend]
            lines.append(f"{processor} of {each.name}: {beside.description}, class {beside.id}")
    if status.tracker:
        lines += [f"{each.name}: {each.reason}" for each in status.devices if each.reason]
        lines.append(f"Tracker: {status.tracker}")
    else:
        lines.append("The farm is not up. Run `farm up`.")
    if status.dashboard:
        lines.append(f"Dashboard: http://{status.dashboard.dialable}/")
    for line in lines:
        console.print(_plain(line), soft_wrap=True)


class ChangeLog:
    """The devices' states as plain lines.

    Prints each warning once, and a line whenever a device's state or reason changes.
    """

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._warned: set[str] = set()
        self._shown: dict[str, Text] = {}

    def show(self, status: FleetStatus) -> None:
        for warning in status.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self._console.print(Text(f"Warning: {warning}", "yellow"))
        for device in status.devices:
            line = _describe(device)
            if self._shown.get(device.name) != line:
                self._shown[device.name] = line
                self._console.print(line)


def print_findings(findings: Iterable["Finding"]) -> None:
    console = Console(soft_wrap=True)
    for finding in findings:
        mark = Text("ok     ", "green") if finding.ok else Text("PROBLEM", "red")
        console.print(mark + _plain(f" {finding.subject}: {finding.detail}"))


def _describe(device: DeviceStatus) -> Text:
    state = State.READY if device.is_working else device.state
    reason = _plain(f": {device.reason}" if device.reason else "")
    return Text.assemble(_plain(f"{device.name} is "), (state.value, _STYLES[state]), reason)


def _plain(text: str) -> Text:
    """Rich passes on escape sequences, with which a device could drive the terminal."""
    return Text("".join(character if character.isprintable() else " " for character in text))

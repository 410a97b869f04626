"""What a stock TVM program needs in order to run its own kernels on the farm's devices."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.coordinator import state
from farm.coordinator.client import connect
from farm.errors import FarmError, InputError
from farm.measure import leases
from farm.planning.classes import SeveralClasses, attached_class, current_settings
from farm.store.database import open_store
from farm.toolchains import Toolchain, toolchain_for


@dataclass(frozen=True)
class TvmDevice:
    """The devices of one key: the tracker's address, and a `target` for `tvm.target.Target`."""

    key: str
    host: str
    port: int
    target: dict[str, object]
    _toolchain: Toolchain = field(repr=False)

    def export(self, module: Any) -> str:
        """Links a built module for the devices, which have no linker, and returns the file's path.

        The file is alone in a new temporary folder, because MetaSchedule removes the folder of
        whatever its `f_export` returns. Any other caller should remove it too.
        """
        folder = Path(tempfile.mkdtemp(prefix="farm-kernel-"))
        # A session that loads two libraries of the same name would get the first one twice.
        library = folder / f"{folder.name}.so"
        module.export_library(library, fcompile=self._link)
        return str(library)

    def _link(self, output: str, objects: list[str]) -> None:
        self._toolchain.link([Path(each) for each in objects], Path(output))


def tvm_device(key: str | None = None, *, config: Path | None = None) -> TvmDevice:
    """The farm must be up, and the key's devices of one class: the tracker may grant any one."""
    settings, running = current_settings(config), state.read()
    if running is None or running.process() is None:
        raise FarmError("The farm is not up, so TVM has no tracker to ask. Run `farm up --detach`.")
    (key,) = leases.choose_keys(settings, [key] if key else [])
    with connect(settings, [key]) as farm, open_store() as store:
        try:
            found = attached_class(farm, store, key, None)
        except SeveralClasses:
            raise InputError(
                f"The key {key!r} has devices of several classes, and TVM can't choose among them. "
                "Give each kind of device a key of its own."
            ) from None
        toolchain = toolchain_for(found.target, farm.settings, key)
        return TvmDevice(key, *farm.tracker, found.target.for_tvm(found.threads), toolchain)

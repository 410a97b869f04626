"""Which device class a command means."""

import time
from collections.abc import Sequence
from pathlib import Path

from farm.backends import cpu_class
from farm.builds.timeouts import Timeouts
from farm.coordinator import state
from farm.coordinator.client import Farm, connect
from farm.devices.local import local_class
from farm.devices.named_targets import named_class
from farm.devices.status import State
from farm.errors import FarmError, InputError
from farm.host import waiting
from farm.ir.target import DEFAULT_BACKEND, DeviceClass
from farm.measure import leases
from farm.settings import Settings, load_settings
from farm.store.database import Store

# A device's first start includes compiling its agent.
_START_SECONDS = 1800.0
_POLL_SECONDS = 0.1


class SeveralClasses(InputError):
    """A command that is for one class has `classes` to choose from."""

    classes: list[DeviceClass]


def current_settings(config: Path | None) -> Settings:
    """Where the settings list no devices, those of a running coordinator are meant."""
    settings = load_settings(config)
    if "devices" in settings.model_fields_set or state.read() is None:
        return settings
    with connect(settings, keys=()) as farm:
        return farm.settings


def classes_to_build(
    settings: Settings,
    store: Store,
    key: str | None,
    class_id: str | None,
    target: str | None,
    every: bool,
    backend: str = DEFAULT_BACKEND,
) -> tuple[str, list[DeviceClass]]:
    """The key and its class or, with `every`, all its classes. A named target is its own key."""
    if target is not None:
        return target, [named_class(target, backend)]
    try:
        key, chosen = known_class(settings, store, key, class_id, backend)
    except SeveralClasses as several:
        if not every:
            raise
        return key or leases.choose_keys(settings, [])[0], several.classes
    return key, [chosen]


def known_class(
    settings: Settings,
    store: Store,
    key: str | None,
    class_id: str | None,
    backend: str = DEFAULT_BACKEND,
) -> tuple[str, DeviceClass]:
    """The key and class. A device is asked only if the database has no class for its key."""

    def stored(key: str) -> list[DeviceClass]:
        return [known for known in store.classes(key) if known.target.backend == backend]

    keys = list(dict.fromkeys([*settings.keys, *store.keys()]))
    if key is not None and key not in keys:
        raise InputError(f"No device has the key {key!r}. The keys are: {', '.join(keys)}.")
    if class_id is not None:
        found = {
            (each, known.id): known
            for each in ([key] if key else keys)
            for known in (*stored(each), *_local_classes(settings, each, backend))
        }
        chosen = pick_class(list(found.values()), class_id)
        return next(each for each, known_id in found if known_id == chosen.id), chosen

    key = key or leases.choose_keys(settings, [])[0]
    ways_in = {device.via for device in settings.devices if device.key == key}
    # Records imported from another farm's "local" are not this machine's.
    if ways_in == {"local"}:
        return key, pick_class(_local_classes(settings, key, backend, is_needed=True), None)
    if classes := stored(key):
        return key, pick_class([*classes, *_local_classes(settings, key, backend)], None)
    with connect(settings, [key]) as farm:
        return key, attached_class(farm, store, key, None, backend, needs_device=False)


def attached_class(
    farm: Farm,
    store: Store,
    key: str,
    class_id: str | None,
    backend: str = DEFAULT_BACKEND,
    needs_device: bool = True,
) -> DeviceClass:
    """Waits for the key's devices to be probed and, with `needs_device`, for one to start."""
    start, mentioned = time.monotonic(), None
    while True:
        devices = [device for device in farm.devices() if device.key == key]
        starting = [device for device in devices if device.state == State.STARTING]
        classes = [known for device in devices if (known := device.class_for(backend))]
        is_served = any(
            device.is_working
            and (known := device.class_for(backend))
            and _is_named(known, class_id)
            for device in devices
        )
        all_probed = all(d.class_for(backend) or d.problem_with(backend) for d in starting)
        if error := leases.no_backend(devices, backend):
            raise error
        waited = time.monotonic() - start
        if classes and (not starting or (all_probed and (is_served or not needs_device))):
            for known in classes:
                store.save_class(known, key)
            return pick_class(classes, class_id)
        # A stock server may be about to register, but a device with a fault has said so.
        lacks = (d.reason or backend in d.accelerators for d in devices)
        is_hopeless = devices and not starting and all(lacks)
        allowed = _START_SECONDS if starting else Timeouts.device
        if is_hopeless or waited > allowed:
            raise leases.no_device(key, devices, waited)
        subject = leases.wanted_text(key, devices)
        if waited > waiting.NOTICE_OF_START_AFTER and subject != mentioned:
            waiting.mention(mentioned := subject, allowed)
        time.sleep(_POLL_SECONDS)


def attached_classes(
    farm: Farm, store: Store, key: str, class_id: str | None = None
) -> list[DeviceClass]:
    """The one that is named, or else all that the key's devices have."""
    try:
        return [attached_class(farm, store, key, class_id)]
    except SeveralClasses as several:
        return several.classes


def check_target_is_alone(target: str | None, key: str | None, class_id: str | None) -> None:
    if target is not None and (key, class_id) != (None, None):
        raise InputError("--target is in place of --key and --class. Give it or them.")


def pick_class(classes: Sequence[DeviceClass], class_id: str | None) -> DeviceClass:
    by_id = {known.id: known for known in classes}
    if len(named := [known for known in by_id.values() if _is_named(known, class_id)]) == 1:
        return named[0]
    trouble = (
        f"There is no device class {class_id!r}."
        if class_id and not named
        else "There are several device classes."
    )
    lines = [f"  --class {known.id}  ({known.description})" for known in by_id.values()]
    advice = "Choose one:" if lines else "Leave --class out, so that the devices are asked."
    message = "\n".join([f"{trouble} {advice}", *lines])
    if class_id is None and by_id:
        several = SeveralClasses(message)
        several.classes = list(by_id.values())
        raise several
    raise InputError(message)


def _is_named(known: DeviceClass, class_id: str | None) -> bool:
    """An accelerator's class also answers to its CPU's id."""
    return class_id in (None, known.id, cpu_class(known).id)


def _local_classes(
    settings: Settings, key: str, backend: str, is_needed: bool = False
) -> list[DeviceClass]:
    """A device that lacks the processor is passed over, unless one `is_needed` and none has it."""
    local = [device for device in settings.devices if device.key == key and device.via == "local"]
    others = [device for device in settings.devices if device not in local]
    classes = []
    for device in local:
        alone = settings.model_copy(update={"devices": (device, *others)})
        try:
            classes.append(local_class(alone, key, backend))
        except FarmError:
            if backend == DEFAULT_BACKEND or (is_needed and not classes and device is local[-1]):
                raise
    return classes

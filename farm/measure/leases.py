"""Getting a session on one of the farm's devices."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

from farm.backends import DRIVERS
from farm.builds.timeouts import Timeouts
from farm.coordinator import link
from farm.coordinator.client import Farm
from farm.devices.status import DeviceStatus
from farm.errors import FarmError, InputError
from farm.host import background, cores, disk, waiting
from farm.rpc import session as rpc
from farm.rpc import tracker
from farm.settings import Settings

RETRY_PAUSE = 0.5
WATCH_INTERVAL = 2.0


@dataclass(frozen=True)
class LeaseRequest:
    """What to ask the tracker and the device for."""

    key: str
    device_class: str
    threads: int
    priority: int


@dataclass(frozen=True)
class Lease:
    """An open session, and the device that it is on."""

    session: rpc.RpcSession
    device: DeviceStatus


def choose_keys(settings: Settings, keys: Sequence[str]) -> list[str]:
    """The keys that were asked for, or else the only one there is."""
    known = settings.keys
    for key in keys:
        if key not in known:
            raise InputError(f"no device has the key {key!r}. The keys are: {', '.join(known)}.")
    if not keys and len(known) != 1:
        raise InputError(f"there are several keys: {', '.join(known)}. Choose with --key.")
    return list(dict.fromkeys(keys)) or known


@contextlib.contextmanager
def lease(
    farm: Farm,
    key: str,
    device_class: str,
    threads: int,
    *,
    priority: int = 1,
    wait: float = Timeouts.device,
    lifetime: float = 3600.0,
) -> Iterator[Lease]:
    """One session, for work that isn't retried.

    On a device that shares this machine's cores nothing of farm's compiles meanwhile, so build
    first.
    """
    with waiting.mentioning(lambda: wanted_text(key, _of_key(farm, key)), wait):
        held = _acquire(farm, LeaseRequest(key, device_class, threads, priority), wait, lifetime)
    turn = cores.timing() if held.device.shares_host_cores else contextlib.nullcontext()
    with held.session, turn, _watching_coordinator(farm, held.session):
        yield held


def _acquire(farm: Farm, request: LeaseRequest, wait: float, lifetime: float) -> Lease:
    key, device_class, threads, priority = astuple(request)
    if full := full_disk(_of_key(farm, key)):
        raise full
    deadline, trouble = time.monotonic() + wait, None
    while (remaining := deadline - time.monotonic()) > 0:
        try:
            grant = tracker.request_device(
                farm.tracker, key, device_class=device_class, priority=priority, timeout=remaining
            )
            if grant is None:
                break
            device = next(status for status in farm.devices() if status.name == grant.device)
            session = rpc.connect(
                grant.host, grant.port, grant.matchkey, threads=threads, lifetime=lifetime
            )
        except rpc.ThreadMismatch as mismatch:
            raise InputError(f"{device.name}: {mismatch}") from None
        except (OSError, rpc.RpcError) as error:
            trouble = str(error)
            time.sleep(RETRY_PAUSE)
            continue
        return Lease(session, device)
    raise no_device(key, _of_key(farm, key), wait, trouble)


@contextlib.contextmanager
def _watching_coordinator(farm: Farm, session: rpc.RpcSession) -> Iterator[None]:
    """The session goes through the coordinator, whose silence would pass for the model's."""
    is_over = threading.Event()

    def watch() -> None:
        try:
            while not is_over.wait(WATCH_INTERVAL):
                farm.devices()
        except link.Silent:
            session.abort()
        except (FarmError, OSError):
            pass  # The coordinator is gone, so the session fails by itself.

    background.start(watch, name="watchdog")
    try:
        yield
    except FarmError:
        if farm.is_silent:
            raise link.Silent(0) from None
        raise
    finally:
        is_over.set()


def _of_key(farm: Farm, key: str) -> list[DeviceStatus]:
    return [device for device in farm.devices() if device.key == key]


def wanted_text(key: str, devices: Sequence[DeviceStatus]) -> str:
    states = "; ".join(map(state_text, devices))
    return f"a device of the key {key!r} ({states or 'none is attached'})"


def full_disk(devices: Sequence[DeviceStatus]) -> FarmError | None:
    """The error, if all that keeps every device from working is a full folder on this machine."""
    errors = [disk.reported(device.reason) for device in devices]
    return errors[0] if errors and all(errors) else None


def no_device(
    key: str, devices: Sequence[DeviceStatus], waited: float, trouble: str | None = None
) -> FarmError:
    if full := full_disk(devices):
        return full
    lines = [f"no device of the key {key!r} could be used for {waited:.0f} s."]
    lines += [f"  first error: {trouble}"] if trouble else []
    lines += [f"  {state_text(device)}" for device in devices]
    return FarmError("\n".join([*lines, "Run `farm doctor`, then try again."]))


def crowding_notices(devices: Sequence[DeviceStatus], threads: int) -> list[str]:
    return [
        f"--threads {threads} is more than the {d.cores} core(s) that {d.name} has for farm. Its "
        f"threads take turns, so timings are slow and unsteady. Use --threads {d.cores} or less."
        for d in devices
        if 0 < d.cores < threads
    ]


def backend_problems(devices: Sequence[DeviceStatus], backend: str) -> list[str]:
    return list(filter(None, (device.problem_with(backend) for device in devices)))


def no_backend(devices: Sequence[DeviceStatus], backend: str) -> FarmError | None:
    """The error, once it is known of every device that it lacks the back end's processor."""
    problems = backend_problems(devices, backend)
    if not problems or len(problems) < len(devices):
        return None
    advice = "says what a device needs. Without --backend, farm uses the CPU."
    return FarmError("\n".join([*problems, f"{DRIVERS[backend].manual} {advice}"]))


def state_text(device: DeviceStatus) -> str:
    return f"{device.name} is {device.state}" + (f": {device.reason}" if device.reason else "")

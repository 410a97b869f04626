"""Where `farm eval` runs a library: on all the devices of a class, or on this machine."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from farm.builds import fingerprints
from farm.builds.builder import Built
from farm.builds.timeouts import Timeouts
from farm.coordinator.client import Farm, connect
from farm.errors import FarmError
from farm.evaluation.scores import Example, Outputs
from farm.frontend.model import Model
from farm.host import cores
from farm.measure import comparison, host_model
from farm.measure.device_pool import DevicePool
from farm.measure.leases import LeaseRequest
from farm.measure.monitor import DeviceMonitor
from farm.measure.runner import DeviceRunner, Fault
from farm.planning import checking, specs
from farm.planning.specs import BuildSpec
from farm.rpc.session import RemoteError
from farm.rpc.vm import RemoteModel
from farm.settings import Settings
from farm.shipping import stand_ins
from farm.shipping.codes import Code, Library
from farm.shipping.stand_ins import StandIn
from farm.store.database import read_store

# Each new lease uploads the library again, so they last longer than in tuning.
_TIMEOUTS = Timeouts(lease=60.0, idle=5.0)
_MOST_EMULATED_WORK = 100 * stand_ins.MOST_EMULATED_WORK  # over all samples: some minutes


class OnDevices:
    """A batch whose device is lost goes to the next one. `places` are those that have answered."""

    def __init__(
        self,
        pool: DevicePool,
        model: Model,
        start: Callable[[DeviceRunner], RemoteModel],
        first_timeout: float,
        is_emulated: bool,
    ) -> None:
        self._pool, self._model, self._start = pool, model, start
        self._timeout, self.is_emulated = first_timeout, is_emulated
        self._started = weakref.WeakKeyDictionary[DeviceRunner, RemoteModel]()
        self.places: set[str] = set()

    @property
    def width(self) -> int:
        return self._pool.size

    def answer(self, examples: Sequence[Example]) -> Sequence[Outputs]:
        try:
            return self._pool.run(functools.partial(self._run, examples), comparison.TRANSFER_LIMIT)
        except Fault as fault:
            with checking.device_errors(fault.device.name):
                raise

    def _run(self, examples: Sequence[Example], runner: DeviceRunner) -> Sequence[Outputs]:
        if runner not in self._started:
            self._started[runner] = self._start(runner)
        remote, answers, slowest = self._started[runner], [], 0.0
        for example in examples:
            inputs, started = _inputs(self._model, example), time.monotonic()
            with runner.running(example.file):
                try:
                    answers.append(remote.run(inputs, self._timeout))
                except RemoteError as error:  # The library itself refuses this input.
                    raise _failed(example, runner.device.name, error) from None
            slowest = max(slowest, time.monotonic() - started)
        self._timeout = _TIMEOUTS.for_kernel(1, slowest, 0)  # so that a frozen device shows soon
        self.places.add(runner.device.name)
        return answers


class OnHost:
    """One process, which takes the batches in turn."""

    width = 1

    def __init__(self, run: Callable[[Outputs], Outputs], model: Model, way: StandIn) -> None:
        self._run, self._model, self._place = run, model, way.name
        self.is_emulated = way.emulator is not None
        self._lock, self.places = threading.Lock(), {way.name}

    def answer(self, examples: Sequence[Example]) -> Sequence[Outputs]:
        with self._lock, cores.working():
            return list(map(self._answer, examples))

    def _answer(self, example: Example) -> Outputs:
        try:
            return self._run(_inputs(self._model, example))
        except (FarmError, host_model.Crashed) as error:
            raise _failed(example, self._place, error) from None


@contextlib.contextmanager
def on_devices(spec: BuildSpec, settings: Settings) -> Iterator[tuple[OnDevices, Path]]:
    """With the library, which the first device checks unless one has before."""
    with specs.builder_for(spec, settings) as builder:
        library, peak_kernel = spec.build(builder), builder.peak_kernel()
        timeout = builder.pass_timeout(spec.program)
    with read_store() as store:
        fingerprint = fingerprints.of_library(library)
        known = store.latest_check(spec.model.identity, spec.scope, fingerprint)
    is_checked = known is not None and known.problem is None

    def start(runner: DeviceRunner) -> RemoteModel:
        nonlocal is_checked
        name = runner.session.upload_library(library)
        with runner.running(library):
            loaded = runner.session.load_library(name, library.stat().st_size)
            remote = RemoteModel(runner.session, loaded)
            if not is_checked:
                checking.verify(remote, library, spec, runner.device.name)
        is_checked = True
        return remote

    request = LeaseRequest(spec.key, spec.device_class.id, spec.scope.threads, priority=1)
    with connect(settings, [spec.key]) as farm, device_pool(farm, request, peak_kernel) as pool:
        yield OnDevices(pool, spec.model, start, timeout, spec.device_class.emulated), library


@contextlib.contextmanager
def device_pool(farm: Farm, request: LeaseRequest, peak_kernel: Built) -> Iterator[DevicePool]:
    stop = threading.Event()
    pool = DevicePool(farm, DeviceMonitor(farm, stop), request, peak_kernel, _TIMEOUTS)
    try:
        yield pool
    finally:
        pool.close()
        stop.set()


@contextlib.contextmanager
def on_host(spec: BuildSpec, settings: Settings, samples: int) -> Iterator[tuple[OnHost, Path]]:
    """In the way most like the library's own that can take this many samples, as a build checks."""
    code, trouble = Code([spec]), None
    is_small = samples * stand_ins.work_of_pass(code) <= _MOST_EMULATED_WORK
    with specs.builder_for(spec, settings) as builder, contextlib.ExitStack() as stack:
        library, timeout = Library([code], builder), builder.pass_timeout(spec.program)
        for way in stand_ins.ways_to_run(library, 0):
            if way.emulator and not is_small:
                continue
            running = host_model.running(
                way.build(), spec.scope.threads, timeout, way.number, way.emulator
            )
            try:
                run = stack.enter_context(running)
            except host_model.CannotStart as error:
                trouble = error
                continue
            yield OnHost(run, spec.model, way), library.build()
            return
    raise trouble or FarmError(f"This machine can't run code for {code.label}. Use a device.")


def _inputs(model: Model, example: Example) -> Outputs:
    return [example.feed[spec.name] for spec in model.inputs]


def _failed(example: Example, place: str, error: Exception) -> FarmError:
    return FarmError(f"On {place}, the model failed for {example.file}: {error}")

"""Times a model on a device."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, Unpack

import numpy as np

from farm.api import loading
from farm.api.classes import attached_class, current_settings
from farm.api.options import ModelOptions, takes_model_options
from farm.api.precisions import mixer_for
from farm.coordinator.client import Farm, connect
from farm.errors import InputError
from farm.frontend.model import Model
from farm.ir.program import Call
from farm.ir.target import DEFAULT_BACKEND, DeviceClass
from farm.measure import leases, sampling, timing
from farm.measure.disturbance import Patience
from farm.measure.timing import Latency
from farm.measure.watching import DURATION, ROUNDS, Watch
from farm.planning import checking, specs
from farm.planning.specs import BuildSpec
from farm.precision import mixed
from farm.precision.mixing import Mixer
from farm.precision.summary import Summary
from farm.records import PRECISIONS
from farm.rpc import vm
from farm.rpc.session import RpcSession
from farm.rpc.vm import RemoteModel
from farm.settings import Settings
from farm.sources.locating import ModelSource
from farm.store.database import Store, open_store

MAX_RUNS = 100_000

_LEASE_SECONDS = 24 * 3600


@dataclass(frozen=True)
class KernelTime:
    """A task, timed inside the running model.

    `time_ms` is for one of its `weight` calls, and `share` for all of them. `calls` has the ONNX
    nodes of each.
    """

    id: str
    label: str
    weight: int
    time_ms: float
    share: float
    gflops: float
    config: dict[str, Any]
    calls: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True)
class PrecisionTime(Summary):
    """The best library that `--precision` gives when it is `allowed_precision`.

    `speedup` is over float32, and None where they tie.
    """

    allowed_precision: str
    latency: Latency
    load_ms: float
    peak_memory_bytes: int | None
    speedup: float | None = None


@dataclass(frozen=True)
class BackendTime(Summary):
    """The best library of one back end. `processor` describes what it runs on.

    `speedup` is over the CPU, and None where they tie.
    """

    device_class: str
    processor: str
    threads: int
    tuned: bool
    latency: Latency
    load_ms: float
    peak_memory_bytes: int | None
    speedup: float | None = None


@dataclass(frozen=True)
class BenchResult(Summary):
    """A model's latencies on one device.

    `tuned` is None if no task is tuned, and `onnxruntime` unless the device is this machine.
    `precisions` has float32, the precision that was asked for and any other that is tuned.
    `backends` has the CPU, and each other back end that was asked for or is tuned.
    `load_ms` and `peak_memory_bytes` are what the best library takes up to its first answer.
    `disturbed` means that other work on the device slowed the timings.
    """

    model: str
    key: str
    device_class: str
    device: str
    emulated: bool
    threads: int
    max_error: float
    default: Latency
    tuned: Latency | None
    onnxruntime: Latency | None
    kernels: tuple[KernelTime, ...]
    notices: tuple[str, ...]
    precisions: tuple[PrecisionTime, ...] = ()
    load_ms: float | None = None
    peak_memory_bytes: int | None = None
    backends: tuple[BackendTime, ...] = ()
    disturbed: bool = False


@takes_model_options
def bench(
    model: ModelSource,
    *,
    key: str | None = None,
    device_class: str | None = None,
    threads: int | None = None,
    runs: int | None = None,
    profile: bool = False,
    config: Path | None = None,
    **options: Unpack[ModelOptions],
) -> BenchResult:
    """Checks and times the default and the best configs, in turn. No timing is stored.

    `runs` is by default what takes ten seconds. `profile` also times each kernel.
    """
    if runs is not None and not 1 <= runs <= MAX_RUNS:
        raise InputError(f"--runs must be from 1 to {MAX_RUNS:,}, not {runs}.")
    patience = Patience(monotonic(), is_for_models=True)
    settings = current_settings(config)
    (key,) = leases.choose_keys(settings, [key] if key else [])
    with specs.off_device_cores(settings):
        loaded = loading.load(model, options)
        mixer = mixer_for(loaded, options)
        loading.check_import(loaded)

    with connect(settings, [key]) as farm:
        settings = farm.settings
        with open_store() as store:
            chosen = attached_class(farm, store, key, device_class, options["backend"])
            with specs.off_device_cores(settings):
                spec = specs.make_spec(store, loaded, key, chosen, threads, mixer)
                others = dict(_other_precisions(store, loaded, spec, options["precision"]))
                beside = dict(_other_backends(store, farm, loaded, spec, threads))
        libraries = _compile(spec, others, settings)
        for name, other in beside.items():
            with specs.off_device_cores(settings), specs.builder_for(other, settings) as builder:
                libraries[name] = other.build(builder)
        best = "tuned" if "tuned" in libraries else "default"
        by_backend = sorted({best: spec, **beside}.items(), key=lambda each: each[1].scope.backend)
        # The session needs the CPU's threads, on a device that has the accelerator.
        threads, leased = by_backend[0][1].scope.threads, by_backend[-1][1].device_class
        with (
            leases.lease(farm, key, leased.id, threads, lifetime=_LEASE_SECONDS) as held,
            checking.device_errors(held.device.name),
        ):
            device = held.device
            started = {name: _start(held.session, path, loaded) for name, path in libraries.items()}
            remotes = {name: remote for name, (remote, _) in started.items()}
            errors = {
                name: checking.verify(
                    remote, libraries[name], (others | beside).get(name, spec), device.name
                ).error
                for name, remote in remotes.items()
            }
            for remote in remotes.values():
                remote.set_inputs(loaded.sample_inputs)
            timers = {name: _timer(remote) for name, remote in remotes.items()}
            if _is_this_machine(device.name, settings):
                timers["onnxruntime"] = timing.onnxruntime_timer(loaded, threads, device.cpus)
            timed = timing.time_in_turn(
                timers, runs, held.session, None if chosen.emulated else patience
            )
            latencies = timed.latencies
            rounds = sampling.rounds_to_fill(DURATION, 2e-3 * latencies[best].median_ms, *ROUNDS)
            kernel_times = _profile(held.session, remotes[best], spec, rounds) if profile else ()
        was_hot = any(
            now.name == device.name and now.throttled_at != device.throttled_at
            for now in farm.devices()
        )
    cautions = {
        f"{device.name} is emulated, so these times say nothing about speed.": chosen.emulated,
        f"{device.name} throttled while it was timed. Let it cool, then time it again.": was_hot,
        f"Other work on {device.name} disturbed these timings. Try again later.": timed.disturbed,
    }
    by_precision = sorted(
        {best: spec, **others}.items(),
        key=lambda each: PRECISIONS.index(each[1].model.identity.allowed_precision),
    )
    side_by_side = [
        PrecisionTime(
            each.model.identity.allowed_precision,
            latencies[name],
            **vars(started[name][1]),
            **vars(each.summary(libraries[name])),
            speedup=timed.speedup(name, by_precision[0][0]),
        )
        for name, each in by_precision
    ]
    return BenchResult(
        **vars(spec.summary(libraries[best])),
        **vars(started[best][1]),
        precisions=tuple(side_by_side),
        backends=tuple(
            BackendTime(
                each.device_class.id,
                each.device_class.description,
                each.scope.threads,
                bool(each.configs),
                latencies[name],
                **vars(started[name][1]),
                **vars(each.summary(libraries[name])),
                speedup=timed.speedup(name, by_backend[0][0]),
            )
            for name, each in by_backend
        ),
        model=loaded.identity.name,
        key=key,
        device_class=chosen.id,
        device=device.name,
        emulated=chosen.emulated,
        threads=spec.scope.threads,
        max_error=max(errors["default"], errors[best]),
        default=latencies["default"],
        tuned=latencies.get("tuned"),
        onnxruntime=latencies.get("onnxruntime"),
        kernels=kernel_times,
        disturbed=timed.disturbed,
        notices=(
            *spec.notices,
            *spec.import_notices,
            *leases.crowding_notices([device], threads),
            *(text for text, applies in cautions.items() if applies),
        ),
    )


def _other_precisions(
    store: Store, model: Model, spec: BuildSpec, lowest: str | None
) -> Iterator[tuple[str, BuildSpec]]:
    for precision in PRECISIONS[: PRECISIONS.index(lowest or PRECISIONS[-1]) + 1]:
        other = loading.allowing(model, precision)
        selection = store.selection_to_build(other.identity, spec.scope)
        mixer = Mixer(other, None, None) if selection and selection.mix else None
        if other.identity != model.identity and (mixer or precision == "float32"):
            place = spec.key, spec.device_class, spec.scope.threads
            yield precision, specs.make_spec(store, other, *place, mixer)


def _other_backends(
    store: Store, farm: Farm, model: Model, spec: BuildSpec, threads: int | None
) -> Iterator[tuple[str, BuildSpec]]:
    """The CPU, and the other back ends that are tuned. Each is in float32 unless tuned for less."""
    devices = (d for d in farm.devices() if d.key == spec.key and d.is_of(spec.device_class.id))
    classes: dict[str, DeviceClass] = {}
    for known in (known for d in devices if d.is_working for known in d.classes):
        if known.target.backend != spec.scope.backend:
            classes.setdefault(known.target.backend, known)
    for backend, known in classes.items():
        is_default = backend == DEFAULT_BACKEND
        for other in (model, loading.allowing(model, "float32")):
            scopes = [
                s for s in store.selection_scopes(other.identity) if s.device_class == known.id
            ]
            selection = store.selection_to_build(other.identity, scopes[0]) if scopes else None
            if selection or (is_default and other.identity.allowed_precision == "float32"):
                mixer = Mixer(other, None, None) if selection and selection.mix else None
                own = (
                    selection.scope.threads if selection and (mixer or not is_default) else threads
                )
                yield backend, specs.make_spec(store, other, spec.key, known, own, mixer)
                break


def _compile(
    spec: BuildSpec, others: Mapping[str, BuildSpec], settings: Settings
) -> dict[str, Path]:
    """The model's libraries by name."""
    identity, usual = mixed.library_identity(spec.model), spec.default_program
    with specs.off_device_cores(settings), specs.builder_for(spec, settings) as builder:
        libraries = {"default": builder.model(usual, identity, {})}
        if spec.configs or spec.borrowed or spec.program.choices != usual.choices:
            libraries["tuned"] = spec.build(builder)
        return libraries | {name: other.build(builder) for name, other in others.items()}


def _start(session: RpcSession, library: Path, model: Model) -> tuple[RemoteModel, vm.Footprint]:
    name, size = session.upload_library(library), library.stat().st_size
    return vm.start(session, name, size, model.sample_inputs, vm.FIRST_RUN_TIMEOUT)


def _timer(remote: RemoteModel) -> sampling.Timer:
    return lambda passes: remote.time(repeat=passes)


def _is_this_machine(name: str, settings: Settings) -> bool:
    return any(d.name == name and d.via == "local" and not d.emulator for d in settings.devices)


def _profile(
    session: RpcSession, remote: RemoteModel, spec: BuildSpec, rounds: int
) -> tuple[KernelTime, ...]:
    """Largest share first."""
    program, configs = spec.program, spec.all_configs
    watch = Watch(session, remote, len(program.steps))
    table = np.median([watch.round(vm.FIRST_RUN_TIMEOUT)[1] for _ in range(rounds)], axis=0)
    watch.stop()
    totals = {task_id: np.zeros(2) for task_id in program.kernels}
    nodes = defaultdict(list)
    for step, entry in zip(program.steps, table, strict=False):
        if isinstance(step, Call):
            totals[step.task.id] += entry
            nodes[step.task.id].append(step.nodes)
    times = [
        KernelTime(
            id=task_id,
            label=program.kernels[task_id].task.label(),
            weight=int(count),
            time_ms=float(1e3 * seconds / count) if count else 0.0,
            share=float(seconds / table[:, 0].sum()),
            gflops=float(program.kernels[task_id].task.flops() * count / max(seconds, 1e-9) / 1e9),
            config=configs[task_id].to_json(),
            calls=tuple(nodes[task_id]),
        )
        for task_id, (seconds, count) in totals.items()
    ]
    return tuple(sorted(times, key=lambda time: -time.share))

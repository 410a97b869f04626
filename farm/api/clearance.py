"""Whether a library may be shipped: what is known of it, or what this machine finds."""

import contextlib
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from farm.api.specs import BuildSpec, tuning_flags
from farm.builds import fingerprints
from farm.builds.builder import LibraryBuilder
from farm.devices import named_targets
from farm.devices.local import local_class
from farm.errors import FarmError
from farm.host import cores
from farm.measure import host_model
from farm.precision import mixed
from farm.records import Check, Outcome
from farm.settings import Settings
from farm.store.database import Store


def clear(
    store: Store,
    shapes: Sequence[BuildSpec],
    library: Path,
    builder: LibraryBuilder,
    settings: Settings,
    recheck: bool,
) -> list[str]:
    """Notices, unless the library is checked at all its shapes. Raises FarmError if it is wrong.

    With `recheck`, this machine doesn't go by an earlier check that passed.
    """
    notices = []
    for spec in shapes:
        if notice := _clear_shape(store, spec, library, builder, settings, recheck):
            notices.append(notice)
            # What is wrong in a library of its own is wrong beside other shapes too.
            if len(shapes) > 1 and store.was_ever_wrong(spec.model.identity, spec.scope):
                _clear_shape(store, spec, spec.build(builder), builder, settings, recheck)
    if notices and len(shapes) > 1 and shapes[0].device_class.id not in named_targets.NAMES:
        flags = tuning_flags(shapes[0].key, shapes[0].scope, shapes[0].model)
        return [
            f"No device has checked this library. `farm tune` with {flags} and the same "
            "shapes, in the same order, checks it."
        ]
    return notices[:1]


def _clear_shape(
    store: Store,
    spec: BuildSpec,
    library: Path,
    builder: LibraryBuilder,
    settings: Settings,
    recheck: bool,
) -> str | None:
    fingerprint = fingerprints.of_library(library)
    check = store.latest_check(spec.model.identity, spec.scope, fingerprint)
    if check is None:
        _refuse_failed_kernels(store, spec, builder)
    is_due = check is None or (recheck and check.problem is None)
    if is_due and (device := _this_machine(spec, settings)):
        problem = _problem_here(spec, library, builder)
        check = Check(spec.model.identity, spec.scope, fingerprint, device, problem)
        store.add_check(check)
    if check is None:
        return _unchecked_notice(spec)
    if check.problem is not None:
        raise _refusal(spec, check.device, check.created, f"the model {check.problem}")
    return None


def _refuse_failed_kernels(store: Store, spec: BuildSpec, builder: LibraryBuilder) -> None:
    """A run may end before it reaches the whole model, with a task's default known to be wrong."""
    for task_id, config in spec.all_configs.items():
        trials = [trial for trial in store.trials(spec.scope, [task_id]) if trial.config == config]
        if not any(trial.outcome in (Outcome.WRONG, Outcome.CRASHED) for trial in trials):
            continue
        kernel = spec.program.kernels[task_id]
        today = builder.kernel(kernel, config).fingerprint
        judged = [t for t in trials if t.fingerprint == today and (t.checked or t.error)]
        if judged and (last := judged[-1]).outcome in (Outcome.WRONG, Outcome.CRASHED):
            finding = f"its kernel {kernel.task.label()} failed ({last.error})"
            raise _refusal(spec, last.device, last.created, finding)


def _this_machine(spec: BuildSpec, settings: Settings) -> str | None:
    """Its name as a device, if it is the target. With a target of its own it may not be."""
    for device in settings.devices:
        if device.key == spec.key and device.via == "local":
            is_plain = not device.emulator and not device.target
            alone = settings.model_copy(update={"devices": (device,)})
            with contextlib.suppress(FarmError):  # It may have no GPU.
                known = local_class(alone, backend=spec.scope.backend) if is_plain else None
                if known and known.id == spec.device_class.id:
                    return device.name
    return None


def _problem_here(spec: BuildSpec, library: Path, builder: LibraryBuilder) -> str | None:
    timeout = builder.pass_timeout(spec.program)
    try:
        with cores.working(), host_model.running(library, spec.scope.threads, timeout) as run:
            return mixed.check_model(spec.model, run).problem
    except host_model.Crashed as crash:
        return str(crash)


def _unchecked_notice(spec: BuildSpec) -> str:
    if spec.device_class.id in named_targets.NAMES:
        return (
            f"No device has tuned or checked this library for {spec.key}. "
            "For that, `farm tune` with a device, and build with its --key."
        )
    selection = spec.selection
    why = ""
    if selection and selection.checked and selection.configs == spec.configs:
        why = ": its configs were timed and checked with other code than farm generates now"
    return f"No device has checked this library{why}. {_how_to_check(spec)} checks it."


def _refusal(spec: BuildSpec, device: str, created: float, finding: str) -> FarmError:
    return FarmError(
        f"{spec.model.identity.name} was not built, because its library is wrong. On {device}, at "
        f"{datetime.fromtimestamp(created):%Y-%m-%d %H:%M}, {finding}. That is a fault in farm or "
        f"in the device. {_how_to_check(spec)} checks it again."
    )


def _how_to_check(spec: BuildSpec) -> str:
    return f"`farm tune` or `farm run` with {tuning_flags(spec.key, spec.scope, spec.model)}"

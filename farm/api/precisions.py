"""The options for precision, as every function that takes a model reads them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from farm.api.options import ModelOptions
from farm.backends import BACKENDS, space
from farm.errors import InputError
from farm.frontend.model import Model
from farm.host import cores
from farm.ir.machine import Machine
from farm.ir.program import Kernel
from farm.precision import mixing, summarising
from farm.precision.folders import read_samples
from farm.precision.mixing import Mixer
from farm.precision.survey import Survey
from farm.records import PRECISIONS, Mix, Scope
from farm.store.database import Store, read_store
from farm.vision.images import Preprocessing


def check_options(options: ModelOptions, has_image: bool = False) -> None:
    precision, tolerance = options["precision"], options["tolerance"]
    if precision not in (None, *PRECISIONS):
        raise InputError(f"--precision is one of {', '.join(PRECISIONS)}, not {precision!r}.")
    backend = BACKENDS.get(options["backend"])
    if precision == "int8" and backend and not backend.computes_on_integers:
        raise InputError(
            f"A {backend.processor} computes in float32 or float16. For int8, leave out --backend."
        )
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be 0 or more, like 0.05, not {tolerance}.")
    if precision is None and (options["calibrate"] is not None or tolerance is not None):
        raise InputError("--calibrate and --tolerance are for --precision int8 or float16. Add it.")
    has_pixels = options["preprocessing"] not in (None, Preprocessing())
    if has_pixels and not has_image and options["calibrate"] is None:
        raise InputError("The options for pixels are for --image or --calibrate. Add one.")


def mixer_for(
    model: Model,
    options: ModelOptions,
    all_shapes: Collection[tuple[int, ...]] = (),
    first: Mixer | None = None,
) -> Mixer | None:
    """None in float32. Mistakes are found here, before any device is needed."""
    if model.identity.allowed_precision == "float32":
        return None
    samples = None
    if (folder := options["calibrate"]) is not None:
        given, how = list(options["inputs"] or ()), options["preprocessing"] or Preprocessing()
        with cores.working():
            samples = read_samples(Path(folder).expanduser(), model, given, how, all_shapes)
    elif not mixing.can_be_lowered(model):
        return None
    mixer = Mixer(model, options["tolerance"], samples, first)
    with read_store() as store:
        mixer.read(store)
    return mixer


def mix_for(
    mixer: Mixer,
    store: Store,
    scope: Scope,
    machine: Machine,
    is_emulated: bool,
) -> tuple[Mix, Model, list[str]]:
    """With notices. A mix that has to be chosen goes by stored timings, and isn't stored itself."""
    decision = mixer.decision(store, scope, machine, is_tuning=False)
    notices = [*mixer.notices, *decision.notices]
    with cores.working():
        if ready := mixer.ready(decision, is_lent=False):
            mix, model = ready
        else:
            survey = Survey(mixer.study(), machine)
            known = {} if is_emulated else _stored_seconds(store, scope, survey.kernels, machine)
            mix, model = mixing.choose_blind(
                mixer.study(), survey.times(known), decision.tolerance, machine
            )
            if not is_emulated and len(known) < len(survey.kernels):
                notices.append(
                    "The layers' precisions were chosen by estimates of their speed. `farm tune` "
                    "with the same options times them, and stores the result."
                )
    mixer.chosen[scope] = mix
    if decision.shared and decision.shared.recipe != mix.recipe:
        notices.append(summarising.NOT_SHARED)
    return mix, model, [*notices, *summarising.notices_of(mix)]


def _stored_seconds(
    store: Store, scope: Scope, kernels: Mapping[str, Kernel], machine: Machine
) -> dict[str, float]:
    """Of quiet timings of default configs, since only some precisions have been searched."""
    found = defaultdict(list)
    defaults = {task_id: space.default_config(k.task, machine) for task_id, k in kernels.items()}
    for trial in store.trials(scope, kernels):
        is_fair = trial.config == defaults[trial.task_id] and not (trial.disturbed or trial.final)
        if is_fair and trial.checked and trial.seconds:
            found[trial.task_id].append(trial.seconds)
    return {task_id: statistics.median(seconds) for task_id, seconds in found.items()}

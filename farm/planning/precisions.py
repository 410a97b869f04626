"""The layers' precisions for a command that times nothing itself."""

import statistics
from collections import defaultdict
from collections.abc import Mapping

from farm.backends import space
from farm.frontend.model import Model
from farm.host import cores
from farm.ir.machine import Machine
from farm.ir.program import Kernel
from farm.planning import inheriting
from farm.precision import mixing, summarising
from farm.precision.mixing import Mixer
from farm.precision.survey import Survey
from farm.records import Mix, Scope
from farm.store.database import Store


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
        ready = mixer.ready(decision, is_lent=False)
        if not ready and not store.selection_to_build(mixer.model.identity, scope):
            others = store.selections_of_others(mixer.model.identity, scope)
            ready = inheriting.mix(mixer, machine, decision.tolerance, others)
        if ready:
            mix, model = ready
        else:
            survey = Survey(mixer.study(), machine)
            known = {} if is_emulated else _stored_seconds(store, scope, survey.kernels, machine)
            mix, model = mixing.choose_blind(
                mixer.study(), survey.times(known), decision.tolerance, machine, mixer.limits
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

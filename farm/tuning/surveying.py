"""Times a model's layers in each form, all in turn, for the choice of a mix."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from farm.backends import space
from farm.host.background import for_each
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.measure import sampling
from farm.precision.choice import Times
from farm.precision.recipe import Form
from farm.search import ties
from farm.search.task_search import Proposal
from farm.tuning.trials import Trials


@dataclass(frozen=True)
class KernelTimes:
    """Seconds by task, in each round: inf where it failed, and none where time ran out."""

    rounds: Sequence[Mapping[str, float]]
    disturbed: bool


def time_kernels(trials: Trials, machine: Machine, at_once: int, until: float) -> KernelTimes:
    """Each runs with its default config, and no stored timing counts.

    Otherwise a form that was never searched, or was timed at a busy moment, would lose to the best
    of another's many timings, and so never be searched.
    """
    kernels, logbook = trials.kernels, trials.logbook

    def prepare(task_id: str) -> Config | None:
        notes = logbook.tasks[task_id]
        default = space.default_config(kernels[task_id].task, machine)
        if time.monotonic() > until:
            return None
        if not notes.verified and default not in notes.failed:
            trials.attempt(Proposal(task_id, default), lambda: None)
        config = notes.winner if default in notes.failed else default
        return config if config and trials.build_ahead(task_id, config) else None

    configs = {t: config for t, config in for_each(prepare, kernels, at_once).items() if config}
    notes = logbook.tasks
    fixed = {t: math.inf for t in kernels if notes[t].failed and not notes[t].verified}
    # An operator with no template needs inputs of its own, which a device holds for one at a time.
    fixed |= {t: notes[t].best_seconds or math.inf for t in configs if kernels[t].source}
    rivals = {task_id: config for task_id, config in configs.items() if task_id not in fixed}
    if not rivals:
        return KernelTimes([fixed], False)
    timed = trials.time_in_turn(rivals)
    return KernelTimes([each | fixed for each in timed.kept] or [fixed], timed.disturbed)


def combined(rounds: Sequence[Times]) -> Times:
    """A form that ties with float32 counts as no faster, so that the layer stays as it is.

    Where the noise may hide a real gain, the median stands: the whole model has the last word.
    """
    seconds: dict[str, dict[Form, float]] = {}
    for layer, forms in rounds[0].seconds.items():
        floats = [each.seconds[layer][Form.FLOAT32] for each in rounds]
        seconds[layer] = {}
        for form in forms:
            found = ties.ratio((each.seconds[layer][form] for each in rounds), floats)
            is_no_gain = found.is_settled and not found.wins()
            factor = max(found.median, 1.0) if is_no_gain else found.median
            seconds[layer][form] = factor * sampling.typical(floats)
    links = (
        replace(own[0], seconds=sampling.typical([link.seconds for link in own]))
        for own in zip(*(each.links for each in rounds), strict=True)
    )
    return Times(seconds, tuple(links), rounds[0].is_timed)

"""A run's stage before the search, which times the compiler's alternatives inside the model."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from farm import backends
from farm.builds.builder import LibraryBuilder
from farm.builds.worker import WorkFailed
from farm.frontend.lowering import lower
from farm.host import cores
from farm.ir.program import Program
from farm.ir.strides import Array
from farm.measure import watching
from farm.measure.device_pool import DevicePool
from farm.measure.disturbance import Patience
from farm.measure.runner import Fault
from farm.search import attribution
from farm.tuning import selecting
from farm.tuning.searching import Budget
from farm.tuning.selecting import Configs, Lowering

_SHARE = 1 / 5  # of the budget, after which no further library is built
_TRIAL_BYTES = 3e6  # A library costs a trial for each task, and one for so many bytes of weights.
_MOST_BYTES = 2**30  # of the libraries that a device holds at once
_LAST = ("buffers", "tail")  # They gain least for what they cost.


def choose(
    lowering: Lowering,
    configs: Callable[[Program], Configs],
    builder: LibraryBuilder,
    device_pool: DevicePool,
    budget: Budget,
    patience: Patience | None,
) -> Lowering:
    """Each kind of decision gets a library in which all of that kind go the other way."""
    program, now = lowering.program, time.monotonic()
    kinds = sorted({_kind(name) for name in program.offers}, key=lambda k: (k in _LAST, k))
    if kinds and budget.trials is not None:
        size = sum(array.nbytes for array in program.constants.values())
        kinds = kinds[
            : int(_SHARE * budget.trials / (1 + len(program.kernels) + size / _TRIAL_BYTES))
        ]
    if not kinds:
        return lowering
    until = now + _SHARE * ((budget.deadline or math.inf) - now)
    machine = backends.machine_for(builder.target, builder.threads)

    def lowered(flipped: set[str]) -> Lowering:
        choices = {name: program.offers[name] for name in flipped ^ program.choices.keys()}
        with cores.working(builder.stop):
            return replace(lowering, program=lower(lowering.model, machine, choices))

    subjects: dict[str, watching.Subject] = {}
    for kind in ("", *kinds):
        sizes = [subject.library.stat().st_size for subject in subjects.values()]
        if time.monotonic() > until or sum(sizes) + max(sizes, default=0) > _MOST_BYTES:
            break
        if kind and "" not in subjects:
            return lowering
        rival = lowered({n for n in program.offers if _kind(n) == kind}) if kind else lowering
        # The run's last stage meets a failure of its own plan again, and reports it.
        with contextlib.suppress(WorkFailed):
            subjects[kind] = selecting.subject(rival, configs(rival.program), builder)
    if "" not in subjects or len(subjects) == 1:
        return lowering
    try:
        job = functools.partial(watching.time_steps, list(subjects.values()), patience)
        seconds = device_pool.run(job, len(subjects) * subjects[""].limit)
    except Fault:
        return lowering
    flipped = _winners([subject.program for subject in subjects.values()], seconds)
    return lowered(flipped) if flipped else lowering


def _winners(programs: Sequence[Program], seconds: Sequence[Array]) -> set[str]:
    return {
        decision
        for rival, its_seconds in zip(programs[1:], seconds[1:], strict=True)
        for decision in attribution.better_flipped(programs[0], seconds[0], rival, its_seconds)
    }


def _kind(decision: str) -> str:
    return decision.partition(" of ")[0]

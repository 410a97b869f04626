"""A run's first stage below float32, which times the layers in each form and chooses a mix."""

import concurrent.futures
import contextlib
import functools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from farm import backends
from farm.backends import space
from farm.builds.builder import LibraryBuilder
from farm.builds.fingerprints import KernelFingerprints
from farm.builds.worker import WorkFailed
from farm.compiler.lowering import lower
from farm.host import cores
from farm.host.background import Stopped, spawn
from farm.ir.program import Kernel
from farm.measure import comparison
from farm.measure.device_pool import DevicePool
from farm.measure.runner import Fault
from farm.models.model import Model
from farm.precision import choice, mixed, mixing
from farm.precision.mixer import Mixer
from farm.precision.recipe import Form, Recipe
from farm.precision.study import Study
from farm.precision.survey import Survey
from farm.records import Mix, Run, Selection
from farm.search.planner import Proposal
from farm.store.database import Store
from farm.tuning import searching, selecting
from farm.tuning.logbook import Logbook
from farm.tuning.searching import Budget
from farm.tuning.selecting import Configs, Lowering
from farm.tuning.trials import Trials

_SURVEY_SHARE = 1 / 3  # of the time that is left
_DEVICE_TRIES = 4
_LEAST_STEP, _MOST_STEP = 1.15, 4.0  # by which a try that failed tightens the next


class MixStage:
    """`rivals` are what the run's own mix has to beat, each with its configs."""

    def __init__(
        self,
        mixer: Mixer,
        run: Run,
        builder: LibraryBuilder,
        device_pool: DevicePool,
        store: Store,
        is_emulated: bool,
    ) -> None:
        self._mixer, self._run, self._store = mixer, run, store
        self._builder, self._device_pool, self._is_emulated = builder, device_pool, is_emulated
        self._machine = backends.machine_for(builder.target, builder.threads)
        self.rivals: dict[str, tuple[Lowering, Configs]] = {}
        self.notices = list(mixer.notices)

    def choose(self, budget: Budget) -> Lowering:
        run, store, model = self._run, self._store, self._mixer.model
        selection = store.selection_to_build(run.model, run.scope)
        decision = self._mixer.decide(store, selection, is_tuning=budget.trials != 0)
        self.notices += decision.notices
        if decision.kept:
            mix, lowered = decision.kept, mixed.mixed_model(model, decision.kept)
        else:
            mix, lowered = self._fresh(decision.tolerance, budget.deadline or math.inf)
            self._defend(store.best_selection(run.model, run.scope), mix)
        float32 = replace(run.model, allowed_precision="float32")
        floats = store.selection_to_build(float32, run.scope)
        is_same = selection and selection.mix and selection.mix.recipe == mix.recipe
        if lowered is model:
            return self._lower(model, mix, selection if is_same else floats)
        rival = self._lower(model, mixing.in_float32(mix), floats)
        best = store.best_configs(float32, run.scope, rival.program.kernels)
        self.rivals[selecting.FLOAT32] = rival, self._fitting(rival, best.configs)
        return self._lower(lowered, mix, selection if is_same else None)

    def _fresh(self, tolerance: float, deadline: float) -> tuple[Mix, Model]:
        with self._study() as study:
            survey = Survey(study, self._machine)
        # An emulator's timings say nothing about speed.
        times = survey.times({} if self._is_emulated else self._time(survey.kernels, deadline))
        excess = 1.0
        for _ in range(_DEVICE_TRIES):
            with self._study() as study:
                mix, model = mixing.choose_mix(study, times, tolerance, excess)
            found = self._noise_on_device(mix, model)
            if found <= (choice.AIM + 1) / 2 * tolerance:
                break
            excess = max(excess * _LEAST_STEP, min(found / mix.noise, excess * _MOST_STEP))
        return mix, model

    def _time(self, kernels: Mapping[str, Kernel], deadline: float) -> dict[str, float]:
        """Each task's best seconds. One that has none yet is timed with its default config."""
        store, scope, builder, devices = (
            self._store,
            self._run.scope,
            self._builder,
            self._device_pool,
        )
        store.save_tasks(kernel.task for kernel in kernels.values())
        with cores.working(builder.stop):
            fingerprints = KernelFingerprints(store, scope, builder.target, kernels)
            logbook = Logbook(store, kernels, store.trials(scope, kernels), fingerprints)
        trials = Trials(self._run, kernels, builder, devices, logbook)
        until = time.monotonic() + _SURVEY_SHARE * (deadline - time.monotonic())

        def attempt(task_id: str) -> float | None:
            notes = logbook.tasks[task_id]
            default = space.default_config(kernels[task_id].task, self._machine)
            if not notes.verified and default not in notes.failed and time.monotonic() < until:
                trials.attempt(Proposal(task_id, default), lambda: None)
            return notes.best_seconds or (math.inf if default in notes.failed else None)

        at_once = searching.pipeline_depth(devices.size, builder.pool.width, devices.takes_turns)
        attempts: dict[str, concurrent.futures.Future[float | None]] = {}
        for task_id in kernels:
            if len(under_way := [each for each in attempts.values() if not each.done()]) >= at_once:
                done, _ = concurrent.futures.wait(under_way, return_when="FIRST_COMPLETED")
                done.pop().result()  # A lost farm ends the survey at once.
            attempts[task_id] = spawn(attempt, task_id)
        found = {task_id: each.result() for task_id, each in attempts.items()}
        if late := sum(seconds is None for seconds in found.values()):
            self.notices.append(
                f"The time was too short to compare {late} of {len(found)} kernels' precisions, so "
                "estimates stood in for them. Another run with --calibrate times them."
            )
        if logbook.first_error:
            self.notices.append(f"A layer's precision was ruled out by {logbook.first_error}")
        return {task_id: seconds for task_id, seconds in found.items() if seconds}

    def _noise_on_device(self, mix: Mix, model: Model) -> float:
        """Only float16 arithmetic is noisier than its simulation, whose sums are in float32."""
        has_halves = Form.FLOAT16 in Recipe.from_text(mix.recipe).forms.values()
        if not (has_halves and mix.noise and mixing.sums_in_float16(self._machine)):
            return mix.noise
        lowering = self._lower(model, mix, None)
        timeout = self._builder.pass_timeout(lowering.program)
        # The run's last stage meets such a failure again, and reports it.
        with contextlib.suppress(WorkFailed, Fault):
            library = self._builder.model(lowering.program, mixed.library_identity(model), {})
            job = functools.partial(comparison.check, library, model, timeout)
            return self._device_pool.run(job, comparison.TRANSFER_LIMIT + 3 * timeout).noise or 0.0
        return mix.noise

    def _defend(self, previous: Selection | None, mix: Mix) -> None:
        """An earlier mix competes if these samples find it within the tolerance."""
        if self._is_emulated or not previous or not previous.mix:
            return
        if previous.mix.recipe in (mix.recipe, Recipe().to_text()):
            return
        with self._study() as study:
            earlier = mixed.mixed_model(study.model, previous.mix)
            assert isinstance(earlier, mixed.MixedModel)
            judged, model = mixing.judged_mix(study, earlier.recipe, mix.tolerance)
        if judged.noise <= mix.tolerance:
            rival = self._lower(model, judged, previous)
            self.rivals[selecting.PREVIOUS] = rival, self._fitting(rival, previous.configs)

    def _lower(self, model: Model, mix: Mix, selection: Selection | None) -> Lowering:
        with cores.working(self._builder.stop):
            program = lower(model, self._machine, selection.choices if selection else None)
        return Lowering(model, program, mix)

    def _fitting(self, lowering: Lowering, configs: Configs) -> Configs:
        tasks = {task_id: kernel.task for task_id, kernel in lowering.program.kernels.items()}
        return {
            task_id: configs[task_id]
            if task_id in configs and space.fits(task, configs[task_id], self._machine)
            else space.default_config(task, self._machine)
            for task_id, task in tasks.items()
        }

    @contextlib.contextmanager
    def _study(self) -> Iterator[Study]:
        stop = self._builder.stop

        def checkpoint() -> None:
            if stop.is_set():
                raise Stopped

        with self._mixer.lock, cores.working(stop):
            yield self._mixer.study(checkpoint)

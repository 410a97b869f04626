"""One run: one model on one device class, from the first trial to the verified selection."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from farm import backends
from farm.backends import space
from farm.backends.opencl.copies import cpu_notices
from farm.builds.builder import Built, LibraryBuilder
from farm.builds.fingerprints import KernelFingerprints
from farm.builds.worker import WorkFailed
from farm.coordinator.client import Farm
from farm.errors import FarmError
from farm.frontend import lowering
from farm.frontend.model import Model
from farm.host import cores, install
from farm.host.background import Stopped, spawn
from farm.ir.config import Config
from farm.ir.program import Program
from farm.ir.target import DeviceClass
from farm.measure import disturbance, leases, sampling, watching
from farm.measure.device_pool import DevicePool
from farm.measure.disturbance import Patience
from farm.measure.monitor import DeviceMonitor
from farm.measure.runner import DeviceRunner
from farm.precision import makeup
from farm.precision.mixer import Mixer
from farm.records import Mix, Run, RunStatus, Scope, Selection, Trial
from farm.search.planner import FINALISTS, Planner
from farm.store.database import Store
from farm.tuning import choosing, finals, searching, selecting
from farm.tuning.logbook import Logbook
from farm.tuning.mixing import MixStage
from farm.tuning.progress import Phase, Progress, TuneResult, bottleneck_note
from farm.tuning.searching import Budget, Search
from farm.tuning.selecting import Configs, Lowering, SelectionStage
from farm.tuning.trials import Trials
from farm.version import __version__

EXPERIENCE = 5000
# For planning: seconds for one task's finals, and for the trials under way to end.
FINALS_SECONDS, DRAIN_SECONDS = 0.15, 2.0
MENTION_WAIT_AFTER = 3.0


@dataclass(frozen=True)
class RunSpec:
    """What the runs of one `farm tune` share. `settings` is stored with each.

    `task_count` is for a class that fails before it has a program of its own. `mixer` is None in
    float32.
    """

    model: Model
    task_count: int
    budget: Budget
    threads: int | None
    seed: int | None
    priority: int
    settings: Mapping[str, object]
    mixer: Mixer | None = None
    backend: str = "cpu"


class ClassRun:
    """The run of one model on one device class.

    `execute` runs in a thread of its own; others may ask for `progress`, or `interrupt`.
    """

    def __init__(
        self,
        spec: RunSpec,
        key: str,
        device_class: DeviceClass,
        builder: LibraryBuilder,
        store: Store,
    ) -> None:
        self._spec, self._class, self._started = spec, device_class, time.monotonic()
        self._builder, self._store = builder, store
        self._machine = backends.machine_for(device_class.target, builder.threads)
        scope = Scope(
            device_class.id, builder.threads, install.check_install(), backend=spec.backend
        )
        selection = store.selection_to_build(spec.model.identity, scope)
        with cores.working(builder.stop):
            choices = selection.choices if selection else None
            program = lowering.lower(spec.model, self._machine, choices)
        self.run = Run(spec.model.identity, key, scope, __version__, spec.settings)
        self._take(Lowering(spec.model, program))
        self._mixing: MixStage | None = None
        self._phase = Phase.PREPARING
        self._device_pool: DevicePool | None = None
        self._search: Search | None = None
        self._trials: Trials | None = None
        self._selection: SelectionStage | None = None
        self._finishes_at: float | None = None
        self._first_peaks: dict[str, float] = {}
        self._ending = threading.Lock()

    def execute(self, farm: Farm, monitor: DeviceMonitor) -> TuneResult:
        try:
            self._store.save_class(self._class, self.run.key)
            self._save_tasks()
            self._store.start_run(self.run)
            peak_kernel = self._builder.peak_kernel()
            scope = self.run.scope
            request = leases.LeaseRequest(
                self.run.key, scope.device_class, scope.threads, self._spec.priority
            )
            self._device_pool = DevicePool(
                farm, monitor, request, peak_kernel, self._builder.timeouts
            )
            result = self._tune(self._device_pool, peak_kernel)
            self._end(RunStatus.DONE)
        except Stopped:
            result = self._result(RunStatus.INTERRUPTED)
        except (FarmError, OSError) as error:
            result = replace(self._result(RunStatus.FAILED), error=str(error))
            self._end(RunStatus.FAILED, str(error))
        except Exception as error:
            self._end(RunStatus.FAILED, repr(error))
            raise
        return result

    def interrupt(self) -> None:
        self._end(RunStatus.INTERRUPTED)

    def progress(self) -> Progress:
        estimate = self._search.estimated_seconds if self._search else None
        waiting = self._device_pool is not None and self._device_pool.unserved > MENTION_WAIT_AFTER
        waiting &= self._phase is not Phase.FINISHED
        return Progress(
            self.run.model.name,
            Phase.WAITING if waiting else self._phase,
            self.run.key,
            self._class.id,
            len(self._kernels),
            self._logbook.tasks_timed,
            self._logbook.trials,
            estimate and 1e3 * estimate,
            None if waiting else self._seconds_left(),
            self._note(waiting),
            self._notices(),
            self.run.id,
        )

    def _take(self, chosen: Lowering) -> None:
        """Makes its tasks those of the run."""
        store, kernels = self._store, chosen.program.kernels
        self._lowering, self._kernels = chosen, kernels
        self._fingerprints = KernelFingerprints(
            store, self.run.scope, self._builder.target, kernels
        )
        self._logbook = Logbook(store, kernels, (), self._fingerprints)

    def _save_tasks(self) -> None:
        self._store.save_model(self.run.model, [(k.task, k.count) for k in self._kernels.values()])

    def _mix(self, device_pool: DevicePool) -> None:
        if mixer := self._spec.mixer:
            self._phase = Phase.MIXING
            self._mixing = MixStage(
                mixer,
                self.run,
                self._builder,
                device_pool,
                self._store,
                self._class.emulated,
                self._patience,
            )
            self._take(self._mixing.choose(self._spec.budget))
            self._save_tasks()

    def _patience(self, is_for_models: bool = False) -> Patience | None:
        """For one stage. An emulator's timings are not worth repeating."""
        deadline = self._spec.budget.deadline
        return None if self._class.emulated else Patience(self._started, deadline, is_for_models)

    @property
    def _rivals(self) -> Mapping[str, tuple[Lowering, Configs]]:
        return self._mixing.rivals if self._mixing else {}

    def _tune(self, device_pool: DevicePool, peak_kernel: Built) -> TuneResult:
        spec, store, run = self._spec, self._store, self.run
        peak = self._measure_peak(device_pool, peak_kernel)
        self._mix(device_pool)
        previous = store.best_selection(run.model, run.scope)
        self._choose(device_pool, previous)
        self._selection = selection = SelectionStage(
            self._lowering, self._builder, device_pool, peak_kernel, store, run
        )
        planner = self._make_planner(peak)
        self._trials = trials = Trials(
            run, self._kernels, self._builder, device_pool, self._logbook, self._patience
        )
        is_same_mix = previous and _recipe(previous.mix) == _recipe(self._lowering.mix)
        variants = {selecting.PREVIOUS: self._variant(previous)} if is_same_mix else {}
        imported = store.imported_selection(run.model, run.scope)
        only_retime = spec.budget.trials == 0 and bool(variants)
        variants[selecting.DEFAULT] = self._variant(None)
        if (
            imported
            and not only_retime
            and imported.created > (previous.created if previous else 0)
        ):
            variants[selecting.IMPORTED] = self._variant(imported)
        # The libraries that are known already are built while the search starts.
        early_builds = [
            spawn(selection.build, configs, plan)
            for plan, configs in (*variants.values(), *self._rivals.values())
        ]

        self._phase = Phase.SEARCHING
        self._search = Search(
            planner,
            trials,
            device_pool,
            self._builder.pool,
            self._logbook,
            spec.budget,
            lambda: self._finals_seconds() + self._model_seconds(),
            self._builder.stop,
        )
        self._search.run()
        searching.require_a_timing(self._logbook)

        self._finishes_at = time.monotonic() + self._finals_seconds() + self._model_seconds()
        if not only_retime:
            self._phase = Phase.FINALS
            self._hold_finals(
                planner, trials, device_pool, [configs for _, configs in variants.values()]
            )
            searching.require_a_timing(self._logbook)
        else:
            self._retime_outdated(trials, device_pool, variants[selecting.PREVIOUS][1])
        self._phase, self._finishes_at = Phase.BUILDING, time.monotonic() + self._model_seconds()
        for build in early_builds:
            # A library that is still wanted is built again below, which reports these.
            with contextlib.suppress(WorkFailed, FarmError, OSError):
                build.result()
        for name, (plan, configs) in variants.items():
            selection.add_variant(name, self._completed(plan.program, configs), plan)
        if not only_retime:
            selection.add_variant(selecting.NEW, self._winners())
        for name, (rival, its_configs) in self._rivals.items():
            selection.add_variant(name, its_configs, rival)
        self._phase = Phase.CHECKING
        try:
            found = selection.compare(self._patience(is_for_models=True), self._first_peaks)
            keeps_mix = self._class.emulated or bool(self._mixing and self._mixing.is_shared)
            won = selection.record(found, previous, only_retime, keeps_mix)
        except selecting.ModelWrong as wrong:
            # A build may choose a mixture of configs that wasn't among the variants.
            stored = store.best_configs(run.model, run.scope, self._kernels).configs
            selection.block({task: c for task, c in stored.items() if self._fits(task)(c)}, wrong)
            raise
        mix, size = won.selection.mix, won.selection.library_bytes
        result = self._result(RunStatus.DONE)
        return replace(
            result,
            **vars(makeup.summarise(won.model, mix, run.scope.backend, size)),
            latency_ms=won.timing.latency_ms,
            default_latency_ms=won.timing.default_latency_ms,
            float32_latency_ms=won.timing.float32_latency_ms,
            ties=won.timing.ties,
            disturbed=won.timing.disturbed,
            max_error=won.error,
            load_ms=won.timing.load_ms,
            peak_memory_bytes=won.timing.peak_memory_bytes,
            notices=result.notices
            + makeup.notices_of(mix)
            + cpu_notices(won.program, self._machine),
        )

    def _choose(self, device_pool: DevicePool, previous: Selection | None) -> None:
        """An emulator's timings say nothing about speed."""
        if self._class.emulated:
            return
        self._phase, known = Phase.CHOOSING, previous.configs if previous else {}
        chosen = choosing.choose(
            self._lowering,
            lambda program: self._completed(program, known),
            self._builder,
            device_pool,
            self._spec.budget,
            self._patience(),
        )
        if chosen is not self._lowering:
            self._take(chosen)
            self._save_tasks()

    def _variant(self, selection: Selection | None) -> tuple[Lowering, Configs]:
        """A selection's plan and configs, or the usual ones, in the run's mix."""
        plan, choices = self._lowering, selection.choices if selection else None
        if plan.program.offers and choices != plan.program.choices:
            with cores.working(self._builder.stop):
                plan = replace(plan, program=lowering.lower(plan.model, self._machine, choices))
        return plan, self._completed(plan.program, selection.configs if selection else {})

    def _measure_peak(self, device_pool: DevicePool, peak_kernel: Built) -> float:
        timeout = 2 * self._builder.timeouts.answer

        def measure(runner: DeviceRunner) -> tuple[list[float], bool]:
            samples = runner.load(peak_kernel).time(1, 9, timeout)
            self._first_peaks[runner.device.name] = sampling.typical(samples)
            return samples, disturbance.was_kept_waiting(runner.session)

        samples, is_disturbed = device_pool.run(measure, timeout)
        flops = backends.BACKENDS[self._machine.backend].peak_flops(self._machine)
        peak = flops / max(min(samples), 1e-9)
        if is_disturbed:
            peak = max(peak, self._store.peak(self.run.scope) or 0.0)
        self._store.save_peak(self.run.scope, peak)
        return peak

    def _make_planner(self, peak: float) -> Planner:
        store, scope = self._store, self.run.scope
        with cores.working(self._builder.stop):
            history = store.trials(scope, self._kernels)
        self._learn_fingerprints(history)
        with cores.working(self._builder.stop):
            self._logbook = Logbook(store, self._kernels, history, self._fingerprints)
            experience = [
                (task, backends.machine_for(device_class.target, trial.scope.threads), trial)
                for task, device_class, trial in store.experience(scope, EXPERIENCE)
            ]
            tasks = [(kernel.task, kernel.count) for kernel in self._kernels.values()]
            return Planner(tasks, self._machine, history, experience, self._spec.seed, peak)

    def _learn_fingerprints(self, history: list[Trial]) -> None:
        """After a change to farm, compiles the configs whose records may be of other code."""
        now = time.monotonic()
        # Those that are left count as other code, which only costs their finals.
        until = now + ((self._spec.budget.deadline or math.inf) - now) / 4
        doubts = queue.SimpleQueue[tuple[str, Config]]()
        for task_id, config in self._fingerprints.in_doubt(history):
            if self._fits(task_id)(config):
                doubts.put((task_id, config))

        def learn() -> None:
            with contextlib.suppress(queue.Empty):
                while time.monotonic() < until:
                    task_id, config = doubts.get_nowait()
                    with contextlib.suppress(WorkFailed):
                        built = self._builder.kernel(self._kernels[task_id], config)
                        self._fingerprints.note(task_id, config, built.fingerprint)

        for learner in [spawn(learn) for _ in range(self._builder.pool.width)]:
            learner.result()

    def _retime_outdated(self, trials: Trials, device_pool: DevicePool, configs: Configs) -> None:
        logbook = self._logbook
        finalists = {
            task_id: [config]
            for task_id, config in configs.items()
            if task_id in logbook.tasks
            and config in logbook.outdated[task_id].verified
            and config not in logbook.tasks[task_id].verified
        }
        self._hold(trials, device_pool, finalists, [configs])

    def _hold_finals(
        self, planner: Planner, trials: Trials, device_pool: DevicePool, selections: list[Configs]
    ) -> None:
        def weight(task_id: str) -> float:
            return self._kernels[task_id].count * (planner.best_seconds(task_id) or 0)

        finalists = {}
        for task_id in sorted(self._kernels, key=weight, reverse=True):
            nominated = planner.finalists(task_id) + [
                each[task_id] for each in selections if task_id in each
            ]
            nominated += filter(None, [self._logbook.outdated[task_id].winner])
            notes = self._logbook.tasks[task_id]
            field = finals.contenders(notes, nominated, self._fits(task_id))
            # A GPU would compile a lone finalist again, only to time it as before.
            is_lone = len(field) == 1 and field[0] in notes.verified
            if field and not (is_lone and self._machine.gpu):
                finalists[task_id] = field
        self._hold(trials, device_pool, finalists, selections)

    def _hold(
        self,
        trials: Trials,
        device_pool: DevicePool,
        finalists: Mapping[str, list[Config]],
        selections: list[Configs],
    ) -> None:
        deadline = self._spec.budget.deadline
        at_once = searching.pipeline_depth(
            device_pool.size, self._builder.pool.width, device_pool.takes_turns
        )
        until, model = (deadline or math.inf) - self._model_seconds(), None
        # Neither an emulator nor a GPU has caches that keep much from one kernel to the next.
        is_cached = not (self._class.emulated or self._machine.gpu)
        if finalists and is_cached and time.monotonic() < until:
            with contextlib.suppress(WorkFailed):  # The last stage reports it.
                configs = self._completed(self._lowering.program, {})
                model = selecting.subject(self._lowering, configs, self._builder)
        finals.hold(trials, finalists, model, selections, at_once, until)

    def _fits(self, task_id: str) -> Callable[[Config], bool]:
        return lambda config: space.fits(self._kernels[task_id].task, config, self._machine)

    def _completed(self, program: Program, selected: Configs) -> dict[str, Config]:
        """A config for every task: the selected one, else the default, but none that has failed."""
        configs, logbook = {}, self._logbook
        for task_id, kernel in program.kernels.items():
            default, is_known = (
                space.default_config(kernel.task, self._machine),
                task_id in logbook.tasks,
            )
            usable = (
                config
                for config in (selected.get(task_id), default, is_known and logbook.winner(task_id))
                if isinstance(config, Config)
                and not (is_known and logbook.has_failed(task_id, config))
                and space.fits(kernel.task, config, self._machine)
            )
            configs[task_id] = next(usable, default)
        return configs

    def _winners(self) -> dict[str, Config]:
        configs = self._completed(self._lowering.program, {})
        for task_id in self._kernels:
            leanest = self._logbook.tasks[task_id].ranking.leanest(self._memory(task_id))
            winner = leanest or self._logbook.winner(task_id)
            if winner and self._fits(task_id)(winner):
                configs[task_id] = winner
        return configs

    def _memory(self, task_id: str) -> Callable[[Config], float]:
        return lambda config: space.packed_bytes(self._kernels[task_id].task, config, self._machine)

    def _finals_seconds(self) -> float:
        devices = max(self._device_pool.size, 1) if self._device_pool else 1
        if self._machine.gpu:  # Its driver compiles each finalist again, as for a trial.
            rivals = max(0, self._logbook.trials - self._logbook.tasks_timed)
            finalists = min(rivals, FINALISTS * len(self._kernels) / 2)
            return (
                DRAIN_SECONDS
                + finalists * (self._trials.pace.device if self._trials else 0) / devices
            )
        return (
            DRAIN_SECONDS + FINALS_SECONDS * len(self._kernels) / devices + self._in_model_seconds()
        )

    def _in_model_seconds(self) -> float:
        estimate = (self._search.estimated_seconds if self._search else None) or 0.0
        a_round = 2 * (FINALISTS + 1) * estimate
        return max(
            watching.ROUNDS[0] * a_round, min(watching.ROUNDS[1] * a_round, watching.DURATION)
        )

    def _model_seconds(self) -> float:
        estimate = self._search.estimated_seconds if self._search else None
        variants = 3 + len(self._rivals)
        if self._selection is None:
            return 0.0
        patience = self._patience(is_for_models=True) if self._logbook.was_disturbed else None
        repeating = patience.allowance if patience else 0.0
        return self._selection.expected_seconds(variants, estimate or 0.0) + repeating

    def _seconds_left(self) -> float | None:
        if self._phase is Phase.FINISHED:
            return 0.0
        if self._finishes_at is not None:
            return max(self._finishes_at - time.monotonic(), 0.0)
        searching_for = self._search.seconds_left if self._search else None
        if searching_for is None:
            return None
        return searching_for + self._finals_seconds() + self._model_seconds()

    def _note(self, waiting: bool) -> str | None:
        device_pool = self._device_pool
        if device_pool is None or self._phase is Phase.FINISHED:
            return None
        if waiting:
            states = "; ".join(map(leases.state_text, device_pool.devices))
            return f"giving up after {device_pool.wait_allowed:.0f} s without one ({states})"
        if self._phase is not Phase.SEARCHING or not self._trials or not self._logbook.trials:
            return None
        pace = self._trials.pace
        return bottleneck_note(pace.build, pace.device, self._builder.pool.width, device_pool.size)

    def _notices(self) -> tuple[str, ...]:
        devices = self._device_pool.devices if self._device_pool else []
        return (
            *self._spec.model.notices,
            *leases.crowding_notices(devices, self.run.scope.threads),
            *(self._mixing.notices if self._mixing else ()),
            *(self._selection.notices if self._selection else ()),
            *self._store.notices,
        )

    def _result(self, status: RunStatus) -> TuneResult:
        return TuneResult(
            self.run.model.name,
            self.run.key,
            self._class.id,
            status,
            len(self._kernels),
            self._logbook.trials,
            devices=dict(self._logbook.devices),
            threads=self.run.scope.threads,
            emulated=self._class.emulated,
            run_id=self.run.id,
            shapes=self.run.model.shapes,
            notices=self._notices() + self._logbook.notices,
        )

    def _end(self, status: RunStatus, error: str | None = None) -> None:
        if self._device_pool:
            self._device_pool.close()
        with self._ending:
            if self._phase is not Phase.FINISHED:
                self._phase = Phase.FINISHED
                with contextlib.suppress(FarmError):  # The disk may be what failed.
                    self._store.finish_run(self.run.id, status, error)


def _recipe(mix: Mix | None) -> str | None:
    return mix.recipe if mix else None

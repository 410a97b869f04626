"""From a config to a committed trial: build, time, check."""

import collections
import functools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from farm.builds.builder import Built, LibraryBuilder
from farm.builds.worker import WorkFailed
from farm.devices.status import DeviceStatus
from farm.host.timeouts import work_of
from farm.ir.config import Config
from farm.ir.program import Kernel
from farm.measure import sampling
from farm.measure.device_pool import DevicePool
from farm.measure.runner import DeviceRunner, Fault, LoadedKernel
from farm.records import Outcome, Run, Trial
from farm.search.planner import Proposal
from farm.tuning.logbook import Logbook

# Seconds that one sample lasts, and that all samples of one config may last.
QUICK_SAMPLE, SAMPLE, SEARCH_TIMING, FINAL_TIMING = 0.0005, 0.002, 0.5, 1.0
SEARCH_SAMPLES, FINAL_ROUNDS = 5, 11
# Seconds before each retake of a disturbed final, in which the disturbance may end.
RETAKE_PAUSES = (0.5, 2.0)
KEPT_BUILDS = 1024
SMOOTHING = 0.05
UNSAMPLED = Config.of_trace([[], []])


@dataclass
class Pace:
    """Recent seconds a trial, on a build core and on a device."""

    build: float = 0.0
    device: float = 0.0

    def note(self, build: float, device: float) -> None:
        weight = SMOOTHING if self.device else 1.0
        self.build += weight * (build - self.build)
        self.device += weight * (device - self.device)


class Trials:
    """A run's maker of trials, for the search and for the finals.

    Each method blocks until its trials are committed. Many threads call at once.
    """

    def __init__(
        self,
        run: Run,
        kernels: Mapping[str, Kernel],
        builder: LibraryBuilder,
        device_pool: DevicePool,
        logbook: Logbook,
    ) -> None:
        self._run, self._kernels = run, kernels
        self._builder, self._device_pool, self._logbook = builder, device_pool, logbook
        self._kept: collections.OrderedDict[tuple[str, Config], Built] = collections.OrderedDict()
        self._kept_lock = threading.Lock()
        self._work = {task_id: work_of(kernel.task) for task_id, kernel in kernels.items()}
        self.pace = Pace()

    def attempt(self, proposal: Proposal, on_built: Callable[[], None]) -> Trial:
        task_id, config = proposal.task_id, proposal.config or UNSAMPLED
        try:
            with self._device_pool.preparing():
                if proposal.config is None:
                    config = self._builder.sample(self._kernels[task_id], proposal.seed)
                built = self._build(task_id, config)
        except WorkFailed as failure:
            return self._logbook.record(self._unbuilt(task_id, config, failure))
        finally:
            on_built()
        try:
            trial = self._device_pool.run(
                lambda runner: self._measure(runner, task_id, config, built),
                self._limit(task_id, 2 * SEARCH_SAMPLES),
            )
        except Fault as fault:
            trial = self._faulted(task_id, config, fault)
        if trial.seconds:
            self._keep(task_id, config, built)
        return self._logbook.record(replace(trial, fingerprint=built.fingerprint))

    def hold_finals(
        self,
        task_id: str,
        configs: Sequence[Config],
        deadline: float = math.inf,
        on_pause: Callable[[], object] = lambda: None,
    ) -> list[Trial]:
        """Checks the configs, and times them in turn on one device.

        A disturbed final is held again while there is time, and the least disturbed one is kept.
        """
        failures, builds = [], {}
        with self._device_pool.preparing():
            for config in configs:
                try:
                    builds[config] = self._build(task_id, config)
                except WorkFailed as failure:
                    failures.append(self._record_final(self._unbuilt(task_id, config, failure)))
        attempts: list[list[Trial]] = []
        for pause in (*RETAKE_PAUSES, math.inf):
            trials = self._final(task_id, builds, are_checked=bool(attempts))
            failures += [self._record_final(trial) for trial in trials if not trial.seconds]
            attempts.append(timed := [trial for trial in trials if trial.seconds])
            builds = {trial.config: builds[trial.config] for trial in timed}
            if self._slowdown(timed) <= sampling.DISTURBED_FACTOR:
                break
            on_pause()
            if time.monotonic() + pause >= deadline or self._builder.stop.wait(pause):
                break
        calmest = min(attempts, key=self._slowdown)
        return failures + [self._record_final(t) for t in calmest if t.config in builds]

    def _final(
        self, task_id: str, builds: Mapping[Config, Built], are_checked: bool
    ) -> list[Trial]:
        trials, left = [], dict(builds)
        while left:
            try:
                limit = len(left) * self._limit(task_id, 2 * FINAL_ROUNDS)
                trials += self._device_pool.run(
                    lambda runner: self._time_finalists(runner, task_id, left, are_checked), limit
                )
                break
            except Fault as fault:
                assert isinstance(fault.subject, Config)
                trials.append(self._faulted(task_id, fault.subject, fault))
                del left[fault.subject]
        return [replace(trial, fingerprint=builds[trial.config].fingerprint) for trial in trials]

    def _slowdown(self, finalists: Sequence[Trial]) -> float:
        """The most by which any of them took longer than it did before, as a factor."""
        factors = [1.0]
        for trial in finalists:
            before = self._logbook.expected_seconds(trial.task_id, trial.device).get(trial.config)
            if before and trial.seconds:
                factors.append(trial.seconds / before)
        return max(factors)

    def _record_final(self, trial: Trial) -> Trial:
        return self._logbook.record(replace(trial, final=True))

    def _measure(self, runner: DeviceRunner, task_id: str, config: Config, built: Built) -> Trial:
        start, notes = time.monotonic(), self._logbook.tasks[task_id]
        fastest, _ = notes.device_bests.get(runner.device.name, (None, None))
        kernel = self._load(runner, task_id, config, built)
        quick = self._quick_samples(kernel, task_id)
        seconds = sampling.typical(quick)
        if not sampling.is_clear_loser(seconds, fastest) and 2 * seconds < SEARCH_TIMING:
            # The quick samples of a long kernel are as good as the others.
            samples = quick if seconds >= SAMPLE else []
            repeat = sampling.rounds_to_fill(
                SEARCH_TIMING, seconds, 1, SEARCH_SAMPLES - len(samples)
            )
            seconds = sampling.typical(samples + self._sample(kernel, seconds, repeat))
        trial = self._trial(task_id, config, Outcome.OK, seconds, runner.device)
        if sampling.is_clear_leader(seconds, notes.best_seconds):
            trial = self._checked(kernel, trial)
        self.pace.note(built.build_seconds, time.monotonic() - start)
        return trial

    def _time_finalists(
        self, runner: DeviceRunner, task_id: str, builds: Mapping[Config, Built], are_checked: bool
    ) -> list[Trial]:
        kernels = {config: self._load(runner, task_id, config, builds[config]) for config in builds}
        guesses = {
            c: sampling.typical(self._quick_samples(kernel, task_id))
            for c, kernel in kernels.items()
        }
        timers = {c: functools.partial(self._sample, kernels[c], guesses[c]) for c in kernels}
        rounds = sampling.rounds_to_fill(FINAL_TIMING, 2 * max(guesses.values()), 1, FINAL_ROUNDS)
        samples = sampling.time_in_turn(timers, rounds)
        timed = [
            self._trial(
                task_id, config, Outcome.OK, sampling.typical(samples[config]), runner.device
            )
            for config in kernels
        ]
        return [
            replace(t, checked=True) if are_checked else self._checked(kernels[t.config], t)
            for t in timed
        ]

    def _load(
        self, runner: DeviceRunner, task_id: str, config: Config, built: Built
    ) -> LoadedKernel:
        kernel = self._kernels[task_id]
        # An operator without a template may take divisors or indices, which must make sense.
        inputs = self._builder.case(kernel, config) if kernel.source else None
        return runner.load(built, config, inputs)

    def _quick_samples(self, kernel: LoadedKernel, task_id: str) -> list[float]:
        best = self._logbook.tasks[task_id].best_seconds
        number = sampling.calls_to_fill(QUICK_SAMPLE, best)
        repeat = 2 if best and 2 * best < SEARCH_TIMING else 1
        timeout = self._timeout(task_id, 1 + number * repeat)
        return kernel.time(number, repeat, timeout)

    def _sample(self, kernel: LoadedKernel, seconds: float, repeat: int) -> list[float]:
        number = sampling.calls_to_fill(SAMPLE, seconds)
        timeout = self._builder.timeouts.for_kernel(1 + number * repeat, seconds, 0)
        return kernel.time(number, repeat, timeout)

    def _checked(self, kernel: LoadedKernel, trial: Trial) -> Trial:
        if trial.config not in self._logbook.tasks[trial.task_id].verified:
            case = self._builder.case(self._kernels[trial.task_id], trial.config)
            timeout = self._builder.timeouts.for_kernel(1, trial.seconds, 0)
            if problem := kernel.check(case, timeout).problem:
                kernel.runner.needs_new_session = True
                text = f"wrong output: the kernel {problem}"
                return replace(trial, outcome=Outcome.WRONG, seconds=None, checked=True, error=text)
        return replace(trial, checked=True)

    def _timeout(self, task_id: str, calls: int) -> float:
        best = self._logbook.tasks[task_id].best_seconds
        return self._builder.timeouts.for_kernel(calls, best, self._work[task_id])

    def _limit(self, task_id: str, calls: int) -> float:
        return self._builder.timeouts.answer + self._timeout(task_id, calls)

    def _build(self, task_id: str, config: Config) -> Built:
        built = self._kept.get((task_id, config))
        return built or self._builder.kernel(self._kernels[task_id], config)

    def _keep(self, task_id: str, config: Config, built: Built) -> None:
        """Saves a finalist from being compiled again."""
        with self._kept_lock:
            self._kept[task_id, config] = built
            if len(self._kept) > KEPT_BUILDS:
                self._kept.popitem(last=False)

    def _unbuilt(self, task_id: str, config: Config, failure: WorkFailed) -> Trial:
        trial = self._trial(task_id, config, Outcome.BUILD_FAILED, None, None)
        return replace(trial, error=f"does not compile: {failure}")

    def _faulted(self, task_id: str, config: Config, fault: Fault) -> Trial:
        trial = self._trial(task_id, config, fault.outcome, None, fault.device)
        return replace(trial, error=str(fault))

    def _trial(
        self,
        task_id: str,
        config: Config,
        outcome: Outcome,
        seconds: float | None,
        device: DeviceStatus | None,
    ) -> Trial:
        trial = Trial(task_id, config, self._run.scope, outcome, seconds, "", run_id=self._run.id)
        if device is None:
            return trial
        cpus, temperature = device.cpus, device.temperature
        return replace(trial, device=device.name, cpus=cpus, temperature=temperature)

"""From a config to a committed trial: build, time, check."""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from farm.builds.builder import Built
from farm.builds.timeouts import DRIVER_SECONDS, work_of
from farm.builds.worker import WorkFailed
from farm.devices.status import DeviceStatus
from farm.host.background import for_each
from farm.ir.config import Config
from farm.ir.program import Kernel
from farm.measure import disturbance, sampling, watching
from farm.measure.disturbance import Patience, Rounds
from farm.measure.runner import DeviceRunner, Fault, LoadedKernel, Refused
from farm.measure.watching import Subject
from farm.records import Outcome, Trial
from farm.records.ranking import NEARLY
from farm.search.task_search import Proposal
from farm.tuning.logbook import Logbook
from farm.tuning.workshop import Workshop
from farm.verify.cases import Case

# Seconds that one sample lasts, and that all samples of one config may last.
QUICK_SAMPLE, SAMPLE, SEARCH_TIMING, FINAL_TIMING = 0.0005, 0.002, 0.5, 1.0
SEARCH_SAMPLES, FINAL_ROUNDS = 5, 11
# Of a timing of several tasks in turn: the seconds for all rounds, and how many there may be.
TASKS_TIMING, TASKS_ROUNDS = 1.0, (3, 8)
KEPT_BUILDS = 1024
SMOOTHING = 0.05
UNSAMPLED = Config.of_trace([[], []])

Timed = Mapping[tuple[str, Config], Trial]  # by task and config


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

    Each method blocks until its trials are done. Many threads call at once.
    """

    def __init__(self, shop: Workshop, kernels: Mapping[str, Kernel], logbook: Logbook) -> None:
        self._run, self._builder, self._device_pool = shop.run, shop.builder, shop.devices
        self.kernels, self.logbook = kernels, logbook
        self._kept: collections.OrderedDict[tuple[str, Config], Built] = collections.OrderedDict()
        self._kept_lock = threading.Lock()
        self._work = {task_id: work_of(kernel.task) for task_id, kernel in kernels.items()}
        self._search_patience, self._finals_patience = shop.patience(), shop.patience()
        self.pace = Pace()

    def attempt(self, proposal: Proposal, on_built: Callable[[], None]) -> Trial:
        task_id, config = proposal.task_id, proposal.config or UNSAMPLED
        try:
            with self._device_pool.preparing():
                if proposal.config is None:
                    config = self._builder.sample(self.kernels[task_id], proposal.seed)
                built = self._build(task_id, config)
                # A task's first is sure to be checked, and the device shouldn't wait for that.
                is_first = self.logbook.tasks[task_id].best_seconds is None
                case = self._case(task_id, config) if is_first else None
        except WorkFailed as failure:
            return self.logbook.record(self._unbuilt(task_id, config, failure))
        finally:
            on_built()
        try:
            trial = self._device_pool.run(
                lambda runner: self._measure(runner, task_id, config, built, case),
                self._limit(task_id, 2 * SEARCH_SAMPLES, self._search_patience),
            )
        except (Fault, Refused) as fault:
            trial = self._faulted(task_id, config, fault)
        if trial.seconds:
            self._keep(task_id, config, built)
        return self.logbook.record(replace(trial, fingerprint=built.fingerprint))

    def time_in_model(self, finalists: Mapping[str, Sequence[Config]], model: Subject) -> Timed:
        """Nothing is committed. If the model fails, the run's last stage reports that."""
        with self._device_pool.preparing():
            width = self._builder.pool.width
            rivals = for_each(lambda task: self._builds(task, finalists[task]), finalists, width)
        try:
            job = functools.partial(watching.time_rivals, model, rivals, self._finals_patience)
            seconds, device, disturbed = self._device_pool.run(job, model.limit)
        except Fault:
            return {}
        return {
            rival: replace(self._trial(*rival, each, device), disturbed=disturbed)
            for rival, each in seconds.items()
        }

    def time_in_turn(self, configs: Mapping[str, Config]) -> Rounds[dict[str, float]]:
        """One config of each task, on one device. Each round has the seconds by task.

        Nothing is committed, and there are no rounds if a kernel fails.
        """
        with contextlib.suppress(WorkFailed, Fault, Refused):
            with self._device_pool.preparing():
                builds = {(t, config): self._build(t, config) for t, config in configs.items()}
            job = functools.partial(self._take_turns, builds, QUICK_SAMPLE, _task_rounds)
            limit = sum(self._limit(task_id, 2 * TASKS_ROUNDS[1]) for task_id in configs)
            rounds, _ = self._device_pool.run(job, limit + disturbance.MOST_SECONDS)
            by_task = [dict(zip(configs, each, strict=True)) for each in rounds.kept]
            return Rounds(by_task, [], rounds.disturbed)
        return Rounds([], [], False)

    def build_ahead(self, task_id: str, config: Config) -> bool:
        """For a later timing. False if it doesn't compile."""
        with self._device_pool.preparing():
            return bool(self._builds(task_id, [config]))

    def hold_final(
        self, task_id: str, configs: Sequence[Config], timed: Timed, wanted: Collection[Config]
    ) -> None:
        """Commits the finalists, with checks of those that may win and of the `wanted` ones.

        Unless the model has `timed` them, they are timed alone, in turn on one device.
        """
        with self._device_pool.preparing():
            builds = self._builds(task_id, configs)
        trials = {c: timed[task_id, c] for c in builds if (task_id, c) in timed}
        while left := {c: built for c, built in builds.items() if not self._has_failed(task_id, c)}:
            try:
                if not left.keys() <= trials.keys():
                    trials = self._time_alone(task_id, left)
                fastest = min(trials[config].seconds or 0 for config in left)
                for config, built in left.items():
                    if config in wanted or (trials[config].seconds or 0) <= NEARLY * fastest:
                        trials[config] = self._check_finalist(trials[config], built)
            except (Fault, Refused) as fault:
                assert isinstance(fault.subject, Config)
                self._record_final(
                    self._faulted(task_id, fault.subject, fault), left[fault.subject]
                )
            if not any(self._has_failed(task_id, config) for config in left):
                break
        verified = self.logbook.tasks[task_id].verified
        for config, built in left.items():
            is_checked = trials[config].checked or config in verified
            self._record_final(replace(trials[config], checked=is_checked), built)

    def _check_finalist(self, trial: Trial, built: Built) -> Trial:
        """A wrong one is committed."""
        task_id, config = trial.task_id, trial.config
        with self._device_pool.preparing():
            case = None if trial.checked else self._case(task_id, config)
        if case is None:
            return trial

        def check(runner: DeviceRunner) -> Trial:
            return self._checked(self._load(runner, task_id, config, built), trial, case)

        checked = self._device_pool.run(check, self._limit(task_id, 1))
        return checked if checked.seconds else self._record_final(checked, built)

    def _builds(self, task_id: str, configs: Sequence[Config]) -> dict[Config, Built]:
        builds = {}
        for config in (each for each in configs if not self._has_failed(task_id, each)):
            try:
                builds[config] = self._build(task_id, config)
                self._keep(task_id, config, builds[config])
            except WorkFailed as failure:
                self._record_final(self._unbuilt(task_id, config, failure), None)
        return builds

    def _has_failed(self, task_id: str, config: Config) -> bool:
        return config in self.logbook.tasks[task_id].failed

    def _record_final(self, trial: Trial, built: Built | None) -> Trial:
        fingerprint = built.fingerprint if built else None
        return self.logbook.record(replace(trial, final=True, fingerprint=fingerprint))

    def _measure(
        self, runner: DeviceRunner, task_id: str, config: Config, built: Built, case: Case | None
    ) -> Trial:
        start, notes = time.monotonic(), self.logbook.tasks[task_id]
        kernel = self._load(runner, task_id, config, built)
        timing = functools.partial(self._search_seconds, kernel, task_id)
        rounds = disturbance.take_rounds(
            timing, lambda seconds: [seconds], 1, runner.session, self._search_patience
        )
        seconds = min(rounds.kept)
        trial = self._trial(task_id, config, seconds, runner.device)
        if sampling.is_clear_leader(seconds, notes.best_seconds):
            trial = self._checked(kernel, trial, case or self._case(task_id, config))
        kernel.release()
        self.pace.note(built.build_seconds, time.monotonic() - start)
        return replace(trial, disturbed=rounds.disturbed and trial.seconds is not None)

    def _search_seconds(self, kernel: LoadedKernel, task_id: str) -> float:
        device_bests = self.logbook.tasks[task_id].device_bests
        fastest, _ = device_bests.get(kernel.runner.device.name, (None, None))
        quick = self._quick_samples(kernel, task_id)
        seconds = sampling.typical(quick)
        if not sampling.is_clear_loser(seconds, fastest) and 2 * seconds < SEARCH_TIMING:
            # The quick samples of a long kernel are as good as the others.
            samples = quick if seconds >= SAMPLE else []
            repeat = sampling.rounds_to_fill(
                SEARCH_TIMING, seconds, 1, SEARCH_SAMPLES - len(samples)
            )
            seconds = sampling.typical(samples + self._sample(kernel, seconds, repeat))
        return seconds

    def _time_alone(self, task_id: str, builds: Mapping[Config, Built]) -> dict[Config, Trial]:
        rivals = {(task_id, config): built for config, built in builds.items()}
        job = functools.partial(self._take_turns, rivals, SAMPLE, _final_rounds)
        limit = len(builds) * self._limit(task_id, 2 * FINAL_ROUNDS, self._finals_patience)
        rounds, device = self._device_pool.run(job, limit)
        return {
            config: replace(
                self._trial(task_id, config, seconds, device), disturbed=rounds.disturbed
            )
            for config, seconds in zip(builds, sampling.typical_of_each(rounds.kept), strict=True)
        }

    def _take_turns(
        self,
        builds: Mapping[tuple[str, Config], Built],
        sample_seconds: float,
        count_rounds: Callable[[Sequence[float]], int],
        runner: DeviceRunner,
    ) -> tuple[Rounds[list[float]], DeviceStatus]:
        is_one_task = len({task_id for task_id, _ in builds}) == 1
        kernels = [self._load(runner, *rival, built) for rival, built in builds.items()]
        guesses = [
            sampling.typical(self._quick_samples(kernel, task_id))
            for kernel, (task_id, _) in zip(kernels, builds, strict=True)
        ]
        rounds = disturbance.take_rounds(
            lambda: [
                self._sample(kernel, guess, 1, sample_seconds)[0]
                for kernel, guess in zip(kernels, guesses, strict=True)
            ],
            lambda seconds: [sum(seconds)],
            count_rounds(guesses),
            runner.session,
            self._finals_patience,
            lambda kept: not is_one_task or disturbance.is_final_settled([kept]),
        )
        for kernel in kernels:
            kernel.release()
        return rounds, runner.device

    def _load(
        self, runner: DeviceRunner, task_id: str, config: Config, built: Built
    ) -> LoadedKernel:
        kernel = self.kernels[task_id]
        # An operator without a template may take divisors or indices, which must make sense.
        inputs = self._builder.case(kernel, config) if kernel.source else None
        return runner.load(built, config, inputs)

    def _quick_samples(self, kernel: LoadedKernel, task_id: str) -> list[float]:
        best = self.logbook.tasks[task_id].best_seconds
        number = sampling.calls_to_fill(QUICK_SAMPLE, best)
        repeat = 2 if best and 2 * best < SEARCH_TIMING else 1
        timeout = self._timeout(task_id, 1 + number * repeat)
        return kernel.time(number, repeat, timeout)

    def _sample(
        self, kernel: LoadedKernel, seconds: float, repeat: int, duration: float = SAMPLE
    ) -> list[float]:
        number = sampling.calls_to_fill(duration, seconds)
        timeout = self._builder.timeouts.for_kernel(1 + number * repeat, seconds, 0)
        return kernel.time(number, repeat, timeout)

    def _case(self, task_id: str, config: Config) -> Case | None:
        """None for a config that has been checked."""
        is_checked = config in self.logbook.tasks[task_id].verified
        return None if is_checked else self._builder.case(self.kernels[task_id], config)

    def _checked(self, kernel: LoadedKernel, trial: Trial, case: Case | None) -> Trial:
        if case:
            timeout = self._builder.timeouts.for_kernel(1, trial.seconds, 0)
            if problem := kernel.check(case, timeout).problem:
                kernel.runner.needs_new_session = True
                text = f"wrong output: the kernel {problem}"
                return replace(trial, outcome=Outcome.WRONG, seconds=None, checked=True, error=text)
        return replace(trial, checked=True)

    def _timeout(self, task_id: str, calls: int) -> float:
        best = self.logbook.tasks[task_id].best_seconds
        return self._builder.timeouts.for_kernel(calls, best, self._work[task_id])

    def _limit(self, task_id: str, calls: int, patience: Patience | None = None) -> float:
        compiling = 2 * DRIVER_SECONDS * self._builder.backend.compiles_on_device
        repeating = patience.left if patience else 0
        return self._builder.timeouts.answer + compiling + repeating + self._timeout(task_id, calls)

    def _build(self, task_id: str, config: Config) -> Built:
        built = self._kept.get((task_id, config))
        return built or self._builder.kernel(self.kernels[task_id], config)

    def _keep(self, task_id: str, config: Config, built: Built) -> None:
        """Saves a finalist from being compiled again."""
        with self._kept_lock:
            self._kept[task_id, config] = built
            if len(self._kept) > KEPT_BUILDS:
                self._kept.popitem(last=False)

    def _unbuilt(self, task_id: str, config: Config, failure: WorkFailed) -> Trial:
        outcome, error = Outcome.BUILD_FAILED, f"does not compile: {failure}"
        trial = Trial(task_id, config, self._run.scope, outcome, None, "")
        return replace(trial, error=error, run_id=self._run.id)

    def _faulted(self, task_id: str, config: Config, fault: Fault | Refused) -> Trial:
        trial = self._trial(task_id, config, None, fault.device)
        return replace(trial, outcome=fault.outcome, error=str(fault))

    def _trial(
        self, task_id: str, config: Config, seconds: float | None, device: DeviceStatus
    ) -> Trial:
        trial = Trial(task_id, config, self._run.scope, Outcome.OK, seconds, device.name)
        return replace(trial, cpus=device.cpus, temperature=device.temperature, run_id=self._run.id)


def _final_rounds(guesses: Sequence[float]) -> int:
    return sampling.rounds_to_fill(FINAL_TIMING, 2 * max(guesses), 1, FINAL_ROUNDS)


def _task_rounds(guesses: Sequence[float]) -> int:
    round_seconds = sum(guess + max(guess, QUICK_SAMPLE) for guess in guesses)
    return sampling.rounds_to_fill(TASKS_TIMING, round_seconds, *TASKS_ROUNDS)

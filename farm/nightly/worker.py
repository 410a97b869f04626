"""One job: tune, judge the timing and the limits, publish. `process` starts this module."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path

from farm.api.building import TooLarge
from farm.api.gating import CheckResult, check
from farm.api.tuning import Progress, TuneResult, tune
from farm.errors import FarmError
from farm.host import memory
from farm.nightly.comparing import best_ways
from farm.nightly.jobs import PRIORITY, Job
from farm.nightly.judging import judge
from farm.nightly.libraries import publish_aar, publish_library
from farm.nightly.process import ANSWER, JobSpec
from farm.nightly.regression import SECONDS_BETWEEN_TIMINGS
from farm.nightly.results import JobResult
from farm.records import Run, RunStatus
from farm.report.results import Regression
from farm.store.database import Store, open_store
from farm.tuning.searching import Budget
from farm.verify.limits import at_most


class Work:
    """One job, as its own process carries it out."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._job = spec, spec.job
        self._phases: dict[str | None, str] = {}

    def results(self) -> Iterator[JobResult]:
        found: list[tuple[JobResult, Run | None]] = []
        try:
            found.extend(self._compared() if self._job.settings.compare else self._tuned())
        except (FarmError, OSError) as error:
            found.append((JobResult(self._job.folder, self._job.key, error=str(error)), None))
        published = self._publish_each_class(found)
        if self._job.settings.aar and self._spec.out and (run := found[0][1]):
            published = self._with_aar(list(published), run, self._spec.out)
        yield from published

    def _tuned(self) -> Iterator[tuple[JobResult, Run | None]]:
        jobs, seconds = self._job.by_shape(), self._spec.seconds
        whole = Budget(self._job.settings.trials, seconds and time.monotonic() + seconds)
        with open_store() as store:
            for number, job in enumerate(jobs):
                share = whole.share(number, len(jobs))
                left = share.deadline and max(share.deadline - time.monotonic(), 1.0)
                yield from (self._judge(store, job, r) for r in self._tune(job, share.trials, left))

    def _compared(self) -> Iterator[tuple[JobResult, Run | None]]:
        for job, result, run in best_ways(self._spec, self._log):
            try:
                yield self._held_to_limits(job, run, result) if run else result, run
            except (FarmError, OSError) as error:
                yield _failed(result, error), None

    def _publish_each_class(self, found: list[tuple[JobResult, Run | None]]) -> Iterator[JobResult]:
        for device_class in dict.fromkeys(result.device_class for result, _ in found):
            own = [pair for pair in found if pair[0].device_class == device_class]
            runs = [run for result, run in own if run and result.may_be_published]
            # A library holds every shape, so all of them must have passed.
            is_whole = len(runs) == len(self._job.by_shape())
            yield from self._publish([r for r, _ in own], runs[0] if is_whole else None)

    def _publish(self, results: list[JobResult], run: Run | None) -> list[JobResult]:
        if run is None or not self._spec.out:
            return results
        try:
            path = publish_library(self._job, run, self._spec.out, self._spec.config)
        except TooLarge as large:  # It passed at each shape, but not as it was to be published.
            size, most = large.library_bytes / 1e6, self._job.settings.max_size_mb or 0
            miss = at_most("published size", size, most, "MB", "with all its shapes and variants")
            return [replace(r, verdicts=(*r.verdicts, miss)) for r in results]
        except (FarmError, OSError) as error:
            return [_failed(result, error) for result in results]
        return [replace(result, library=str(path)) for result in results]

    def _with_aar(self, results: list[JobResult], run: Run, out: Path) -> Iterator[JobResult]:
        """It holds every class, so all of them must have passed."""
        if not all(result.may_be_published for result in results):
            return iter(results)
        try:
            path = publish_aar(self._job, run, out, self._spec.config)
        except (FarmError, OSError) as error:
            return iter([_failed(result, error) for result in results])
        return (replace(result, aar=str(path)) for result in results)

    def _tune(self, job: Job, trials: int | None, seconds: float | None) -> list[TuneResult]:
        entry = job.settings
        # Below float32 all shapes share their layers' precisions, so tuning one needs them all.
        is_mixed = entry.precision not in (None, "float32")
        return tune(
            entry.model,
            keys=[self._job.key] if self._job.key else [],
            trials=trials,
            time=seconds,
            threads=entry.threads,
            priority=PRIORITY,
            config=self._spec.config,
            skip_converged=True,
            on_progress=self._log,
            only_shape=self._job.by_shape().index(job) if is_mixed else None,
            **(self._job if is_mixed else job).model_options,
        )

    def _judge(self, store: Store, job: Job, tuned: TuneResult) -> tuple[JobResult, Run | None]:
        """The job's result, and its run if that left a library to publish."""
        shared = vars(tuned).keys() & {field.name for field in fields(JobResult)}
        result = JobResult(**{name: getattr(tuned, name) for name in shared})
        result = replace(result, allowed_precision=self._job.settings.precision or "float32")
        run = store.run(tuned.run_id) if tuned.run_id else None
        if run is None or tuned.status != RunStatus.DONE:
            return result, None
        try:
            # An emulator's timings say nothing about speed, and so nothing about regressions.
            if not tuned.emulated:
                night = judge(store, job.name, run, self._more_timings(job, tuned))
                change = night.baseline_ms and night.latency_ms / night.baseline_ms - 1
                result = replace(result, change=None if night.disturbed else change)
                if night.regressed and night.baseline_ms:
                    found = Regression(night.latency_ms, night.baseline_ms, night.changes)
                    result = replace(result, regression=found)
            return self._held_to_limits(job, run, result), run
        except (FarmError, OSError) as error:
            return _failed(result, error), None

    def _held_to_limits(self, job: Job, run: Run, result: JobResult) -> JobResult:
        if (options := job.check_options) is None:
            return result
        if len(shapes := self._job.by_shape()) > 1 and job in shapes:
            options |= {"shapes": self._job.settings.shapes, "only_shape": shapes.index(job)}
        checked = check(
            job.settings.model,
            key=run.key,
            device_class=run.scope.device_class,
            threads=run.scope.threads,
            priority=PRIORITY,
            config=self._spec.config,
            **options,
        )
        print(*checked.figures, *checked.notices, sep="\n", flush=True)
        result = replace(result, verdicts=checked.verdicts, accuracy=checked.accuracy)
        if not result.misses and (why := _unjudged(job, checked)):
            return _failed(result, FarmError(f"{why} Nothing was published."))
        return result

    def _more_timings(self, job: Job, first: TuneResult) -> Iterator[str]:
        """Times the model again at least once, and then while there is time left to publish."""
        while True:
            started = time.time()
            yield self._time_again(job, first)
            if time.time() + 2 * (time.time() - started) > self._spec.share_ends:
                return

    def _time_again(self, job: Job, first: TuneResult) -> str:
        time.sleep(SECONDS_BETWEEN_TIMINGS)
        reason = "its devices were gone"
        for again in self._tune(job, trials=0, seconds=None):
            if again.device_class == first.device_class:
                if again.run_id and again.status == RunStatus.DONE:
                    return again.run_id
                reason = again.error or reason
        raise FarmError(f"The model looked slow, and timing it again failed: {reason}")

    def _log(self, progress: Progress) -> None:
        """Only changes of phase, so that a long night leaves a short log."""
        if self._phases.get(progress.device_class) != progress.phase:
            self._phases[progress.device_class] = progress.phase
            place = progress.device_class or progress.model
            print(f"{place}: {progress.phase}, {progress.trials} trials", flush=True)


def _unjudged(job: Job, checked: CheckResult) -> str | None:
    """Whoever gives `data` means it to stop bad weights, which takes a limit or a baseline."""
    entry = job.settings
    if entry.data is None or entry.baseline or entry.min_accuracy is not None:
        return None
    if checked.accuracy is not None:
        return "The job doesn't say what accuracy is enough. Give it `min_accuracy` or `baseline`."
    if checked.tolerance is None:
        return "The job's `data` has no labels, so it can't judge the weights without a `baseline`."
    return None


def _failed(result: JobResult, error: Exception) -> JobResult:
    return replace(result, status=RunStatus.FAILED, error=str(error))


def _interrupt_when_input_closes() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)


def main() -> None:
    memory.share_one_heap()
    # A process that cron or `&` started may have inherited an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    spec = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_interrupt_when_input_closes, daemon=True).start()
    try:
        with os.fdopen(int(sys.argv[1]), "wb", buffering=0) as answers:
            for result in Work(spec).results():
                answers.write(ANSWER.dump_json(result) + b"\n")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

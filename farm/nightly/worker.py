"""One job: tune, judge the timing, publish the library. `process` starts this module."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from farm.api.tuning import Progress, TuneResult, tune
from farm.errors import FarmError
from farm.nightly.judging import judge
from farm.nightly.libraries import publish_library
from farm.nightly.process import ANSWER, JobSpec
from farm.nightly.regression import SECONDS_BETWEEN_TIMINGS
from farm.nightly.results import JobResult
from farm.records import RunStatus
from farm.report.results import Regression
from farm.store.database import Store, open_store

# Below `farm tune`'s default, so that a person at work gets a device first.
PRIORITY = 0


class Work:
    """One job, as its own process carries it out."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._job = spec, spec.job
        self._phases: dict[str | None, str] = {}

    def results(self) -> Iterator[JobResult]:
        try:
            runs = self._tune(self._job.settings.trials, self._spec.seconds)
            with open_store() as store:
                for run in runs:
                    yield self._follow_up(store, run)
        except (FarmError, OSError) as error:
            yield JobResult(self._job.folder, self._job.key, error=str(error))

    def _tune(self, trials: int | None, seconds: float | None) -> list[TuneResult]:
        entry = self._job.settings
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
            **self._job.model_options,
        )

    def _follow_up(self, store: Store, tuned: TuneResult) -> JobResult:
        result = JobResult(
            tuned.model,
            tuned.key,
            tuned.device_class,
            tuned.status,
            tuned.threads,
            tuned.emulated,
            tuned.trials,
            tuned.latency_ms,
            tuned.default_latency_ms,
            max_error=tuned.max_error,
            error=tuned.error,
            allowed_precision=self._job.settings.precision or "float32",
            precision=tuned.precision,
            backend=tuned.backend,
            noise=tuned.noise,
            library_bytes=tuned.library_bytes,
        )
        run = store.run(tuned.run_id) if tuned.run_id else None
        if run is None or tuned.status != RunStatus.DONE:
            return result
        try:
            # An emulator's timings say nothing about speed, and so nothing about regressions.
            if not tuned.emulated:
                night = judge(store, self._job.name, run, self._more_timings(tuned))
                change = night.baseline_ms and night.latency_ms / night.baseline_ms - 1
                result = replace(result, change=change)
                if night.regressed and night.baseline_ms:
                    found = Regression(night.latency_ms, night.baseline_ms, night.changes)
                    result = replace(result, regression=found)
            if self._spec.out:
                path = publish_library(self._job, run, self._spec.out, self._spec.config)
                result = replace(result, library=str(path))
        except (FarmError, OSError) as error:
            return replace(result, status=RunStatus.FAILED, error=str(error))
        return result

    def _more_timings(self, first: TuneResult) -> Iterator[str]:
        """One for certain, and others while they leave time to publish the library."""
        while True:
            started = time.time()
            yield self._time_again(first)
            if time.time() + 2 * (time.time() - started) > self._spec.share_ends:
                return

    def _time_again(self, first: TuneResult) -> str:
        time.sleep(SECONDS_BETWEEN_TIMINGS)
        reason = "its devices were gone"
        for again in self._tune(trials=0, seconds=None):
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


def _interrupt_when_input_closes() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)


def main() -> None:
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

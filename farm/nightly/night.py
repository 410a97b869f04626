"""One night: the jobs of each key run one after another, and the keys run in parallel."""

import contextlib
import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import filelock

from farm.api.results import results
from farm.coordinator.client import connect
from farm.errors import FarmError, InputError
from farm.host import paths
from farm.nightly import jobs, webhook
from farm.nightly.jobs import Job
from farm.nightly.process import JobSpec, run_job
from farm.nightly.results import JobResult, NightResult
from farm.settings import Settings, load_settings
from farm.store import history
from farm.store.database import open_store
from farm.store.files import write_whole

# Each job overwrites its log every night, so only the logs of removed jobs get this old.
_LOG_DAYS = 30


def run_night(
    out: Path | None = None,
    until: str | None = None,
    config: Path | None = None,
    on_start: Callable[[Job], None] = lambda job: None,
    only: str | None = None,
) -> NightResult:
    """Runs the settings' nightly jobs, or `only` one. All must end by the time of day `until`."""
    started = datetime.now(UTC).isoformat(timespec="seconds")
    settings = load_settings(config)
    planned = jobs.plan_jobs(settings, only)
    deadline = (
        math.inf if until is None else jobs.next_time_of_day(until, datetime.now()).timestamp()
    )
    with _only_night():
        if out:
            _make_folder(out)
        with open_store() as store:
            lanes = jobs.lanes(
                planned,
                lambda job: history.last_night_trials(
                    store.db, job.by_shape()[0].name, job.key or ""
                ),
            )
        runner = _Runner(config, out, deadline, on_start)
        with _devices_kept_up(settings):
            night = NightResult(started, runner.run(lanes))
        with contextlib.suppress(FarmError):  # The jobs have met the same error, and report it.
            night = replace(night, open_regressions=results().open_regressions)
        try:
            if out:
                report = results(html=out / "report.html")
                _write_json(out / "report.json", report.to_json())
                _write_json(out / "nightly.json", night.to_json())
        finally:
            if settings.webhook and (warning := webhook.post(settings.webhook, night)):
                night = replace(night, warnings=(warning,))
    return night


class _Runner:
    def __init__(
        self,
        config: Path | None,
        out: Path | None,
        deadline: float,
        on_start: Callable[[Job], None],
    ) -> None:
        self._config, self._out, self._deadline, self._on_start = config, out, deadline, on_start
        self._stop = threading.Event()
        self._logs = paths.home() / "logs" / "nightly"

    def run(self, lanes: Sequence[Sequence[Job]]) -> tuple[JobResult, ...]:
        self._logs.mkdir(parents=True, exist_ok=True)
        for log in self._logs.glob("*.log"):
            if log.stat().st_mtime < time.time() - _LOG_DAYS * 86_400:
                log.unlink()
        with ThreadPoolExecutor(len(lanes)) as pool:
            try:
                found = [result for lane in pool.map(self._run_lane, lanes) for result in lane]
            finally:
                self._stop.set()
        return tuple(sorted(found, key=lambda result: (result.model, result.key or "")))

    def _run_lane(self, lane: Sequence[Job]) -> list[JobResult]:
        found = []
        for index, job in enumerate(lane):
            seconds_left = self._deadline - time.time()
            if seconds_left <= 0 or self._stop.is_set():
                error = "The night ended before the job's turn. Allow more time."
                found.append(JobResult(job.folder, job.key, error=error))
                continue
            self._on_start(job)
            seconds = jobs.tuning_seconds(lane[index:], seconds_left)
            share_ends = time.time() + jobs.share_of_night(lane[index:], seconds_left)
            spec = JobSpec(job, seconds, self._config, self._out, share_ends)
            threads = f".{job.settings.threads}" if job.settings.threads else ""
            log = self._logs / f"{job.folder}.{job.key or 'no-key'}{threads}.log"
            try:
                found += run_job(spec, log, self._deadline, self._stop)
            except OSError as failure:
                found.append(JobResult(job.folder, job.key, error=str(failure)))
        return found


@contextlib.contextmanager
def _only_night() -> Iterator[None]:
    paths.home().mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(paths.home() / "nightly.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise FarmError(
            f"Another `farm nightly` is already running in {paths.home()}, so this one leaves. "
            "If nights overlap, give them --until."
        ) from None
    with held:
        yield


@contextlib.contextmanager
def _devices_kept_up(settings: Settings) -> Iterator[None]:
    """Holds the coordinator up. With no `farm up`, it would stop and start between jobs."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FarmError):  # Each job meets the same error, and reports it.
            stack.enter_context(connect(settings))
        yield


def _make_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't make the folder {out}: {error.strerror}. Check --out.") from None


def _write_json(path: Path, document: object) -> None:
    write_whole(path, [json.dumps(document, indent=2), "\n"])

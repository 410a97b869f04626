"""Runs a job in a process of its own, so that no crash or leak reaches the other jobs.

The job ends when its standard input closes, which also happens when `farm nightly` is killed.
"""

import contextlib
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from farm.nightly.jobs import Job
from farm.nightly.results import JobResult
from farm.records import RunStatus

ANSWER = TypeAdapter(JobResult)
_POLL_SECONDS = 0.2
_PARTING_SECONDS = 10


@dataclass(frozen=True)
class JobSpec:
    """What a job's process is told to do."""

    job: Job
    seconds: float | None
    config: Path | None
    out: Path | None
    share_ends: float = math.inf


def run_job(spec: JobSpec, log: Path, deadline: float, stop: threading.Event) -> list[JobResult]:
    """`deadline` is a time of day. What the job has finished by then is kept."""
    # In memory, so that a job can report a full disk.
    with os.fdopen(os.memfd_create("answers"), "w+b") as answers, log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "farm.nightly.worker", str(answers.fileno())],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[answers.fileno()],
            bufsize=0,
            start_new_session=True,
        )
        assert process.stdin is not None
        with process.stdin, contextlib.suppress(BrokenPipeError):
            pickle.dump(spec, process.stdin)
            while process.poll() is None and time.time() < deadline:
                if stop.wait(_POLL_SECONDS):
                    break
        cut_short = process.poll() is None
        try:
            process.wait(_PARTING_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        answers.seek(0)
        lines = [line for line in answers if line.endswith(b"\n")]
    results = [ANSWER.validate_json(line) for line in lines]
    if process.returncode != 0:
        error = (
            "The night ended before the job did. Its trials are kept; allow more time."
            if cut_short
            else f"The job's process died with status {process.returncode}. See {log}."
        )
        results.append(JobResult(spec.job.folder, spec.job.key, error=error))
    return [
        result if result.status == RunStatus.DONE else replace(result, log=str(log))
        for result in results
    ]

"""Tells records of the code that farm generates today from records of other code.

A fingerprint is a digest of generated code: a kernel's object file, or a model's whole library.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from farm.builds import source_digest
from farm.ir.config import Config
from farm.ir.target import Target
from farm.records import Outcome, Scope, Trial
from farm.store.database import Store

_DIGITS = 16


def of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]


def of_library(library: Path) -> str:
    with library.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]


def of_code(library: str, number: int) -> str:
    """Of one of the several codes in the library that has this fingerprint."""
    return of_bytes(f"{library} {number}".encode())


class KernelFingerprints:
    """What the configs of some tasks compile to today, as far as that is known.

    Finding out takes a compilation, so the store remembers each answer until the compiler or the
    target changes. Then a config is compiled again, and may well give the same fingerprint.
    """

    def __init__(self, store: Store, scope: Scope, target: Target, task_ids: Iterable[str]) -> None:
        self._store, self._scope = store, scope
        self._compiler = of_bytes(f"{source_digest.of_compiler()} {target!r}".encode())
        self._known = {task: store.compiled(scope, task, self._compiler) for task in task_ids}

    def knows(self, task_id: str, config: Config) -> bool:
        return config in self._known[task_id]

    def note(self, task_id: str, config: Config, fingerprint: str | None) -> None:
        """None stands for a config that doesn't compile."""
        self._store.save_compiled(self._scope, task_id, config, self._compiler, fingerprint)
        self._known[task_id][config] = fingerprint

    def is_current(self, trial: Trial) -> bool:
        """Whether the trial is known to be of today's code."""
        if trial.fingerprint is None and trial.outcome is not Outcome.BUILD_FAILED:
            return False
        known = self._known[trial.task_id]
        return trial.config in known and known[trial.config] == trial.fingerprint

    def in_doubt(self, history: Iterable[Trial]) -> list[tuple[str, Config]]:
        """The configs whose check or failure may still hold, the latest first."""
        return list(
            dict.fromkeys(
                (trial.task_id, trial.config)
                for trial in sorted(history, key=lambda trial: -trial.created)
                if trial.fingerprint
                and (trial.checked or trial.outcome is not Outcome.OK)
                and not self.knows(trial.task_id, trial.config)
            )
        )

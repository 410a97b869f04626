"""The store as tuning and building see it. Threads may share one; processes open their own."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from farm.errors import FarmError
from farm.host import disk, paths
from farm.host.closing import Closing
from farm.ir.config import Config
from farm.ir.target import DeviceClass
from farm.ir.task import Task
from farm.records import (
    Check,
    Incident,
    Mix,
    ModelIdentity,
    ModelTiming,
    Night,
    Run,
    RunStatus,
    Scope,
    Selection,
    Trial,
)
from farm.records.ways import WayComparison
from farm.store import best, copying, experience, history, killed_runs, reading, writing
from farm.store.columns import Record
from farm.store.connection import Connection


@dataclass(frozen=True)
class BestConfigs:
    """What to build a model with. A task that `configs` lacks takes its default.

    `unchecked` holds the tasks whose config only another farm has checked.
    """

    configs: Mapping[str, Config]
    selection: Selection | None
    unchecked: frozenset[str]


def open_store(path: Path | None = None) -> "Store":
    """Opens the database, by default the one in FARM_HOME, creating or upgrading it as needed."""
    return Store(Connection(path or paths.database()))


@contextlib.contextmanager
def read_store() -> Iterator["Store"]:
    """The database in FARM_HOME or, if that is read-only, a copy of it that is then discarded."""
    path = paths.database()
    with contextlib.ExitStack() as stack:
        copy = None
        if not copying.is_writable(path):
            folder = stack.enter_context(disk.scratch())
            copy = copying.copy_database(path, folder)
        yield stack.enter_context(Store(Connection(path, copy)))


class Store(Closing):
    """The database, as records.

    Every write is committed before it returns. Reads pass over damaged records.
    """

    def __init__(self, db: Connection) -> None:
        self.db = db
        with contextlib.suppress(FarmError):  # A full or damaged database can still be read.
            killed_runs.mark_interrupted(db)

    def close(self) -> None:
        self.db.close()

    @property
    def notices(self) -> tuple[str, ...]:
        """About what has been read so far."""
        damage = f"Damaged records in {self.db.path} were passed over. Run `farm db check`."
        return (damage,) if self.db.met_damage else ()

    def save_class(self, device_class: DeviceClass, key: str) -> None:
        with self.db.writing():
            writing.put_class(self.db, device_class, time.time(), imported=False)
            writing.put_key(self.db, key, device_class.id)

    def save_model(self, identity: ModelIdentity, tasks: Sequence[tuple[Task, int]]) -> None:
        with self.db.writing():
            for task, _ in tasks:
                writing.put_task(self.db, task)
            counts = [(task.id, count) for task, count in tasks]
            writing.put_lowering(self.db, identity, counts, time.time(), imported=False)

    def save_tasks(self, tasks: Iterable[Task]) -> None:
        """For those that are timed without being a model's own."""
        with self.db.writing():
            for task in tasks:
                writing.put_task(self.db, task)

    def save_peak(self, scope: Scope, flops: float) -> None:
        with self.db.writing():
            self.db.change(
                "INSERT OR REPLACE INTO peaks VALUES (?, ?, ?, ?)",
                (scope.device_class, scope.threads, scope.backend, flops),
            )

    def finish_run(self, run_id: str, status: RunStatus, error: str | None = None) -> None:
        with self.db.writing():
            self.db.change(
                "UPDATE runs SET status = ?, error = ?, finished = ? WHERE id = ?",
                (status, writing.shortened(error), time.time(), run_id),
            )

    def add(self, record: Record) -> None:
        with self.db.writing():
            writing.put(self.db, record, imported=False)

    def save_compiled(
        self, scope: Scope, task_id: str, config: Config, compiler: str, fingerprint: str | None
    ) -> None:
        with self.db.writing():
            writing.put_compiled(self.db, scope, task_id, config, compiler, fingerprint)

    def accept_regression(self, run_id: str) -> None:
        with self.db.writing():
            self.db.change("UPDATE nights SET accepted = ? WHERE run = ?", (time.time(), run_id))

    def add_incident(self, incident: Incident) -> None:
        with self.db.writing():
            writing.put_incident(self.db, incident)

    def comparison(self, model: ModelIdentity, device_class: str) -> WayComparison | None:
        """The one that a build goes by."""
        number = reading.model_number(self.db, model)
        rows = best.comparison_rows(self.db, "model = ? AND class = ?", number, device_class)
        return next(iter(reading.sound(self.db, reading.comparison, rows)), None)

    def keys(self) -> list[str]:
        return [key for (key,) in self.db.rows("SELECT DISTINCT key FROM class_keys ORDER BY key")]

    def classes(self, key: str | None = None) -> list[DeviceClass]:
        rows = self.db.rows(
            """SELECT id, body FROM classes
            WHERE ?1 IS NULL OR id IN (SELECT class FROM class_keys WHERE key = ?1) ORDER BY id""",
            key,
        )
        return reading.sound(self.db, lambda row: reading.device_class(*row), rows)

    def peak(self, scope: Scope) -> float | None:
        """Floating-point operations a second, as last measured on this farm."""
        flops: float | None = self.db.value(
            "SELECT flops FROM peaks WHERE class = ? AND threads = ? AND backend = ?",
            scope.device_class,
            scope.threads,
            scope.backend,
        )
        return flops

    def trials(self, scope: Scope, task_ids: Iterable[str]) -> list[Trial]:
        """Each task's trials, oldest first. Imported ones are among them, and never `checked`."""
        number = reading.scope_number(self.db, scope)
        query = f"""{reading.TRIALS}
            WHERE t.scope = ? AND t.task = (SELECT n FROM tasks WHERE id = ?) ORDER BY t.created"""
        rows = (
            row
            for task_id in dict.fromkeys(task_ids)
            for row in self.db.rows(query, number, task_id)
        )
        return reading.sound(self.db, reading.trial, rows)

    def searched(self, scope: Scope, task_ids: Iterable[str]) -> set[str]:
        """The tasks for which a second config has been tried."""
        return history.searched(self.db, reading.scope_number(self.db, scope), task_ids)

    def compiled(self, scope: Scope, task_id: str, compiler: str) -> dict[Config, str | None]:
        """The fingerprints that this compiler is known to give; None where it fails."""
        rows = self.db.rows(
            """SELECT body, fingerprint FROM compiled JOIN configs ON configs.n = config
            WHERE scope = ? AND task = (SELECT n FROM tasks WHERE id = ?) AND compiler = ?""",
            reading.scope_number(self.db, scope),
            task_id,
            compiler,
        )
        return dict(reading.sound(self.db, lambda row: (reading.config(row[0]), row[1]), rows))

    def latest_check(self, model: ModelIdentity, scope: Scope, fingerprint: str) -> Check | None:
        """Of one library. Another farm's counts only if it failed, and this farm has made none."""
        numbers = reading.model_number(self.db, model), reading.scope_number(self.db, scope)
        row = best.check_row(self.db, *numbers, fingerprint)
        if row is None:
            return None
        check = reading.check(row)
        imported = self.db.value("SELECT imported FROM checks WHERE id = ?", check.id)
        return None if imported != 0 and check.problem is None else check

    def was_ever_wrong(self, model: ModelIdentity, scope: Scope) -> bool:
        numbers = reading.model_number(self.db, model), reading.scope_number(self.db, scope)
        query = "SELECT count(*) FROM checks WHERE model = ? AND scope = ? AND problem IS NOT NULL"
        return bool(self.db.value(query, *numbers))

    def experience(self, scope: Scope, limit: int) -> list[tuple[Task, DeviceClass, Trial]]:
        """At most `limit` successful trials of any task: this scope's, then its neighbours'."""
        return experience.sample(self.db, scope, limit)

    def best_selection(self, model: ModelIdentity, scope: Scope) -> Selection | None:
        """The incumbent: the latest selection that was verified on this farm."""
        return self._selection(model, scope, imported=False)

    def imported_selection(self, model: ModelIdentity, scope: Scope) -> Selection | None:
        """The latest selection from other farms. It is not `checked`."""
        return self._selection(model, scope, imported=True)

    def selection(self, selection_id: str) -> Selection | None:
        rows = self.db.rows(f"{reading.SELECTIONS} WHERE s.id = ?", selection_id)
        return reading.selection(self.db, rows[0]) if rows else None

    def has_quiet_timing(self, selection: Selection) -> bool:
        query = "SELECT 1 FROM model_timings WHERE selection = ? AND NOT disturbed LIMIT 1"
        return not selection.disturbed or bool(self.db.value(query, selection.id))

    def selection_to_build(self, model: ModelIdentity, scope: Scope) -> Selection | None:
        return self.best_selection(model, scope) or self.imported_selection(model, scope)

    def best_configs(
        self, model: ModelIdentity, scope: Scope, task_ids: Iterable[str]
    ) -> BestConfigs:
        """The best selection, and the best trial of each task that it doesn't cover.

        For both, what was checked here comes before what another farm checked.
        """
        wanted = list(task_ids)
        with self.db.reading():
            selection = self.selection_to_build(model, scope)
            selected = selection.configs if selection else {}
            configs = {task_id: selected[task_id] for task_id in wanted if task_id in selected}
            unchecked = set(configs) if selection and not selection.checked else set()
            rest = [task_id for task_id in wanted if task_id not in configs]
            number = reading.scope_number(self.db, scope)
            rows = best.trial_rows(self.db, number, rest)
            for trial in reading.sound(self.db, reading.trial, rows):
                configs[trial.task_id] = trial.config
                if not trial.checked:
                    unchecked.add(trial.task_id)
        return BestConfigs(configs, selection, frozenset(unchecked))

    def selection_scopes(self, model: ModelIdentity) -> list[Scope]:
        """The scopes in which the model has a selection, the most recently tuned first."""
        rows = self.db.rows(
            f"""SELECT {reading.SCOPE} FROM selections JOIN scopes ON scopes.n = scope
            WHERE model = ? GROUP BY scope ORDER BY min(imported), max(created) DESC""",
            reading.model_number(self.db, model),
        )
        return [Scope(*row) for row in rows]

    def neighbouring_selections(self, model: ModelIdentity, scope: Scope) -> list[Selection]:
        """The model's best on this class, at each other shape and thread count."""
        rows = self.db.rows(
            "SELECT shapes FROM models WHERE digest = ? AND allowed_precision = ?",
            model.digest,
            model.allowed_precision,
        )
        found = (
            self.selection_to_build(other, theirs)
            for other in (replace(model, shapes=shapes) for (shapes,) in rows)
            for theirs in self.selection_scopes(other)
            if replace(theirs, threads=scope.threads) == scope and (other, theirs) != (model, scope)
        )
        return list(filter(None, found))

    def selections_of_others(self, model: ModelIdentity, scope: Scope) -> list[Selection]:
        """The best of each other model with these shapes, the most recently tuned first."""
        rows = self.db.rows(
            """SELECT digest, allowed_precision FROM selections JOIN models ON models.n = model
            WHERE scope = ? AND shapes = ? AND digest != ?
            GROUP BY model ORDER BY min(imported), max(created) DESC LIMIT 64""",
            reading.scope_number(self.db, scope),
            model.shapes,
            model.digest,
        )
        others = (replace(model, digest=digest, allowed_precision=low) for digest, low in rows)
        return list(filter(None, (self.selection_to_build(other, scope) for other in others)))

    def tasks(self, task_ids: Iterable[str]) -> list[Task]:
        """Those whose description is stored."""
        query = "SELECT id, body FROM tasks WHERE id = ? AND body IS NOT NULL"
        rows = [row for task_id in task_ids for row in self.db.rows(query, task_id)]
        return reading.sound(self.db, lambda row: reading.task(*row), rows)

    def mixes(self, model: ModelIdentity) -> list[Mix]:
        """Those of the model's latest selections in any scope, this farm's newest first."""
        rows = self.db.rows(
            """SELECT mix FROM selections WHERE model = ? AND checked
            ORDER BY imported, created DESC, id LIMIT 32""",
            reading.model_number(self.db, model),
        )
        return list(filter(None, reading.sound(self.db, lambda row: reading.mix(*row), rows)))

    def run(self, run_id: str) -> Run | None:
        rows = self.db.rows(f"{reading.RUNS} WHERE r.id = ?", run_id)
        return next(iter(reading.sound(self.db, reading.run, rows)), None)

    def model_timings(self, run_id: str) -> list[ModelTiming]:
        rows = self.db.rows(f"{reading.MODEL_TIMINGS} WHERE run = ? ORDER BY created", run_id)
        return reading.sound(self.db, reading.model_timing, rows)

    def nights(self, job: str, scope: Scope, limit: int) -> list[Night]:
        """This farm's latest nights of a job, oldest first, under any version of TVM."""
        rows = self.db.rows(
            f"""{reading.NIGHTS} JOIN runs ON runs.id = nights.run JOIN scopes ON scopes.n = scope
            WHERE job = ? AND class = ? AND threads = ? AND timing_method = ? AND backend = ?
                AND NOT nights.imported
            ORDER BY created DESC LIMIT ?""",
            job,
            scope.device_class,
            scope.threads,
            scope.timing_method,
            scope.backend,
            limit,
        )
        return reading.sound(self.db, reading.night, reversed(rows))

    def _selection(self, model: ModelIdentity, scope: Scope, imported: bool) -> Selection | None:
        numbers = reading.model_number(self.db, model), reading.scope_number(self.db, scope)
        row = best.selection_row(self.db, *numbers, imported)
        return reading.selection(self.db, row) if row else None

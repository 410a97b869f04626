"""Chooses the selection that a run leaves, and records the whole model's timing."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

from farm.builds import fingerprints
from farm.builds.builder import Builder, Built
from farm.builds.worker import WorkFailed
from farm.compiler.program import Program
from farm.errors import FarmError
from farm.host import limits
from farm.kernels.config import Config
from farm.measure import verdict
from farm.measure.crew import Crew
from farm.measure.stand import Fault
from farm.measure.verdict import Comparison
from farm.models.model import Model
from farm.records import Check, ModelTiming, Run, Selection
from farm.store.database import Store

Configs = Mapping[str, Config]
DEFAULT, INCUMBENT, IMPORTED, NEW = "default", "previous", "imported", "new"
# Bytes of weights a second, for planning only.
BUILD_RATE, UPLOAD_RATE = 6e6, 25e6
TRANSFER_LIMIT = 1800.0


class ModelWrong(FarmError):
    """The run has no right library to leave."""

    def __init__(self, message: str, device: str, problem: str) -> None:
        super().__init__(message)
        self.device, self.problem = device, problem


class Closing:
    """Entrants are named sets of configs. The default ones must be among them."""

    def __init__(
        self,
        model: Model,
        program: Program,
        builder: Builder,
        crew: Crew,
        reference: Built,
        store: Store,
        run: Run,
    ) -> None:
        self._store, self._run = store, run
        self._fingerprint = functools.cache(fingerprints.of_library)
        self._model, self._program = model, program
        self._builder, self._crew, self._reference = builder, crew, reference
        self._weight_bytes = sum(weight.nbytes for weight in model.weights.values())
        self._configs: dict[str, Configs] = {}
        self._libraries: dict[str, Path] = {}
        self.notices: list[str] = []

    def expected_seconds(self, entrants: int, pass_seconds: float) -> float:
        """To build the last entrant and compare them all."""
        build = 1 + 0.1 * len(self._program.kernels) + self._weight_bytes / BUILD_RATE
        least, most = verdict.ROUNDS
        a_round = entrants * (pass_seconds + max(pass_seconds, verdict.SAMPLE))
        timing = 2 * a_round + max(least * a_round, min(most * a_round, verdict.DURATION))
        return build + entrants * self._weight_bytes / UPLOAD_RATE + timing

    def build(self, configs: Configs) -> Path:
        return self._builder.model(self._program, self._model.identity, configs)

    def enter(self, name: str, configs: Configs) -> None:
        """Of two that are equally fast, the one entered first wins."""
        try:
            self._libraries[name], self._configs[name] = self.build(configs), configs
        except WorkFailed as failure:
            self._disqualify(name, f"does not compile: {failure}")

    def compare(self) -> Comparison:
        patience = self._builder.patience
        work = sum(
            kernel.count * limits.work_of(kernel.task) for kernel in self._program.kernels.values()
        )
        pass_timeout = patience.for_kernel(1, None, work)
        while True:
            libraries = list(dict.fromkeys(self._libraries.values()))
            job = functools.partial(
                verdict.compare, libraries, self._model, self._reference, patience, pass_timeout
            )
            try:
                found = self._crew.run(job, TRANSFER_LIMIT + 10 * len(libraries) * pass_timeout)
            except Fault as fault:
                assert isinstance(fault.subject, Path)
                self._add_check(fault.subject, fault.device.name, str(fault))
                for name, library in list(self._libraries.items()):
                    if library == fault.subject:
                        self._disqualify(name, f"{fault} (on {fault.device.name})", fault)
            else:
                for library, showing in found.showings.items():
                    self._add_check(library, found.device.name, showing.problem)
                return found

    def block(self, configs: Configs, wrong: ModelWrong) -> None:
        """Holds a wrong model against these configs too, unless they have a check of their own."""
        with contextlib.suppress(WorkFailed):
            library, run = self.build(configs), self._run
            if not self._store.latest_check(run.model, run.scope, self._fingerprint(library)):
                self._add_check(library, wrong.device, f"with other configs {wrong.problem}")

    def record(
        self,
        comparison: Comparison,
        incumbent: Selection | None,
        keep: bool,
    ) -> tuple[ModelTiming, float]:
        """Gives the winner's timing and error. `keep` spares an incumbent that is still right."""
        store, run = self._store, self._run
        showings = {name: comparison.showings[path] for name, path in self._libraries.items()}
        for name, showing in showings.items():
            if not showing.is_right:
                self.notices.append(f"With the {name} configs the model {showing.problem}.")
        spared = keep and INCUMBENT in showings and showings[INCUMBENT].is_right
        winner = INCUMBENT if spared else verdict.champion(showings)
        if winner is None:
            closest = min(showings.values(), key=lambda showing: showing.error)
            raise ModelWrong(
                f"on {comparison.device.name}, with any configs, the model {closest.problem}. "
                "That is a fault in farm or in the device, not in the model.",
                comparison.device.name,
                str(closest.problem),
            )
        best, device = showings[winner], comparison.device
        default_ms = showings[DEFAULT].latency_ms
        selection, fingerprint = incumbent, self._fingerprint(self._libraries[winner])
        if (
            selection is None
            or dict(selection.configs) != self._configs[winner]
            or selection.fingerprint != fingerprint
        ):
            selection = Selection(
                run.model,
                run.scope,
                self._configs[winner],
                best.latency_ms,
                default_ms,
                best.error,
                device.name,
                run_id=run.id,
                fingerprint=fingerprint,
            )
            store.add_selection(selection)
        timing = ModelTiming(
            run.id,
            selection.id,
            device.name,
            best.samples_ms,
            best.latency_ms,
            default_ms,
            comparison.reference_ms,
            device.software,
            device.temperature,
        )
        store.add_model_timing(timing)
        return timing, best.error

    def _add_check(self, library: Path, device: str, problem: str | None) -> None:
        model, scope = self._run.model, self._run.scope
        self._store.add_check(Check(model, scope, self._fingerprint(library), device, problem))

    def _disqualify(self, name: str, what: str, fault: Fault | None = None) -> None:
        if name == DEFAULT:
            text = f"with its default configs the model {what}. The trials are kept."
            raise ModelWrong(text, fault.device.name, str(fault)) if fault else FarmError(text)
        self._libraries.pop(name, None)
        self.notices.append(f"With the {name} configs the model {what}.")

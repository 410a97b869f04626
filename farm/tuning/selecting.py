"""Chooses the selection that a run leaves, and records the whole model's timing."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

from farm.builds import fingerprints
from farm.builds.builder import Built, LibraryBuilder
from farm.builds.worker import WorkFailed
from farm.errors import FarmError
from farm.host.timeouts import work_of
from farm.ir.config import Config
from farm.ir.program import Program
from farm.measure import comparison
from farm.measure.comparison import Comparison
from farm.measure.device_pool import DevicePool
from farm.measure.runner import Fault
from farm.models.model import Model
from farm.records import Check, ModelTiming, Run, Selection
from farm.store.database import Store

Configs = Mapping[str, Config]
DEFAULT, PREVIOUS, IMPORTED, NEW = "default", "previous", "imported", "new"
# Bytes of weights a second, for planning only.
BUILD_RATE, UPLOAD_RATE = 6e6, 25e6
TRANSFER_LIMIT = 1800.0


class ModelWrong(FarmError):
    """The error of a run that has no right library to leave."""

    def __init__(self, message: str, device: str, problem: str) -> None:
        super().__init__(message)
        self.device, self.problem = device, problem


class SelectionStage:
    """A run's last stage, which builds variants of the model, compares them and stores one.

    A variant is a named set of configs. The default ones must be among them.
    """

    def __init__(
        self,
        model: Model,
        program: Program,
        builder: LibraryBuilder,
        device_pool: DevicePool,
        peak_kernel: Built,
        store: Store,
        run: Run,
    ) -> None:
        self._store, self._run = store, run
        self._fingerprint = functools.cache(fingerprints.of_library)
        self._model, self._program = model, program
        self._builder, self._device_pool, self._peak_kernel = builder, device_pool, peak_kernel
        self._weight_bytes = sum(weight.nbytes for weight in model.weights.values())
        self._configs: dict[str, Configs] = {}
        self._libraries: dict[str, Path] = {}
        self.notices: list[str] = []

    def expected_seconds(self, variants: int, pass_seconds: float) -> float:
        """To build the last entrant and compare them all."""
        build = 1 + 0.1 * len(self._program.kernels) + self._weight_bytes / BUILD_RATE
        least, most = comparison.ROUNDS
        a_round = variants * (pass_seconds + max(pass_seconds, comparison.SAMPLE))
        timing = 2 * a_round + max(least * a_round, min(most * a_round, comparison.DURATION))
        return build + variants * self._weight_bytes / UPLOAD_RATE + timing

    def build(self, configs: Configs) -> Path:
        return self._builder.model(self._program, self._model.identity, configs)

    def add_variant(self, name: str, configs: Configs) -> None:
        """Of two that are equally fast, the one entered first wins."""
        try:
            self._libraries[name], self._configs[name] = self.build(configs), configs
        except WorkFailed as failure:
            self._drop(name, f"does not compile: {failure}")

    def compare(self) -> Comparison:
        timeouts = self._builder.timeouts
        work = sum(kernel.count * work_of(kernel.task) for kernel in self._program.kernels.values())
        pass_timeout = timeouts.for_kernel(1, None, work)
        while True:
            libraries = list(dict.fromkeys(self._libraries.values()))
            job = functools.partial(
                comparison.compare,
                libraries,
                self._model,
                self._peak_kernel,
                timeouts,
                pass_timeout,
            )
            try:
                found = self._device_pool.run(
                    job, TRANSFER_LIMIT + 10 * len(libraries) * pass_timeout
                )
            except Fault as fault:
                assert isinstance(fault.subject, Path)
                self._add_check(fault.subject, fault.device.name, str(fault))
                for name, library in list(self._libraries.items()):
                    if library == fault.subject:
                        self._drop(name, f"{fault} (on {fault.device.name})", fault)
            else:
                for library, result in found.results.items():
                    self._add_check(library, found.device.name, result.problem)
                return found

    def block(self, configs: Configs, wrong: ModelWrong) -> None:
        """Holds a wrong model against these configs too, unless they have a check of their own."""
        with contextlib.suppress(WorkFailed):
            library, run = self.build(configs), self._run
            if not self._store.latest_check(run.model, run.scope, self._fingerprint(library)):
                self._add_check(library, wrong.device, f"with other configs {wrong.problem}")

    def record(
        self,
        found: Comparison,
        previous: Selection | None,
        keep: bool,
    ) -> tuple[ModelTiming, float]:
        """Gives the winner's timing and error. `keep` spares an incumbent that is still right."""
        store, run = self._store, self._run
        results = {name: found.results[path] for name, path in self._libraries.items()}
        for name, result in results.items():
            if not result.is_right:
                self.notices.append(f"With the {name} configs the model {result.problem}.")
        spared = keep and PREVIOUS in results and results[PREVIOUS].is_right
        winner = PREVIOUS if spared else comparison.choose_winner(results)
        if winner is None:
            closest = min(results.values(), key=lambda result: result.error)
            raise ModelWrong(
                f"on {found.device.name}, with any configs, the model {closest.problem}. "
                "That is a fault in farm or in the device, not in the model.",
                found.device.name,
                str(closest.problem),
            )
        best, device = results[winner], found.device
        default_ms = results[DEFAULT].latency_ms
        selection, fingerprint = previous, self._fingerprint(self._libraries[winner])
        if (
            selection is None
            or dict(selection.configs) != self._configs[winner]
            or selection.choices != self._program.choices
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
                choices=self._program.choices,
            )
            store.add_selection(selection)
        timing = ModelTiming(
            run.id,
            selection.id,
            device.name,
            best.samples_ms,
            best.latency_ms,
            default_ms,
            found.peak_kernel_ms,
            device.software,
            device.temperature,
        )
        store.add_model_timing(timing)
        return timing, best.error

    def _add_check(self, library: Path, device: str, problem: str | None) -> None:
        model, scope = self._run.model, self._run.scope
        self._store.add_check(Check(model, scope, self._fingerprint(library), device, problem))

    def _drop(self, name: str, what: str, fault: Fault | None = None) -> None:
        if name == DEFAULT:
            text = f"with its default configs the model {what}. The trials are kept."
            raise ModelWrong(text, fault.device.name, str(fault)) if fault else FarmError(text)
        self._libraries.pop(name, None)
        self.notices.append(f"With the {name} configs the model {what}.")

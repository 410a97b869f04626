"""Turns configs into libraries for one device class, compiling in a pool and linking here."""

import collections
import contextlib
import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from farm import backends
from farm.backends import space
from farm.backends.opencl import peak
from farm.backends.opencl.source import GpuProgram
from farm.backends.opencl.template import GpuTemplate
from farm.backends.signature import Parameter
from farm.builds import compiling, fingerprints, libraries
from farm.builds.pool import BuildPool, LocalPool
from farm.builds.timeouts import Timeouts
from farm.builds.worker import WorkFailed
from farm.errors import FarmError
from farm.host import cores, disk
from farm.host.background import spawn
from farm.ir.config import Config
from farm.ir.program import Kernel, Program
from farm.ir.strides import Array
from farm.ir.target import Target
from farm.link.variant import Part, Variant
from farm.records import ModelIdentity
from farm.runtime import embedded
from farm.settings import Settings
from farm.toolchains import Toolchain, toolchain_for
from farm.verify import cases
from farm.verify.cases import Case

MODEL_TIMEOUT = 1500.0
# A model's build takes several times its weights in memory, so they go one at a time.
_one_model = threading.Lock()


@dataclass(frozen=True)
class Built:
    """A shared library with the function "kernel" or, for a GPU's `program`, the launcher."""

    library: bytes
    arguments: tuple[Parameter, ...]
    build_seconds: float = 0.0
    fingerprint: str | None = None
    program: str | None = None


@dataclass(frozen=True)
class LibraryBuilder:
    """A compiler and linker of kernels and models, for one target and thread count.

    Kernels go to `pool`. Whole models are put together in `local`, near their weights.
    """

    pool: BuildPool
    local: LocalPool
    target: Target
    threads: int
    toolchain: Toolchain
    timeouts: Timeouts
    stop: threading.Event
    parts: dict[str, bytes] = field(default_factory=dict)  # the object code of each so far

    def kernel(self, kernel: Kernel, config: Config) -> Built:
        """Raises WorkFailed if the config doesn't compile."""
        if space.is_for_gpu(config):
            machine = backends.machine_for(self.target, self.threads)
            template = space.checked_template(kernel.task, config, machine)
            assert isinstance(template, GpuTemplate)
            return self._for_gpu(template.program(config), template.parameters(config, kernel))
        return self._build(compiling.kernel, kernel, config, self.target, self.threads)

    def sample(self, kernel: Kernel, seed: int) -> Config:
        arguments = kernel, self.target, self.threads, seed
        return self.pool.call(compiling.sample, *arguments, timeout=self.timeouts.build)

    def peak_kernel(self) -> Built:
        if self.target.gpu:
            return self._for_gpu(peak.program(self.target.gpu.group), peak.PARAMETERS)
        try:
            return self._build(compiling.peak_kernel, self.target, self.threads)
        except WorkFailed as failure:
            raise FarmError(
                f"cannot compile for {self.target.mtriple}, {self.target.mcpu}: {failure}. "
                "Check the device's target in the settings."
            ) from None

    def case(self, kernel: Kernel, config: Config) -> Case:
        task, machine = kernel.task, backends.machine_for(self.target, self.threads)
        packed: Mapping[int, Array] = {}
        if space.template_for(task, config, machine).packings(config):
            arguments = task, config, machine
            packed = self.local.call(
                cases.packed_inputs, *arguments, timeout=self.timeouts.build, at_once=True
            )
        with cores.working(self.stop):
            return cases.make_case(kernel, packed, has_ring=not space.is_for_gpu(config))

    def pass_timeout(self, program: Program) -> float:
        return self.timeouts.for_pass(program, bool(self.target.gpu))

    def model(
        self,
        program: Program,
        identity: ModelIdentity,
        configs: Mapping[str, Config],
        name: str | None = None,
    ) -> Path:
        variant = Variant(program, dict(configs), self.target, self.threads)
        return self.library([variant], identity, name)

    def library(
        self, variants: Sequence[Variant], identity: ModelIdentity, name: str | None = None
    ) -> Path:
        """What is to be model.so or, given a name, libNAME.so."""
        variants = [replace(each, configs=each.all_configs()) for each in variants]

        def build(*arguments: object) -> None:
            compiled = self._compile([p for each in variants for p in each.parts()])
            self.local.call(
                compiling.model, *arguments, compiled, timeout=MODEL_TIMEOUT, retire=True
            )

        with _one_model:
            return libraries.cached_library(variants, identity, self.toolchain, build, name)

    def _compile(self, parts: Sequence[Part]) -> dict[str, bytes]:
        """A run's libraries have most of their kernels in common."""
        waiting = collections.deque({p.name: p for p in parts if p.name not in self.parts}.values())

        def work() -> None:
            with contextlib.suppress(IndexError):
                while part := waiting.popleft():
                    self.parts[part.name] = self.pool.call(
                        compiling.part, part, timeout=self.timeouts.build
                    )

        for worker in [spawn(work) for _ in range(self.pool.width)]:
            worker.result()
        return {part.name: self.parts[part.name] for part in parts}

    def link(self, object_code: bytes) -> bytes:
        with cores.working(self.stop), disk.scratch() as scratch:
            object_file, library = scratch / "kernel.o", scratch / "kernel.so"
            object_file.write_bytes(object_code)
            self.toolchain.link([object_file, *self._candidate_objects], library)
            return library.read_bytes()

    @functools.cached_property
    def _candidate_objects(self) -> list[Path]:
        return embedded.candidate_objects(self.toolchain) if self.threads > 1 else []

    @functools.cached_property
    def _gpu_launcher(self) -> bytes:
        with cores.working(self.stop):
            return embedded.gpu_launcher(self.toolchain)

    def _for_gpu(self, program: GpuProgram, parameters: Sequence[Parameter]) -> Built:
        text = program.text()
        fingerprint = fingerprints.of_kernel(text.encode())
        return Built(self._gpu_launcher, tuple(parameters), 0.0, fingerprint, text)

    def _build(self, function: Any, *arguments: object) -> Built:
        compiled = self.pool.call(
            compiling.timed, function, *arguments, timeout=self.timeouts.build
        )
        (object_code, kernel_arguments), seconds = compiled
        fingerprint = fingerprints.of_kernel(object_code)
        return Built(self.link(object_code), kernel_arguments, seconds, fingerprint)


@dataclass(frozen=True)
class BuilderFactory:
    """What the builders of all device classes share."""

    pool: BuildPool
    local: LocalPool
    settings: Settings
    timeouts: Timeouts

    def builder(
        self, key: str, target: Target, threads: int, stop: threading.Event
    ) -> LibraryBuilder:
        toolchain = toolchain_for(target, self.settings, key)
        return LibraryBuilder(
            self.pool, self.local, target, threads, toolchain, self.timeouts, stop
        )

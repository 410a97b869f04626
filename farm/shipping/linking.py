"""Makes the libraries of one build, and has each cleared for shipping."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from farm.builds.builder import LibraryBuilder
from farm.planning.specs import BuildSpec, Progress, builder_for
from farm.settings import Settings
from farm.shipping import clearance, codes
from farm.shipping.bundle import library_place
from farm.shipping.codes import Code, Library
from farm.store.database import Store
from farm.toolchains.elf import cpu_family


@dataclass(frozen=True)
class Cleared:
    """A library that may be shipped as part of `file`, and the finding for each of its codes."""

    file: str
    library: Library
    path: Path
    findings: Sequence[clearance.Finding]

    @property
    def codes(self) -> list[tuple[Code, clearance.Finding]]:
        return list(zip(self.library.codes, self.findings, strict=True))


@dataclass(frozen=True)
class Linker:
    """Libraries of one ABI share their compiled kernels. Its build workers end with `workers`."""

    store: Store
    settings: Settings
    workers: contextlib.ExitStack
    recheck: bool
    progress: Progress | None
    _builders: dict[str, LibraryBuilder] = field(default_factory=dict)

    def recall(self, by_class: Sequence[Sequence[BuildSpec]]) -> set[str]:
        """The classes whose model.so a device has checked."""
        return {
            shapes[0].device_class.id
            for shapes in by_class
            if clearance.recall(self.store, shapes, self._builder(shapes[0]))
        }

    def plain(self, shapes: Sequence[BuildSpec]) -> Cleared:
        return self._cleared("model.so", [Code(shapes)], None)

    def bundle(self, shapes: Sequence[BuildSpec], name: str) -> Cleared:
        file = library_place(shapes[0].device_class.target, name)
        return self._cleared(file, codes.for_bundle(self.store, shapes), name)

    def aar(self, by_class: Sequence[Sequence[BuildSpec]], name: str) -> list[Cleared]:
        by_abi = itertools.groupby(by_class, lambda shapes: _abi(shapes[0]))
        return [
            self._cleared(f"{name}.aar", codes.for_aar(self.store, list(group)), name)
            for _, group in by_abi
        ]

    def _cleared(self, file: str, held: Sequence[Code], name: str | None) -> Cleared:
        library = Library(held, self._builder(held[0].shapes[0]), name)
        path = library.build()
        if name and self.progress:
            self.progress(f"Checking {file}.")
        findings = clearance.clear(self.store, library, path, self.settings, self.recheck)
        return Cleared(file, library, path, findings)

    def _builder(self, spec: BuildSpec) -> LibraryBuilder:
        if (abi := _abi(spec)) not in self._builders:
            self._builders[abi] = self.workers.enter_context(builder_for(spec, self.settings))
        target, threads = spec.device_class.target, spec.scope.threads
        return replace(self._builders[abi], target=target, threads=threads)


def _abi(spec: BuildSpec) -> str:
    return cpu_family(spec.device_class.target)

"""What the templates that are one tiled product have in common."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

from farm.backends.cpu.product import choices, tiles
from farm.backends.cpu.product.tiles import Problem, Tiling
from farm.backends.cpu.template import CpuTemplate
from farm.ir.config import Config


class TiledTemplate(CpuTemplate):
    knobs: ClassVar[Mapping[str, range]] = tiles.KNOBS

    def problem(self, knobs: Mapping[str, int]) -> Problem:
        """The product, given the values of the template's own knobs."""
        raise NotImplementedError

    def variants(self) -> Iterable[Mapping[str, int]]:
        """The values of the template's own knobs that are worth trying."""
        return [{}]

    def tiling(self, config: Config) -> Tiling:
        return Tiling.of(self.problem(dict(config.knobs)), self.machine, config)

    def choices(self) -> Iterable[Mapping[str, int]]:
        for variant in self.variants():
            for tiling in choices.tilings(self.problem(variant), self.machine):
                yield {**choices.knobs_of(tiling), **variant}

    def accepts(self, config: Config) -> bool:
        return self.tiling(config).is_possible()

    def features(self, config: Config) -> dict[str, float]:
        return choices.features(self.tiling(config))

"""The search spaces of the templates, and one task's configs as points in its space."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from farm.backends import space
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.task import Task

Floats = NDArray[np.floating]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Spaces:
    """The search's questions to the templates. A replay answers them from a recording."""

    default_config: Callable[[Task, Machine], Config] = space.default_config
    configs: Callable[[Task, Machine], list[Config]] = space.configs
    fits: Callable[[Task, Config, Machine], bool] = space.fits
    features: Callable[[Task, Config, Machine], dict[str, float]] = space.features
    flops: Callable[[Task], int] = Task.flops


class ConfigTable:
    """A task's configs as points, in the order of their analytic estimates.

    A knob's coordinate is logarithmic: a block of 64 is as near to 128 as 128 is to 256.
    """

    def __init__(self, configs: Sequence[Config]) -> None:
        self.configs = configs
        self.index = {config: index for index, config in enumerate(configs)}
        self.templates = list(dict.fromkeys(config.template for config in configs))
        self.template = np.array([self.templates.index(config.template) for config in configs])
        self._knobs = sorted({name for config in configs for name, _ in config.knobs})
        self.points = self._place(configs)

    def nearest(self, config: Config, among: NDArray[np.bool_], limit: int) -> Indices:
        """The configs of the same template that are fewest and shortest steps away."""
        if config.template not in self.templates:
            return np.array([], np.intp)
        indices = np.flatnonzero(among & (self.template == self.templates.index(config.template)))
        steps = np.abs(self.points[indices] - self._place([config]))
        distances = (steps + (steps > 0)).sum(axis=1)
        return indices[np.argsort(distances, kind="stable")[:limit]]

    def landmarks(self) -> Indices:
        """For each value of each knob of each template, the best estimated config with it."""
        found = []
        for template in range(len(self.templates)):
            members = np.flatnonzero(self.template == template)
            found.append(members[:1])
            for column in self.points[members].T:
                found.append(members[np.unique(column, return_index=True)[1]])
        return np.unique(np.concatenate(found))

    def _place(self, configs: Sequence[Config]) -> Floats:
        settings = (dict(config.knobs) for config in configs)
        values = [[knobs.get(name, 0) for name in self._knobs] for knobs in settings]
        points: Floats = np.arcsinh(np.array(values, np.float32))
        return points

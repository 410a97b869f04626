"""The templates, and the configs that they offer for a task."""

import math
from functools import lru_cache

from farm.backends import BACKENDS
from farm.backends.template import Template
from farm.ir.config import METASCHEDULE, Config
from farm.ir.task import Task
from farm.lazy import np
from farm.loops.machine import Machine

# A template's name is its own among all the back ends.
TEMPLATES = {
    name: kind for backend in BACKENDS.values() for name, kind in backend.templates.items()
}
KNOBS = {(name, kind.version): dict(kind.knobs) for name, kind in TEMPLATES.items()}

# Configs whose guess is this many times the best guess are not worth a trial.
_HOPELESS = 2.0
_MOST_PER_TEMPLATE = 600


def template_for(task: Task, config: Config, machine: Machine) -> Template:
    return _kind_of(config)(task, machine)


def checked_template(task: Task, config: Config, machine: Machine) -> Template:
    if not fits(task, config, machine):
        raise ValueError(f"the config {config} doesn't suit {task.id}")
    return template_for(task, config, machine)


def default_config(task: Task, machine: Machine) -> Config:
    return _ranked(task, machine)[0]


def configs(task: Task, machine: Machine) -> list[Config]:
    """The default, then the others from the best guess to the worst."""
    return list(_ranked(task, machine))


def problem_with(config: Config) -> str | None:
    """Why this version of farm can't use the config for any task, if so."""
    if config.trace is not None:
        is_trace = (config.template, config.version, config.knobs) == (METASCHEDULE, 1, ())
        return None if is_trace else f"only {METASCHEDULE} 1 has a trace, and it has no knobs"
    known = KNOBS.get((config.template, config.version))
    if known is None:
        return f"the template {config.template} {config.version} is unknown to this farm"
    if {name for name, _ in config.knobs} != set(known):
        return f"the knobs of {config.template} are: {', '.join(known) or 'none'}"
    for name, value in config.knobs:
        if value not in known[name]:
            return f"the knob {name}={value} of {config.template} is out of range"
    return None


def fits(task: Task, config: Config, machine: Machine) -> bool:
    """Whether this version of farm can build the config for the task."""
    if problem_with(config):
        return False
    kind = _kind_of(config)
    is_for_it = kind.name in BACKENDS[machine.backend].templates and task.op in kind.ops
    return is_for_it and kind(task, machine).accepts(config)


def packed_bytes(task: Task, config: Config, machine: Machine) -> float:
    """Of the weights, as the config wants them. Infinite if it doesn't fit."""
    if not fits(task, config, machine):
        return math.inf
    packings = template_for(task, config, machine).packings(config).values()
    return sum(packing.size * np.dtype(packing.dtype).itemsize for packing in packings)


def features(task: Task, config: Config, machine: Machine) -> dict[str, float]:
    """What the cost model sees. "estimate" is an analytic guess, in cycles."""
    return {**dict(config.knobs), **template_for(task, config, machine).features(config)}


def _kind_of(config: Config) -> type[Template]:
    return TEMPLATES["default" if config.template == METASCHEDULE else config.template]


@lru_cache(maxsize=256)
def _ranked(task: Task, machine: Machine) -> tuple[Config, ...]:
    guesses: list[tuple[float, Config]] = []
    for kind in BACKENDS[machine.backend].templates.values():
        if task.op not in kind.ops:
            continue
        template = kind(task, machine)
        own = [Config.of(kind.name, kind.version, **knobs) for knobs in template.choices()]
        ranked = sorted(
            ((template.features(config)["estimate"], config) for config in own),
            key=lambda guess: guess[0],
        )
        guesses += [g for g in ranked[:_MOST_PER_TEMPLATE] if g[0] <= _HOPELESS * ranked[0][0]]
    order = [config for _, config in sorted(guesses, key=lambda guess: guess[0])]
    default = next(c for c in order if template_for(task, c, machine).is_precise(c))
    return tuple(dict.fromkeys([default, *order]))

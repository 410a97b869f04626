"""The templates, and the configs that they offer for a task."""

from collections.abc import Mapping
from functools import lru_cache

from farm.kernels import (
    conv,
    copies,
    deconv,
    matmul,
    reductions,
    resize,
    strassen,
    window,
    winograd,
)
from farm.kernels.config import METASCHEDULE, Config
from farm.kernels.machine import Machine
from farm.kernels.task import Task
from farm.kernels.template import Template


class Imported(Template):
    """The default schedule of an operator that TVM's importer lowers."""

    name = "default"
    ops = ("onnx",)


TEMPLATES: Mapping[str, type[Template]] = {
    template.name: template
    for template in (
        conv.Direct,
        winograd.Winograd,
        strassen.Strassen,
        deconv.Transposed,
        matmul.Matmul,
        window.Depthwise,
        window.MaxPool,
        window.AveragePool,
        reductions.Reduce,
        reductions.Softmax,
        reductions.LayerNorm,
        copies.Elementwise,
        copies.Concat,
        copies.Gather,
        resize.Resize,
        Imported,
    )
}
KNOBS = {(name, kind.version): dict(kind.knobs) for name, kind in TEMPLATES.items()}

# Configs whose guess is this many times the best guess are not worth a trial.
_HOPELESS = 2.0
_MOST_PER_TEMPLATE = 600


def template_for(task: Task, config: Config, machine: Machine) -> Template:
    name = Imported.name if config.template == METASCHEDULE else config.template
    return TEMPLATES[name](task, machine)


def default_config(task: Task, machine: Machine) -> Config:
    return _ranked(task, machine)[0]


def configs(task: Task, machine: Machine) -> list[Config]:
    """The default, then the others from the best guess to the worst."""
    return list(_ranked(task, machine))


def fits(task: Task, config: Config, machine: Machine) -> bool:
    """Whether this version of farm can build the config."""
    if config.template == METASCHEDULE:
        return task.op in Imported.ops and config.trace is not None
    allowed = KNOBS.get((config.template, config.version))
    return (
        allowed is not None
        and task.op in TEMPLATES[config.template].ops
        and set(allowed) == set(dict(config.knobs))
        and all(value in allowed[name] for name, value in config.knobs)
        and template_for(task, config, machine).accepts(config)
    )


def features(task: Task, config: Config, machine: Machine) -> dict[str, float]:
    """What the cost model sees. "estimate" is an analytic guess, in cycles."""
    return {**dict(config.knobs), **template_for(task, config, machine).features(config)}


@lru_cache(maxsize=256)
def _ranked(task: Task, machine: Machine) -> tuple[Config, ...]:
    guesses: list[tuple[float, Config]] = []
    for kind in TEMPLATES.values():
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

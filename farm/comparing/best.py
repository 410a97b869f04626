"""What `farm build --best` compiles: for each class, the best of farm's ways in its comparison."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from farm.errors import InputError
from farm.ir.target import DEFAULT_BACKEND, DeviceClass
from farm.planning import loading
from farm.planning.classes import known_class
from farm.planning.options import DEFAULTS, ModelOptions
from farm.planning.shapes import each_shape
from farm.planning.specs import BuildSpec
from farm.records import ModelIdentity
from farm.records.ways import FARM, Way, WayComparison, WayTiming
from farm.report import ways, words
from farm.settings import Settings
from farm.sources.locating import ModelSource
from farm.store.database import Store

_CHOSEN = ("precision", "backend", "calibrate", "tolerance", "keep_float")


def refuse_choices(options: ModelOptions, **others: object) -> None:
    given = [name for name in _CHOSEN if dict(options)[name] != dict(DEFAULTS)[name]]
    if given := given + [name for name, value in others.items() if value]:
        flag = given[0].replace("_", "-")
        raise InputError(f"--best builds what `farm compare` chose. Leave out --{flag}.")


def best_specs(
    settings: Settings,
    store: Store,
    source: ModelSource,
    options: ModelOptions,
    key: str,
    classes: Sequence[DeviceClass],
) -> list[list[BuildSpec]]:
    """As `loading.make_specs`, for classes of CPU. The first shape that was compared decides."""
    identities = [loading.load(source, one).identity for one in each_shape(options)]
    found = {each.id: _comparison(store, identities, key, each) for each in classes}
    # Classes with the same way share one copy of the model.
    alike: dict[tuple[Way, float | None], list[str]] = defaultdict(list)
    for class_id, (_, best) in found.items():
        alike[best.way, best.tolerance].append(class_id)
    specs = {}
    for (way, tolerance), ids in alike.items():
        own = options.copy()
        own["max_size_mb"] = None  # Here it only holds the result, and changes no precision.
        if way.allowed_precision != "float32":
            own["precision"], own["tolerance"] = way.allowed_precision, tolerance
        built_for = [
            each
            if way.backend == DEFAULT_BACKEND
            else known_class(settings, store, key, each.id, way.backend)[1]
            for each in classes
            if each.id in ids
        ]
        made = loading.make_specs(store, source, own, key, built_for, way.threads)
        for class_id, shapes in zip(ids, made, strict=True):
            said = _notices(*found[class_id])
            specs[class_id] = [replace(s, notices=(*said, *s.notices)) for s in shapes]
    return [specs[each.id] for each in classes]


def _comparison(
    store: Store, identities: Sequence[ModelIdentity], key: str, known: DeviceClass
) -> tuple[WayComparison, WayTiming]:
    for identity in identities:
        if (found := store.comparison(identity, known.id)) and (best := found.best(FARM)):
            return found, best
    raise InputError(
        f"No comparison has a way to build {identities[0].name} for {known.id} with these weights "
        f"and shapes. Run `farm compare` with --key {key} first."
    )


def _notices(found: WayComparison, built: WayTiming) -> list[str]:
    said = [f"The best of farm's ways is {ways.label(built.way, built.precision)}."]
    if (best := found.best()) and best is not built:
        command = ways.command(best)
        said.append(
            f"The comparison recommends {ways.label(best.way, best.precision)}, which took "
            f"{words.figure(best.latency_ms)} ms against {words.figure(built.latency_ms)} ms."
            + (f" `{command}` writes its file." if command else "")
        )
    return said

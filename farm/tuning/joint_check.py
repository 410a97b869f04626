"""Shapes are tuned one at a time. This checks the library that holds them all."""

from pathlib import Path

from farm.coordinator.client import connect
from farm.measure import leases
from farm.planning import checking, loading, specs
from farm.planning.classes import known_class
from farm.planning.options import ModelOptions
from farm.rpc.vm import RemoteModel
from farm.settings import load_settings
from farm.sources.locating import ModelSource
from farm.store.database import open_store


def check_shapes_together(
    model: ModelSource,
    options: ModelOptions,
    key: str,
    class_id: str,
    threads: int | None,
    config: Path | None,
    priority: int,
) -> None:
    """Stores what a device finds, for `build` to go by. Raises FarmError if it is wrong."""
    with connect(load_settings(config), [key]) as farm:
        settings = farm.settings
        with specs.off_device_cores(settings), open_store() as store:
            _, chosen = known_class(settings, store, key, class_id, options["backend"])
            (shapes,) = loading.make_specs(store, model, options, key, [chosen], threads)
            with specs.builder_for(shapes[0], settings) as builder:
                library = specs.build_together(shapes, builder)
        with (
            leases.lease(farm, key, class_id, shapes[0].scope.threads, priority=priority) as held,
            checking.device_errors(held.device.name),
        ):
            remote = RemoteModel(held.session, library)
            for spec in shapes:
                checking.verify(remote, library, spec, held.device.name)

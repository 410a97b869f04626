"""From a command's options to the contender that it runs, on any processor."""

from farm.coordinator.client import Farm
from farm.frontend.model import Model
from farm.ir.target import DEFAULT_BACKEND, DeviceClass
from farm.measure.race import Contender
from farm.planning import contenders, loading, npus, specs
from farm.planning.classes import attached_class
from farm.planning.options import NPUS, ModelOptions
from farm.planning.precision_options import mixer_for
from farm.precision.mixing import Mixer
from farm.sources.locating import ModelSource
from farm.store.database import open_store


def load(
    source: ModelSource, options: ModelOptions, has_image: bool = False
) -> tuple[Model, Mixer | None]:
    """It finds mistakes before a device is needed. farm's compiler has no part in an NPU's file."""
    model = loading.load(source, options, has_image)
    if options["backend"] in NPUS:
        return model, None
    mixer = mixer_for(model, options)
    loading.check_import(model)
    return model, mixer


def class_backend(backend: str) -> str:
    """An NPU has no class of its own, and goes by its CPU's."""
    return DEFAULT_BACKEND if backend in NPUS else backend


def contender_for(
    farm: Farm,
    source: ModelSource,
    model: Model,
    mixer: Mixer | None,
    options: ModelOptions,
    key: str,
    class_id: str | None,
    threads: int | None,
    untuned: bool = False,
) -> tuple[DeviceClass, Contender]:
    """The best that is known for the options' back end, built and ready to be loaded."""
    settings, backend = farm.settings, options["backend"]
    with open_store() as store:
        chosen = attached_class(farm, store, key, class_id, class_backend(backend))
        with specs.off_device_cores(settings):
            if backend in NPUS:
                return chosen, npus.contender(
                    settings, source, model, options, key, chosen, threads
                )
            spec = specs.make_spec(store, model, key, chosen, threads, mixer, untuned)
    with specs.off_device_cores(settings), specs.builder_for(spec, settings) as builder:
        return chosen, contenders.of_library(spec, spec.build(builder))

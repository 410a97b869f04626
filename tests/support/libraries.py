"""Libraries with default configs, straight from the compiler."""

from farm.backends import machine_for
from farm.devices.local import local_class
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.link.library import build_library
from farm.link.variant import Variant
from farm.settings import Settings
from farm.toolchains import toolchain_for


def build_program(program, path, target=None, threads=1):
    target = target or local_class().target
    variants = [Variant(program, {}, target, threads)]
    build_library(variants, toolchain_for(target, Settings()), path.absolute())
    return path


def build_at_shapes(source, shapes, target, path, name, threads=2):
    """Returns the model at each of `shapes`."""
    models, machine = (
        [load_model(str(source), each) for each in shapes],
        machine_for(target, threads),
    )
    variants = [Variant(lower(model, machine), {}, target, threads) for model in models]
    build_library(variants, toolchain_for(target, Settings()), path.absolute(), name)
    return models

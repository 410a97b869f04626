from dataclasses import replace

import pytest

from benchmarks.inner_loops import layer
from farm.backends import space
from farm.ir.config import Config
from farm.ir.machine import AVX2, AVX512, NEON
from farm.ir.task import Operand
from tests.support.kernels import kernel_error, task_of


def tiles(machine):
    return {(c["rows"], c["vectors"] * machine.lanes) for c in space.configs(layer(1, 1), machine)}


def test_tiles_follow_the_vector_unit():
    assert {(6, 16), (4, 24)} <= tiles(AVX2)
    assert (6, 64) in tiles(AVX512) - tiles(AVX2)
    assert {(5, 16), (7, 12)} <= tiles(NEON)


def test_winograd_competes_with_the_direct_form_but_large_patches_are_never_the_default():
    configs = space.configs(layer(3, 1), AVX2)
    assert {config.template for config in configs} == {"conv", "winograd"}
    assert {c["size"] for c in configs if c.template == "winograd"} >= {4, 5, 6}
    assert configs[0] == space.default_config(layer(3, 1), AVX2)
    assert configs[0]["size"] == 4


@pytest.mark.parametrize(
    "change", [{"rows": 0}, {"rows": 1000}, {"chunks": 5}, {"colour": 1}, {"version": 2}]
)
def test_a_config_that_cannot_be_built_does_not_fit(change):
    task = layer(1, 1)
    good = {"version": 1, **dict(space.default_config(task, AVX2).knobs)}
    assert space.fits(task, Config.of("conv", **good), AVX2)
    assert not space.fits(task, Config.of("conv", **{**good, **change}), AVX2)


def test_winograd_does_not_fit_a_strided_layer():
    assert not space.fits(layer(3, 2), space.default_config(layer(3, 1), AVX2), AVX2)


@pytest.mark.parametrize("size", [10, 14, 20])
def test_the_default_cuts_a_reduction_whose_weights_overflow_l2(size):
    assert space.default_config(layer(3, 2, channels=512, size=size), AVX512)["chunks"] > 1


def test_a_short_task_may_use_fewer_threads_and_a_long_one_uses_all():
    def counts(size):
        task = task_of("elementwise", (Operand.dense((size, 64)),), (size, 64))
        offered = space.configs(task, eight := replace(AVX2, threads=8))
        assert all(kernel_error(task, config, eight) == 0 for config in offered)
        return [dict(config.knobs).get("threads", 8) for config in offered]

    assert (counts(5), counts(1000), counts(50_000)) == ([1, 8, 4], [8, 4, 1], [8])

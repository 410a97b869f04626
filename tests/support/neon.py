"""Tasks and configs for what products do only on NEON. Each case yields some for a machine."""

from dataclasses import replace

from farm.backends import space
from farm.ir.config import Config
from farm.ir.task import Operand, Task
from farm.operators.conv import Conv
from tests.support import tasks


def layer(dtype, channels, window, stride, size=7, filters=12):
    """Padded, so that only its stride shrinks it."""
    image = Operand.dense((1, size, size, channels), dtype)
    weights = Operand.dense((filters, channels, window, window), dtype.lstrip("u"), constant=True)
    output = (-(-size // stride),) * 2
    conv = Conv(output, (stride, stride), (1, 1), (window // 2, window // 2), 1)
    conv = replace(conv, guarded=int(dtype == "float16"))
    return Task(conv, (image, weights), (1, *output, filters))


def config_with(task, machine, template, **knobs):
    tile = {"rows": 5, "vectors": 4, "blocks": 1, "chunks": 1, "unroll": 4, "prefetch": 1}
    config = Config.of(template, 1, **{**tile, **knobs})
    assert space.fits(task, config, machine)
    return config


def _retyped(draw, task, dtype):
    if dtype == "float32":
        return task
    inputs = tuple(replace(each, dtype=dtype) for each in task.inputs)
    conv = replace(task.operator, guarded=1)
    return Task(conv, inputs, task.shape, tasks.narrow_epilogue(draw, task.shape, dtype))


def unguarded(task):
    """As in a file's own float16."""
    return replace(task, operator=replace(task.operator, guarded=0))


def runs(draw, machine):
    """Float16 sums in one run, in runs of taps, in uneven parts of a tap, and in very many."""
    for window, channels in (1, 5), (1, 67), (1, 516), (5, 3), (3, 24), (3, 70), (3, 300):
        task = layer("float16", channels, window, 3)
        yield task, tasks.any_config(draw, "conv", task, machine)
    task = unguarded(layer("float16", 70, 3, 3))
    yield task, tasks.any_config(draw, "conv", task, machine)


def patches(draw, machine):
    """Winograd's sizes that are transformed in registers, with either stride."""
    for dtype in ("float32", "float16"):
        for stride, size in (1, 2), (2, 2), (2, 3):
            channels, geometry = tasks.pair(draw, 8, 13, 70), {"dilations": (1,)}
            task = tasks.convolution(
                draw, "conv", (3, 3), *channels, 1, steps=(stride,), **geometry
            )
            task = tasks.in_windows(draw, _retyped(draw, task, dtype))
            yield task, config_with(task, machine, "winograd", size=size, passes=draw.randint(1, 3))


def edges(draw, machine):
    """Winograd's patches reach past the image, far enough for products to be skipped."""
    for dtype, stride, size in ("float16", 1, 2), ("float16", 2, 3), ("float32", 1, 4):
        task = layer(dtype, 9, 3, stride, size=draw.choice((size + 1, 2 * size + 1)) * stride)
        config = config_with(task, machine, "winograd", size=size, passes=1, vectors=1)
        assert len(space.template_for(task, config, machine).parts(config)) == 4
        yield task, config


def tall(draw, machine):
    """First layers with tall windows, one of them wide enough to be cut into pieces."""
    for dtype in ("float32", "float16") if "fullfp16" in machine.features else ("float32",):
        window, steps = draw.choice([((7, 7), (2,)), ((5, 3), (1,)), ((8, 2), (2,))])
        counts = draw.randint(1, 3), draw.choice(tasks.CHANNELS)
        task = tasks.convolution(
            draw, "conv", window, *counts, 1, layouts=True, steps=steps, dilations=(1,)
        )
        task = tasks.in_windows(draw, _retyped(draw, task, dtype))
        yield task, tasks.any_config(draw, "tall_winograd", task, machine)
    task = layer("float32", 4, 7, 1, size=67, filters=5)
    yield task, tasks.any_config(draw, "tall_winograd", task, machine)


def lines(draw, machine):
    """Tiles within a row of the image, of a staged input and of one that is read in place."""
    for dtype in ("float32", "uint8"):
        for window, staged in (3, 1), (1, 0):
            task = layer(dtype, 24, window, 2, size=12)
            if dtype == "uint8":
                task = replace(task, inputs=(*task.inputs, Operand.dense((1,), dtype)))
                staged |= not {"dotprod", "i8mm"} & set(machine.features)
            yield task, config_with(task, machine, "conv", rows=3, staged=staged)


CASES = {"runs": runs, "patches": patches, "edges": edges, "tall": tall, "lines": lines}

"""Every template against NumPy, over random shapes, layouts, tails, machines and configs."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.backends import space
from farm.compiler.accuracy import KERNEL_LIMIT
from farm.ir import strides
from farm.ir.config import Config
from farm.ir.task import Operand, Step, Tail, Task
from farm.loops.emitter import Emitter
from farm.loops.machine import AVX2, AVX512, NARROW, NEON
from farm.operators.conv import Conv
from tests.support.kernels import kernel_error, task_of

CHANNELS = (1, 2, 3, 5, 8, 13, 16, 24, 33, 64, 70)


def view(draw, shape, rows_contiguous=False):
    """The shape in a random memory order, cut out of something larger."""
    order = draw.sample(range(len(shape)), len(shape))
    if rows_contiguous:
        order.sort(key=lambda axis: axis == len(shape) - 1)
    whole = Operand.dense(tuple(shape[axis] + draw.choice((0, 0, 1)) for axis in order))
    restored = strides.permute(whole, [order.index(axis) for axis in range(len(shape))])
    last = sum((n - 1) * s for n, s in zip(shape, restored.strides, strict=True))
    return replace(restored, shape=shape, offset=draw.choice((0, whole.size - 1 - last)))


def tail(draw, shape):
    bias = strides.broadcast(Operand.dense(shape[-1:], constant=True), shape)
    biased = Step("add", ("x", "e0"))
    return draw.choice(
        [
            Tail(),
            Tail((bias,), (biased, Step("max", (-1.0, "s0"))), ("s1",)),
            Tail((view(draw, shape), bias), (biased, Step("prelu", ("s0", "e1"))), ("s0", "s1")),
            Tail((bias,), (biased, Step("sigmoid", ("s0",)), Step("mul", ("s0", "s1"))), ("s2",)),
        ]
    )


def task(draw, op, inputs, shape, **attributes):
    return task_of(op, inputs, shape, tail(draw, shape), **attributes)


def pair(draw, *choices):
    return draw.choice(choices), draw.choice(choices)


def sliding(draw, window, steps=(1, 2, 3), dilations=(1, 1, 2)):
    """An input size, an output size and the attributes that join them."""
    step, dilation = pair(draw, *steps), pair(draw, *dilations)
    reach = [(w - 1) * d + 1 for w, d in zip(window, dilation, strict=True)]
    pads = tuple(draw.randrange(w) for w in (*window, *window))
    size = tuple(r + draw.randrange(15) for r in reach)
    output = [(size[a] + pads[a] + pads[a + 2] - reach[a]) // step[a] + 1 for a in (0, 1)]
    return size, output, {"strides": step, "dilations": dilation, "pads": pads}


def convolution(draw, op, window, channels, filters, groups, layouts=False, **geometry):
    size, output, attributes = sliding(draw, window, **geometry)
    batches = draw.choice((1, 1, 2))
    image = view(draw, (batches, *size, channels * groups), rows_contiguous=not layouts)
    weights = Operand.dense((filters * groups, channels, *window), constant=True)
    attributes.update(pads=attributes["pads"][:2], **({"groups": groups} if op == "conv" else {}))
    return task(draw, op, [image, weights], (batches, *output, filters * groups), **attributes)


def conv(draw):
    window = draw.choice([(1, 1), pair(draw, 1, 2, 3, 5)])
    groups = draw.choice((1, 1, 3))
    return convolution(draw, "conv", window, *pair(draw, *CHANNELS), groups, draw.random() < 0.3)


def winograd(draw):
    channels = pair(draw, *CHANNELS[4:])
    return convolution(draw, "conv", (3, 3), *channels, 1, steps=(1,), dilations=(1,))


def strassen(draw):
    """Large enough to be offered."""
    window = draw.choice([(1, 1), (1, 1), (2, 3)])
    channels, filters = draw.choice((128, 134, 256, 260)), draw.choice((64, 70, 128, 148))
    while True:
        chosen = convolution(draw, "conv", window, channels, filters, 1)
        if any(config.template == "strassen" for config in space.configs(chosen, AVX2)):
            return chosen


def depthwise(draw):
    return convolution(draw, "depthwise", pair(draw, 1, 3, 5), 1, 1, draw.choice(CHANNELS))


def deconv(draw):
    groups, (channels, filters) = draw.choice((1, 2)), pair(draw, *CHANNELS)
    window, step, size = pair(draw, 1, 2, 3, 4), pair(draw, 1, 2, 3), pair(draw, 4, 5, 9)
    pads = tuple(draw.randrange(w) for w in window)
    output = [(size[a] - 1) * step[a] + window[a] - pads[a] - draw.randint(-1, 1) for a in (0, 1)]
    image = view(draw, (2, *size, channels * groups), rows_contiguous=True)
    weights = Operand.dense((channels * groups, filters, *window), constant=True)
    shape = (2, *output, filters * groups)
    return task(draw, "deconv", [image, weights], shape, groups=groups, strides=step, pads=pads)


def matmul(draw):
    rows, (depth, columns) = draw.choice((1, 7, 49, 128, 1001)), pair(draw, *CHANNELS)
    batches = draw.choice([(), (3,), (2, 2)]) if rows < 1000 else ()
    weights = Operand.dense((depth, columns), constant=True)
    right = draw.choice([weights, view(draw, (*batches, depth, columns))])
    left = view(draw, (*batches, rows, depth))
    return task(draw, "matmul", [left, right], (*batches, rows, columns))


def pool(draw, op, **attributes):
    window, channels = pair(draw, 1, 2, 3), draw.choice(CHANNELS)
    size, output, geometry = sliding(draw, window)
    if draw.random() < 0.5:  # as with ceil_mode: the last windows reach past the padding
        geometry["pads"] = (*geometry["pads"][:2], 0, 0)
    image = view(draw, (1, *size, channels), rows_contiguous=True)
    return task(draw, op, [image], (1, *output, channels), window=window, **geometry, **attributes)


def any_shape(draw):
    return (*(draw.randint(1, 5) for _ in range(draw.randrange(3))), draw.choice((*CHANNELS, 600)))


def row_wise(draw, op, **attributes):
    shape = any_shape(draw)
    source = view(draw, shape, rows_contiguous=op != "elementwise")
    return task(draw, op, [source], shape, **attributes)


def reduce(draw):
    outer, count, inner = draw.randint(1, 4), *pair(draw, 1, 1, *CHANNELS)
    source = view(draw, (outer, count, inner))
    return task(draw, draw.choice(("sum", "max")), [source], (outer, inner))


def concat(draw):
    shape = any_shape(draw)
    axis = draw.randrange(len(shape))
    sizes = [draw.choice(CHANNELS[:7]) for _ in range(draw.randint(2, 3))]
    *parts, whole = [(*shape[:axis], n, *shape[axis + 1 :]) for n in (*sizes, sum(sizes))]
    return task(draw, "concat", [view(draw, part) for part in parts], whole, axis=axis)


def gather(draw):
    outer, count, inner = draw.randint(1, 3), *pair(draw, *CHANNELS)
    indices = Operand.dense((count,), draw.choice(("int32", "int64")))
    return task(draw, "gather", [view(draw, (outer, 9, inner)), indices], (outer, count, inner))


def resize(draw):
    output, channels = pair(draw, 1, 4, 7), draw.choice(CHANNELS)
    image = view(draw, (2, *pair(draw, 1, 5), channels), rows_contiguous=True)
    tables = [
        Operand.dense(shape, dtype, constant=True)
        for shape in zip(output, pair(draw, 1, 2, 6), strict=True)
        for dtype in ("int32", "float32")
    ]
    return task(draw, "resize", [image, *tables], (2, *output, channels))


TASKS = {
    "conv": conv,
    "winograd": winograd,
    "strassen": strassen,
    "deconv": deconv,
    "matmul": matmul,
    "depthwise": depthwise,
    "max_pool": lambda draw: pool(draw, "max_pool"),
    "average_pool": lambda draw: pool(draw, "average_pool", counts_padding=draw.randrange(2)),
    "reduce": reduce,
    "softmax": lambda draw: row_wise(draw, "softmax"),
    "layer_norm": lambda draw: row_wise(draw, "layer_norm", epsilon=1e-2),
    "elementwise": lambda draw: row_wise(draw, "elementwise"),
    "concat": concat,
    "gather": gather,
    "resize": resize,
}


def any_config(draw, name, chosen, machine):
    """One that the search would try, or that with knobs as an imported record might have them."""
    offered = draw.choice([c for c in space.configs(chosen, machine) if c.template == name])
    knobs = {
        knob: draw.choice(allowed[:5]) if draw.random() < 0.3 else offered[knob]
        for knob, allowed in space.KNOBS[name, offered.version].items()
    }
    odd = Config.of(name, offered.version, **knobs)
    return odd if space.fits(chosen, odd, machine) else offered


def test_every_template_is_tested():
    assert set(TASKS) == set(space.TEMPLATES) - {"default"}


@pytest.mark.parametrize("name", TASKS)
def test_agrees_with_numpy(name):
    @settings(max_examples=24 if "rows" in space.TEMPLATES[name].knobs else 10)
    @given(st.integers(0, 2**32))
    def check(seed):
        draw = random.Random(seed)
        machine = replace(draw.choice((AVX2, AVX512, NEON, NARROW)), threads=draw.randint(1, 3))
        chosen = TASKS[name](draw)
        config = any_config(draw, name, chosen, machine)
        assert kernel_error(chosen, config, machine) < KERNEL_LIMIT, (chosen, config, machine)

    check()


@pytest.mark.parametrize("name", ["conv", "winograd", "strassen", "deconv", "matmul"])
def test_prefetches_stay_inside_their_buffers(name, monkeypatch):
    prefetched = []

    def check_instead(e, pointer):
        prefetched.append(pointer)
        e.require(e.within((pointer.offset, int(pointer.buffer.shape[0]))), "a stray prefetch")

    monkeypatch.setattr(Emitter, "prefetch", check_instead)
    monkeypatch.setattr("farm.backends.cpu.finisher._LEAST_WORTH_PREFETCHING", 0)
    for seed in range(4):
        draw = random.Random(seed)
        chosen = TASKS[name](draw)
        offered = [c for c in space.configs(chosen, AVX2) if c.template == name and c["prefetch"]]
        assert kernel_error(chosen, draw.choice(offered), AVX2) < KERNEL_LIMIT
    assert prefetched


@pytest.mark.parametrize("op", ["erf", "tanh", "sigmoid"])
@pytest.mark.parametrize("scale", [1e-4, 1.0, 5.0, 1e4])
def test_elementary_functions_hold_at_every_scale(op, scale):
    steps = (Step("mul", ("x", scale)), Step(op, ("s0",)))
    curve = task_of(
        "elementwise", (Operand.dense((4099,)),), (4099,), tail=Tail((), steps, ("s1",))
    )
    assert kernel_error(curve, space.default_config(curve, AVX2), AVX2) < 5e-7


@pytest.mark.parametrize("size", space.KNOBS["winograd", 1]["size"])
def test_winograd_stays_within_the_limit_over_many_channels(size):
    image, weights = Operand.dense((1, 12, 12, 512)), Operand.dense((32, 512, 3, 3), constant=True)
    deep = Task(Conv((12, 12), (1, 1), (1, 1), (1, 1), 1), (image, weights), (1, 12, 12, 32))
    knobs = {"rows": 4, "vectors": 2, "blocks": 1, "chunks": 1, "unroll": 2, "prefetch": 1}
    config = Config.of("winograd", 1, size=size, passes=1, **knobs)
    precise = space.template_for(deep, config, AVX2).is_precise(config)
    assert 0 < kernel_error(deep, config, AVX2) < KERNEL_LIMIT / (5 if precise else 1)

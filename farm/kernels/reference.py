"""What each task computes, in plain NumPy and double precision. Kernels are checked against it."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from farm.kernels.strides import Array, window
from farm.kernels.task import Task


def evaluate(task: Task, buffers: Sequence[Array]) -> list[Array]:
    """The flat outputs, from the flat buffers of the inputs and then the tail's operands."""
    operands = (*task.inputs, *task.tail.operands)
    arrays = [window(buffer, operand) for buffer, operand in zip(buffers, operands, strict=True)]
    if task.op != "gather":  # which reads little of a large table
        arrays = [a.astype(np.float64) if a.dtype == np.float32 else a for a in arrays]
    count = len(task.inputs)
    values = {f"e{number}": array for number, array in enumerate(arrays[count:])}
    with np.errstate(all="ignore"):
        values["x"] = _OPERATORS[task.op](task, *arrays[:count]).reshape(task.shape)
        for number, step in enumerate(task.tail.steps):
            arguments = [values[a] if isinstance(a, str) else a for a in step.arguments]
            values[f"s{number}"] = _STEPS[step.op](*arguments)
        return [values[name].astype(np.float32, order="C").ravel() for name in task.tail.outputs]


def _taps(
    task: Task, image: Array, size: Sequence[int], fill: float
) -> Iterator[tuple[int, int, Array]]:
    """For each tap of a sliding window, the input that it sees at every output pixel."""
    strides, dilations, pads = task["strides"], task["dilations"], task["pads"]
    spans = [(task.shape[1 + axis] - 1) * strides[axis] + 1 for axis in range(2)]
    after = [
        max(
            0, spans[axis] + (size[axis] - 1) * dilations[axis] - pads[axis] - image.shape[1 + axis]
        )
        for axis in range(2)
    ]
    margins = [(0, 0), (pads[0], after[0]), (pads[1], after[1]), (0, 0)]
    padded = np.pad(image, margins, constant_values=fill)
    for i, j in itertools.product(*map(range, size)):
        shifted = padded[:, i * dilations[0] :, j * dilations[1] :]
        yield i, j, shifted[:, : spans[0] : strides[0], : spans[1] : strides[1]]


def _grouped_product(pixels: Array, matrices: Array) -> Array:
    """(..., groups * depth) times (groups, depth, columns)."""
    groups, depth, _ = matrices.shape
    left = np.ascontiguousarray(pixels.reshape(-1, groups, depth).transpose(1, 0, 2))
    result: Array = (left @ np.ascontiguousarray(matrices)).transpose(1, 0, 2)
    return result.reshape(*pixels.shape[:-1], -1)


def _conv(task: Task, image: Array, weights: Array) -> Array:
    grouped = weights.reshape(task["groups"], -1, *weights.shape[1:])
    total = np.zeros(task.shape)
    for i, j, seen in _taps(task, image, weights.shape[2:], 0):
        total += _grouped_product(seen, grouped[..., i, j].transpose(0, 2, 1))
    return total


def _depthwise(task: Task, image: Array, weights: Array) -> Array:
    total = np.zeros(task.shape)
    for i, j, seen in _taps(task, image, weights.shape[2:], 0):
        total += seen * weights[:, 0, i, j]
    return total


def _deconv(task: Task, image: Array, weights: Array) -> Array:
    (down, across), (top, edge) = task["strides"], task["pads"]
    batches, height, width, filters = task.shape
    spans = image.shape[1] * down, image.shape[2] * across
    room = [
        max(spans[a] + weights.shape[2 + a], task.shape[1 + a] + task["pads"][a]) for a in (0, 1)
    ]
    total = np.zeros((batches, *room, filters))
    grouped = weights.reshape(task["groups"], -1, *weights.shape[1:])
    taps = map(range, (0, 0), weights.shape[2:], task.get("dilations", (1, 1)))
    for i, j in itertools.product(*taps):
        spread = total[:, i : i + spans[0] : down, j : j + spans[1] : across]
        spread += _grouped_product(image, grouped[..., i, j])
    return total[:, top : top + height, edge : edge + width]


def _max_pool(task: Task, image: Array) -> Array:
    top = np.full(task.shape, -np.inf)
    for _, _, seen in _taps(task, image, task["window"], -np.inf):
        np.maximum(top, seen, out=top)
    return top


def _average_pool(task: Task, image: Array) -> Array:
    counts = []
    for axis in range(2):
        starts = np.arange(task.shape[1 + axis]) * task["strides"][axis] - task["pads"][axis]
        places = starts[:, None] + np.arange(task["window"][axis]) * task["dilations"][axis]
        # With ceil_mode a window can reach past the padding, and that part never counts.
        before, after = task["pads"][axis::2] if task["counts_padding"] else (0, 0)
        counts.append(((places >= -before) & (places < image.shape[1 + axis] + after)).sum(1))
    total = sum(seen for _, _, seen in _taps(task, image, task["window"], 0))
    return np.asarray(total / np.maximum(np.outer(*counts), 1)[..., None])


def _softmax(task: Task, x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def _layer_norm(task: Task, x: Array) -> Array:
    spread = np.sqrt(x.var(-1, keepdims=True) + task["epsilon"])
    return np.asarray((x - x.mean(-1, keepdims=True)) / spread)


def _resize(task: Task, image: Array, *tables: Array) -> Array:
    rows, row_weights, columns, column_weights = tables
    tall = np.einsum("nytwc,yt->nywc", image[:, rows], row_weights)
    return np.asarray(np.einsum("nyxtc,xt->nyxc", tall[:, :, columns], column_weights))


def _prelu(x: Array, slope: Array | float) -> Array:
    is_abs = isinstance(slope, float) and slope == -1
    return np.abs(x) if is_abs else np.where(x < 0, x * slope, x)


def _erf(x: Array) -> Array:
    from scipy.special import erf  # slow to import, and few models need it

    return np.asarray(erf(x))


_OPERATORS: dict[str, Callable[..., Array]] = {
    "conv": _conv,
    "depthwise": _depthwise,
    "deconv": _deconv,
    "matmul": lambda task, left, right: np.ascontiguousarray(left) @ np.ascontiguousarray(right),
    "max_pool": _max_pool,
    "average_pool": _average_pool,
    "sum": lambda task, x: x.sum(1),
    "max": lambda task, x: x.max(1),
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "elementwise": lambda task, x: x,
    "concat": lambda task, *parts: np.concatenate(parts, task["axis"]),
    "gather": lambda task, table, indices: table[:, indices],
    "resize": _resize,
}
_STEPS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "sqrt": np.sqrt,
    "half_power": lambda x: np.abs(np.sqrt(np.where(x > -np.inf, x, np.abs(x)))),
    "prelu": _prelu,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _erf,
    "tanh": np.tanh,
}

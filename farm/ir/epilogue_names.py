"""The steps of an epilogue, in the words that a model's author would use."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

Steps = Sequence[tuple[str, tuple[str | float, ...]]]  # the name and the arguments of each

_STEPS: Mapping[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
    "min": min,
    "clamp": lambda x, low, high: min(max(x, low), high),
    "affine": lambda x, a, b: x * a + b,
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "tanh": math.tanh,
    "erf": math.erf,
}
# Exporters decompose these in many ways, so they are recognised by their values.
_ACTIVATIONS: Mapping[str, Callable[[float], float]] = {
    "ReLU": lambda x: max(x, 0),
    "ReLU6": lambda x: min(max(x, 0), 6),
    "Sigmoid": _STEPS["sigmoid"],
    "Tanh": math.tanh,
    "SiLU": lambda x: x * _STEPS["sigmoid"](x),
    "HardSigmoid": lambda x: min(max(x / 6 + 0.5, 0), 1),
    "HardSwish": lambda x: x * min(max(x / 6 + 0.5, 0), 1),
    "GELU": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
}
_PROBES = (-7.0, -1.0, 0.5, 2.0, 7.0, 1000.0)
_MOST_STEPS = 12  # of one activation
_CLOSE = 2e-3  # lets GELU's form with tanh pass


def epilogue_names(steps: Steps, constants: set[str]) -> Iterator[str]:
    """`constants` names the operands that are weights."""
    start = 0
    while start < len(steps):
        op, arguments = steps[start]
        if constants.intersection(arguments):
            op = {"add": "bias", "mul": "scale"}.get(op, op)
        ends = range(min(start + _MOST_STEPS, len(steps)), start, -1)
        named = ((name, end) for end in ends if (name := _activation(steps, start, end)))
        name, start = next(named, (op, start + 1))
        yield name


def _activation(every: Steps, start: int, end: int) -> str | None:
    """What these steps compute, if it is a known function of one value."""
    steps = {f"s{number}": every[number] for number in range(start, end)}
    read = {a for _, arguments in steps.values() for a in arguments if isinstance(a, str)}
    if len(sources := read - steps.keys()) != 1 or len(steps.keys() - read) != 1:
        return None

    def value_at(x: float) -> float:
        values = dict.fromkeys(sources, x)
        for name, (op, arguments) in steps.items():
            values[name] = _STEPS[op](*(values[a] if isinstance(a, str) else a for a in arguments))
        return values[f"s{end - 1}"]

    try:
        found = {x: value_at(x) for x in _PROBES}
    except (KeyError, ValueError, ArithmeticError):
        return None
    for name, function in _ACTIVATIONS.items():
        if all(abs(value - function(x)) < _CLOSE for x, value in found.items()):
            return name
    return None

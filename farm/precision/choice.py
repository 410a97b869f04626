"""Chooses each layer's form from its time and its harm (its share of the error). No I/O."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from farm.precision.recipe import Form, Forms

ByForm = Mapping[str, Mapping[Form, float]]  # by layer, then by form
# The share of the tolerance to aim for, so that inputs other than the samples stay within it too.
AIM = 0.92
_CLOSE_ENOUGH = 0.93  # of the aim
_MOST_TRIES = 5
# The least and greatest worth of a model's whole size, in units of its time, and steps between.
_PRICES, _PRICE_STEPS = (1e-4, 1e4), 8
_SPARE_SHARES = (1, 1 / 2, 1 / 6)  # of the harm that is left, to try for smaller storage


@dataclass(frozen=True)
class Link:
    """Neighbouring layers, and the seconds to convert between them if their types differ."""

    first: str
    second: str
    seconds: float


@dataclass(frozen=True)
class Times:
    """Each layer's seconds in the forms that it may take, of which float32 is one."""

    seconds: ByForm
    links: tuple[Link, ...] = ()
    is_timed: bool = False  # and not estimated

    def of(self, forms: Forms) -> float:
        layers = sum(times[_form(forms, layer)] for layer, times in self.seconds.items())
        return layers + sum(
            link.seconds
            for link in self.links
            if _differ(_form(forms, link.first), _form(forms, link.second))
        )

    def change(self, forms: Forms, layer: str, form: Form) -> float:
        """The seconds that are added by giving one layer another form."""
        now = _form(forms, layer)
        added = self.seconds[layer][form] - self.seconds[layer][now]
        for neighbour, seconds in self._neighbours.get(layer, ()):
            other = _form(forms, neighbour)
            added += seconds * (_differ(form, other) - _differ(now, other))
        return added

    @cached_property
    def _neighbours(self) -> dict[str, list[tuple[str, float]]]:
        found: dict[str, list[tuple[str, float]]] = {}
        for link in self.links:
            found.setdefault(link.first, []).append((link.second, link.seconds))
            found.setdefault(link.second, []).append((link.first, link.seconds))
        return found


@dataclass(frozen=True)
class Sizes:
    """Each layer's bytes in its forms, those of the `rest` of a library, and the `most` allowed."""

    by_form: ByForm
    rest: float = 0.0
    most: float = math.inf

    def of(self, forms: Forms) -> float:
        return self.rest + sum(each[_form(forms, layer)] for layer, each in self.by_form.items())

    def excess(self, forms: Forms) -> float:
        return max(self.of(forms) - self.most, 0.0)


_ANY_SIZE = Sizes({})


@dataclass(frozen=True)
class Move:
    """Another form for one layer, with the seconds and the harm that it adds."""

    layer: str
    form: Form
    seconds: float
    harm: float


def fastest(times: Times) -> Forms:
    """The fastest forms, whatever their harm. Of forms that are equally fast, the first."""
    forms = {layer: min(each, key=each.__getitem__) for layer, each in times.seconds.items()}
    return _improved(forms, times, {}, math.inf)


def fastest_within(times: Times, harms: ByForm, budget: float) -> Forms:
    """The fastest forms whose harms fit the budget, found greedily.

    It makes layers more accurate, cheapest first, until they fit, and then spends what is left.
    """
    forms = dict(fastest(times))
    while total_harm(forms, harms) > budget:
        safer = (move for move in _moves(forms, times, harms) if move.harm < 0)
        move = min(safer, key=lambda move: move.seconds / -move.harm)
        forms[move.layer] = move.form
    return _improved(forms, times, harms, budget)


def best_within(times: Times, sizes: Sizes, harms: ByForm, budget: float) -> Forms:
    """The fastest forms that fit the size too, or else the smallest.

    Bytes count as time, at the lowest price that is found to be enough.
    """
    forms = fastest_within(times, harms, budget)
    if not sizes.excess(forms):
        return forms

    def at(price: float) -> Forms:
        rate = price * (times.of({}) or 1) / sizes.of({})
        costs = {
            layer: {form: time + rate * sizes.by_form[layer][form] for form, time in each.items()}
            for layer, each in times.seconds.items()
        }
        return fastest_within(replace(times, seconds=costs), harms, budget)

    low, high = _PRICES
    best = at(high)
    for _ in range(0 if sizes.excess(best) else _PRICE_STEPS):
        forms = at(price := math.sqrt(low * high))
        if sizes.excess(forms):
            low = price
        else:
            high, best = price, min(forms, best, key=times.of)
    return best


def total_harm(forms: Forms, harms: ByForm) -> float:
    return sum(_harm(harms, layer, form) for layer, form in forms.items())


def choose(
    times: Times,
    harms: Callable[[], ByForm],
    error_of: Callable[[Forms], float],
    tolerance: float,
    sizes: Sizes = _ANY_SIZE,
) -> Forms:
    """The fastest forms found whose measured error is within the tolerance; at worst, none.

    Harms are slow to measure, so they are asked for only if needed. They are also rough, so the
    error of each try corrects the budget of the next.
    """
    aim, forms = AIM * tolerance, best_within(times, sizes, {}, math.inf)
    error = error_of(forms)
    if error <= aim:
        return forms
    best: Forms = {}
    passed, failed = 0.0, total_harm(forms, harms())  # the budget lies between these harms
    budget = failed * (aim / error) ** 2 if math.isfinite(error) else aim**2
    for _ in range(_MOST_TRIES):
        forms = best_within(times, sizes, harms(), budget)
        error, harm = error_of(forms), total_harm(forms, harms())
        if error > aim:
            failed = harm
        else:
            best = min(best, forms, key=lambda each: (sizes.excess(each), times.of(each)))
            passed = budget
            if error >= _CLOSE_ENOUGH * aim:
                break
        # Aim at the middle of the acceptable range, or at its bottom if nothing has passed yet.
        wanted = aim * (1 + _CLOSE_ENOUGH) / 2 if passed else aim * _CLOSE_ENOUGH
        budget = harm * (wanted / error) ** 2 if error else math.inf
        if not passed < budget < failed:
            budget = (passed + failed) / 2
    return best


def shrunk(
    forms: Forms,
    times: Times,
    harms: Callable[[], ByForm],
    error_of: Callable[[Forms], float],
    tolerance: float,
    sizes: Sizes,
) -> Forms:
    """Spends the error that is left on 8-bit storage, which costs no time."""
    aim, small = AIM * tolerance, Form.STORED8
    layers = [name for name, each in times.seconds.items() if small in each and name not in forms]
    every = {**forms, **dict.fromkeys(layers, small)}
    if not layers or error_of(every) <= aim:
        return every
    layers.sort(key=lambda name: _harm(harms(), name, small) / sizes.by_form[name][Form.FLOAT32])
    for share in _SPARE_SHARES:
        room, tried = share * (aim**2 - error_of(forms) ** 2), dict(forms)
        for name in layers:
            if (harm := _harm(harms(), name, small)) <= room:
                room, tried[name] = room - harm, small
        if error_of(tried) <= aim:
            return tried
    return forms


def _improved(start: Forms, times: Times, harms: ByForm, budget: float) -> Forms:
    """Takes the moves that gain the most time for their harm, while any fits the budget."""
    forms, least_gain = dict(start), 1e-9 * times.of({})
    while True:
        room = budget - total_harm(forms, harms)
        gains = [
            m for m in _moves(forms, times, harms) if m.seconds < -least_gain and m.harm <= room
        ]
        if not gains:
            lowered = {layer: form for layer, form in forms.items() if form is not Form.FLOAT32}
            return lowered if times.of(lowered) < times.of({}) else {}
        move = min(gains, key=lambda move: move.seconds / max(move.harm, 1e-30))
        forms[move.layer] = move.form


def _moves(forms: Forms, times: Times, harms: ByForm) -> Iterator[Move]:
    for layer, options in times.seconds.items():
        now = _form(forms, layer)
        for form in options:
            if form is not now:
                harm = _harm(harms, layer, form) - _harm(harms, layer, now)
                yield Move(layer, form, times.change(forms, layer, form), harm)


def _form(forms: Forms, layer: str) -> Form:
    return forms.get(layer, Form.FLOAT32)


def _harm(harms: ByForm, layer: str, form: Form) -> float:
    return harms.get(layer, {}).get(form, 0.0)


def _differ(a: Form, b: Form) -> bool:
    return (a.is_integer, a is Form.FLOAT16) != (b.is_integer, b is Form.FLOAT16)

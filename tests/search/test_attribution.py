"""Made-up timings of real programs' steps."""

import numpy as np

from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.search.attribution import better_flipped
from tests.support.networks import save

TWO = """g (float[1,16,16,16] x) => (y) {
    [a] a = Conv (x, w) [b] b = Conv (a, w) [first] c = Concat <axis = 1> (a, b) [d] d = Conv (c, v)
    [gate] s = Sigmoid (d) [e] e = Conv (s, w) [f] f = Conv (e, w)
    [second] j = Concat <axis = 1> (e, f) [h] h = Conv (j, v) [last] y = Tanh (h) }"""


def flips(choices, seconds):
    """From the plan with no alternative, whose calls take 1 each. `seconds` is by first node."""
    model = load_model(save("m.onnx", TWO, {"w": (16, 16, 1, 1), "v": (16, 32, 1, 1)}))
    plain, rival = lower(model, choices={}), lower(model, choices=choices)
    after = np.array([[seconds.get(call.nodes[0], 1.0) for call in rival.calls]] * 3)
    return list(better_flipped(plain, np.ones((3, len(plain.calls))), rival, after))


def test_a_concat_answers_for_the_calls_that_write_and_read_its_parts():
    both = {"concat of first": "in place", "concat of second": "in place"}
    assert flips(both, {}) == list(both)
    assert flips(both, {"a": 1.6, "b": 1.6}) == ["concat of second"]


def test_neighbouring_decisions_are_judged_apart():
    both = {"tail of gate": "apart", "tail of last": "apart"}
    assert flips(both, {"d": 0.5, "gate": 0.3, "h": 0.5, "last": 0.6}) == ["tail of gate"]

"""The one comparison of two arrays."""

import numpy as np
import pytest

from farm.verify.compare import agrees


@pytest.mark.parametrize(
    ("actual", "expected", "is_same"),
    [
        ([-1, 1.0019], [-1, 1.0], True),
        ([-1, 1.0021], [-1, 1.0], False),
        ([1e-9, 0], [0.0, 0], False),
        ([np.nan, -np.inf, 1], [np.nan, -np.inf, 1], True),
        ([np.nan, 1], [0.0, 1], False),
        ([np.inf, 1.1], [np.inf, 1], False),
        ([[1.0]], [1.0], False),
        ([1], [1.0], False),
        ([2**60 + 1], [2**60], False),
        ([], [], True),
    ],
)
def test_floats_agree_within_a_share_of_their_range_and_integers_exactly(actual, expected, is_same):
    assert agrees(np.array(actual), np.array(expected), 1e-3) is is_same


def test_quantised_values_may_be_given_steps_and_do_not_wrap():
    assert agrees(np.uint8([0, 255]), np.uint8([1, 254]), 0, steps=1)
    assert not agrees(np.uint8([0]), np.uint8([255]), 0, steps=1)

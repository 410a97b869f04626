import math

import pytest

from farm.measure import comparison
from farm.measure.comparison import LibraryResult


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (LibraryResult(0, (9, 9.1, 8.9)), "new"),
        (LibraryResult(0, (9, 9, 30)), "old"),
        (LibraryResult(0, (9.9, 9.8, 7)), "old"),
        (LibraryResult(0, (10, 10, 10)), "old"),
        (LibraryResult(0, (9.99, 9.99, 9.99)), "old"),
        (LibraryResult(0, (1, 11, 11)), "old"),
        (LibraryResult(2e-4, (1, 1, 1), "is off"), "old"),
        (LibraryResult(math.nan, (1, 1, 1), "gives NaN"), "old"),
    ],
)
def test_old_configs_stay_unless_the_new_are_right_and_faster(new, expected):
    assert comparison.choose_winner({"old": LibraryResult(0, (10, 10, 10)), "new": new}) == expected


def test_a_wrong_incumbent_yields_to_a_slower_selection():
    wrong, slow = LibraryResult(1.0, (1,), "is off"), LibraryResult(0, (5,))
    assert comparison.choose_winner({"old": wrong, "new": slow}) == "new"
    assert comparison.choose_winner({"old": wrong}) is None

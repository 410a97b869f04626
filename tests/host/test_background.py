import threading

import pytest

from farm.host.background import for_each


def test_items_are_worked_on_together_and_keep_their_order():
    together = threading.Barrier(2, timeout=30)

    def doubled(item):
        together.wait()
        return 2 * item

    assert list(for_each(doubled, (4, 3, 2, 1), 2).items()) == [(4, 8), (3, 6), (2, 4), (1, 2)]
    assert for_each(doubled, (), 2) == {}


def test_a_failure_is_raised_without_waiting_and_starts_no_more():
    busy, release, started = threading.Event(), threading.Event(), []

    def work(item):
        started.append((item, threading.current_thread()))
        if item == "slow":
            busy.set()
            assert release.wait(30)
        else:
            assert busy.wait(30)
            raise ValueError(item)

    with pytest.raises(ValueError, match="bad"):
        for_each(work, ("slow", "bad", "late"), 2)
    release.set()
    dict(started)["slow"].join(30)
    assert set(dict(started)) == {"slow", "bad"}

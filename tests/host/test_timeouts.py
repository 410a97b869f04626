import pytest

from farm.builds.timeouts import Timeouts


def test_time_limits_follow_the_tasks_own_timings():
    timeouts = Timeouts()
    assert timeouts.for_kernel(3, 1e-4, 10**9) == pytest.approx(timeouts.answer, abs=0.1)
    assert timeouts.for_kernel(3, 20.0, 10**9) > 10 * 3 * 20
    assert timeouts.for_kernel(3, None, 10**9) > 3 * 100

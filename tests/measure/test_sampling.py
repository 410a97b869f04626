from farm.measure import sampling


def test_the_typical_timing_ignores_bursts_and_one_lucky_draw():
    assert sampling.typical([9.0, 0.5, 1.0, 7.0, 1.1]) == 1.0

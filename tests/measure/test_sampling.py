from farm.measure import sampling


def test_the_typical_timing_ignores_bursts_and_one_lucky_draw():
    assert sampling.typical([9.0, 0.5, 1.0, 7.0, 1.1]) == 1.0


def test_timers_take_turns_and_the_last_turn_is_cut_short():
    turns = []

    def timer(name, seconds):
        return lambda count: turns.append((name, count)) or [seconds] * count

    samples = sampling.time_in_turn({"a": timer("a", 1.0), "b": timer("b", 2.0)}, 3, per_turn=2)
    assert turns == [("a", 2), ("b", 2), ("a", 1), ("b", 1)]
    assert samples == {"a": [1.0] * 3, "b": [2.0] * 3}

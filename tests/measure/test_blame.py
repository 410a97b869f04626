import pytest

from farm.measure.blame import MAX_LOSSES, Failures, Verdict, judge


def verdicts(*failures):
    """Each failure is the code that was running, None, or "cut" for a cut-off session of "a"."""
    so_far, found = Failures(), []
    for running in failures:
        was_cut_off = running == "cut"
        verdict, so_far = judge(so_far, "a" if was_cut_off else running, was_cut_off=was_cut_off)
        found.append(verdict)
    return found


def test_code_is_blamed_for_its_second_failure_only():
    assert verdicts("a", "a") == [Verdict.CODE_OR_DEVICE, Verdict.CODE]


def test_each_finalist_has_a_second_chance_of_its_own():
    assert verdicts("a", "b", "a") == [Verdict.CODE_OR_DEVICE, Verdict.CODE_OR_DEVICE, Verdict.CODE]


def test_a_lost_device_neither_blames_nor_clears_a_suspect():
    assert verdicts("a", None, "a") == [Verdict.CODE_OR_DEVICE, Verdict.DEVICE, Verdict.CODE]


def test_a_job_that_loses_every_device_is_given_up():
    expected = [Verdict.DEVICE] * (MAX_LOSSES - 1) + [Verdict.EVERY_DEVICE]
    assert verdicts(*[None] * MAX_LOSSES) == expected


def test_a_session_that_was_cut_off_makes_no_suspect():
    assert verdicts("cut", "a") == [Verdict.NOBODY, Verdict.CODE_OR_DEVICE]


@pytest.mark.parametrize("running", ["a", None])
def test_a_session_that_was_cut_off_is_never_the_last_straw(running):
    before = Failures(frozenset("a"), MAX_LOSSES - 1)
    assert judge(before, running, was_cut_off=True) == (Verdict.NOBODY, before)

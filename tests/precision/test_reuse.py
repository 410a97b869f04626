from dataclasses import replace

import pytest

from farm.errors import InputError
from farm.precision.recipe import Form, Recipe
from farm.precision.reuse import Request, decide
from farm.records import Mix

MIX = Mix(Recipe({"a": Form.FLOAT16}).to_text(), 0.1, 0.08, None, "photos", 16)
FLOAT32 = replace(MIX, recipe=Recipe().to_text(), noise=0.0)


def test_with_no_options_the_stored_mix_keeps_its_tolerance():
    decision = decide(Request("int8"), MIX, [MIX], [MIX], is_tuning=True)
    assert (decision.kept, decision.tolerance, decision.notices) == (MIX, 0.1, ())


def test_the_same_samples_and_tolerance_are_only_studied_again_by_tuning():
    same = Request("int8", 0.1, "photos")
    assert decide(same, MIX, [MIX], [MIX], is_tuning=False).kept == MIX
    assert decide(same, MIX, [MIX], [MIX], is_tuning=True).kept is None
    assert decide(replace(same, samples="others"), MIX, [MIX], [MIX], is_tuning=False).kept is None
    assert (
        decide(replace(same, tolerance=None), MIX, [MIX], [MIX], is_tuning=False).tolerance == 0.05
    )


def test_a_cpu_of_the_same_kind_lends_its_mix():
    decision = decide(Request("int8"), None, [FLOAT32, MIX], [FLOAT32, MIX], is_tuning=False)
    assert decision.kept == MIX
    assert "another thread count" in decision.notices[0]


def test_a_cpu_of_another_kind_lends_no_mix():
    decision = decide(Request("int8"), None, [], [MIX], is_tuning=False)
    assert (decision.kept, decision.tolerance) == (None, 0.1)


def test_samples_measure_what_was_only_estimated():
    estimated = replace(MIX, judged=0)
    assert decide(Request("int8", 0.1, "photos"), estimated, [], [estimated], False).kept is None


@pytest.mark.parametrize("is_tuning", [True, False])
def test_a_new_mix_says_why_it_is_new(is_tuning):
    def notices(request, stored=(MIX,)):
        return " ".join(decide(request, None, [], stored, is_tuning).notices)

    assert "not those of the stored calibration" in notices(Request("int8", 0.1, "others"))
    assert "for a tolerance of 0.1" in notices(Request("int8", 0.2, "photos"))
    assert notices(Request("int8", 0.1, "photos")) == notices(Request("int8", 0.1, "new"), ()) == ""


def test_a_calibration_outlives_a_win_of_float32():
    assert (
        decide(Request("int8"), FLOAT32, [FLOAT32, MIX], [FLOAT32, MIX], is_tuning=False).kept
        == FLOAT32
    )
    assert (
        decide(Request("int8"), FLOAT32, [FLOAT32, MIX], [FLOAT32, MIX], is_tuning=True).kept == MIX
    )


def test_int8_says_what_to_give():
    with pytest.raises(InputError, match=r"none is stored.*--calibrate"):
        decide(Request("int8"), None, [], [], is_tuning=True)
    with pytest.raises(InputError, match=r"0\.08, which is over --tolerance 0\.02.*--calibrate"):
        decide(Request("int8", 0.02), MIX, [MIX], [MIX], is_tuning=False)


def test_float16_makes_up_data_unless_real_data_has_had_its_say():
    fresh = decide(Request("float16"), None, [MIX], [MIX], is_tuning=False)
    assert (fresh.kept, fresh.tolerance) == (None, 0.01)
    assert decide(Request("float16"), MIX, [MIX], [MIX], is_tuning=True).kept == MIX
    assert decide(Request("float16", 0.01), MIX, [MIX], [MIX], is_tuning=False).kept is None

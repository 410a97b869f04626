import numpy as np
import pytest

from farm.verify.quantisation_error import quantisation_error, top1_agreement


def answers(*samples):
    return [[np.array(output) for output in outputs] for outputs in samples]


def test_noise_is_the_worst_outputs_over_all_samples():
    expected = answers(([0.0, 2.0], [0.0, 20.0]), ([0.0, 2.0], [0.0, 20.0]))
    actual = answers(([0.2, 2.0], [1.0, 20.0]), ([0.0, 2.0], [0.0, 20.0]))
    assert quantisation_error(actual, expected) == pytest.approx(0.1)


def test_an_output_that_does_not_vary_is_taken_over_its_rms():
    assert quantisation_error(answers([[5.5, 4.5]]), answers([[5.0, 5.0]])) == pytest.approx(0.1)


def test_an_integer_output_gives_the_share_that_differs():
    assert quantisation_error(answers([[1, 2, 3, 9]]), answers([[1, 2, 3, 4]])) == 0.25


def test_only_a_stray_nan_or_infinity_is_infinite_noise():
    expected = answers([[1.0, 2.0, -np.inf]])
    assert quantisation_error(expected, expected) == 0
    assert quantisation_error(answers([[1.0, np.nan, -np.inf]]), expected) == np.inf
    assert quantisation_error(answers([[1.0, 2.0, 0.0]]), expected) == np.inf


def test_only_a_classifier_has_a_top_class():
    expected = answers([[[0.0, 1.0, 0.5]]], [[[1.0, 0.0, 0.5]]])
    assert top1_agreement(answers([[[0.0, 1.0, 0.9]]], [[[1.0, 0.0, 1.1]]]), expected) == 0.5
    masks = [[np.zeros((1, 3, 4, 4))]]
    assert top1_agreement(masks, masks) is None

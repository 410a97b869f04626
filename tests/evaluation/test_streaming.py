"""Masks and boxes through the stream, with a library whose answers are changed on purpose."""

from types import SimpleNamespace

import numpy as np
import pytest

from farm.errors import InputError
from farm.evaluation.streaming import Stream
from farm.networks import reference
from tests.support.evaluation import COLOURS, dataset, write


def streamed(model, change, is_lowered=True):
    session, found = reference.Session(model.sample.network), dataset(model)
    answerer = SimpleNamespace(
        width=1, answer=lambda examples: [[change(*session.run(e.feed))] for e in examples]
    )
    metric = found.metric()
    differences = Stream(found, model, is_lowered).run(answerer, metric, lambda *_: None)
    return differences, metric and metric.scores()[0]


def test_masks_agree_by_their_pixels(segmenter):
    for at in range(40):
        write(f"data/{at}.png", COLOURS[at % 2])
        write(f"data/masks/{at}.png", np.full((16, 24), at % 2))

    def with_a_red_quarter(scores):
        scores[0, 0, :2] = 2
        return scores

    differences, score = streamed(segmenter, with_a_red_quarter)
    assert differences.agreement == 0.875
    assert (score.value, score.float32) == pytest.approx(((1 / 1.25 + 0.75) / 2, 1))
    assert streamed(segmenter, np.copy, is_lowered=False)[0].count == 32


def test_boxes_agree_by_class_and_place_in_any_order(detector):
    write("data/notes.md")
    boxes = np.zeros((20, 6), "f")
    boxes[:2] = (0, 0, 0.5, 0.5, 0.9, 1), (0.5, 0.5, 1, 1, 0.8, 2)
    np.save("data/a.npy", boxes.reshape(3, 10, 4))
    assert streamed(detector, lambda rows: rows[:, ::-1])[0].agreement == 1
    assert streamed(detector, lambda rows: rows.clip(0, 1))[0].agreement == 0.5


def test_a_damaged_photo_is_named(classifier):
    write("data/a.png")
    write("data/b.jpeg", b"\xff\xd8")
    with pytest.raises(InputError, match=r"Can't read data/b\.jpeg"):
        streamed(classifier, np.copy)

"""Each metric against scikit-learn's or pycocotools', on the same predictions."""

from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from farm.evaluation import differences, scores
from farm.evaluation.classes import Classifier
from farm.evaluation.scores import Example
from farm.verify.quantisation_error import quantisation_error
from tests.support.evaluation import coco_map, dataset, write


def scored(found, ours, exact):
    metric = found.metric()
    for at, pair in enumerate(zip(ours, exact, strict=True)):
        metric.add(found.example(at), *([each[None]] for each in pair))
    return metric


def test_top_classes_equal_scikit_learns_with_ties():
    random = np.random.default_rng(0)
    truth, both = random.integers(10, size=300), random.integers(6, size=(2, 300, 10)).astype("f")
    metric = Classifier(0, 10).metric()
    for label, ours, exact in zip(truth, *both, strict=True):
        metric.add(Example(Path(), {}, label), [ours], [exact])
    one, five = metric.scores()
    assert [one.value, one.float32] == [metrics.accuracy_score(truth, x.argmax(1)) for x in both]
    assert [five.value, five.float32] == [metrics.top_k_accuracy_score(truth, x, k=5) for x in both]


def test_mean_iou_equals_scikit_learns(segmenter):
    random = np.random.default_rng(0)
    truth = random.choice([0, 1, 255], (25, 16, 24))
    both = random.normal(size=(2, 25, 3, 8, 12))
    for at, mask in enumerate(truth):
        write(f"data/{at:02}.jpg")
        write(f"data/masks/{at:02}.png", mask)
    (score,) = scored(dataset(segmenter), *both).scores()
    given = both.argmax(2).repeat(2, 2).repeat(2, 3)[:, truth != 255]
    right = [metrics.jaccard_score(truth[truth != 255], each, average="macro") for each in given]
    assert [score.value, score.float32] == pytest.approx(right, abs=1e-12)
    assert score.interval[0] < score.value - score.float32 < score.interval[1]


@pytest.mark.parametrize(
    ("classes", "names", "notice"),
    [([1, 2, 5], None, "their ids"), ([0, 1, 2], None, "their order"), ([2, 0, 1], "bca", None)],
)
def test_mean_average_precision_equals_pycocotools(detector, classes, names, notice):
    random, ids, count = np.random.default_rng(0), np.array([1, 2, 5]), 24
    corners = random.uniform(0.1, 0.5, (count, 20, 2))
    true = np.concatenate([corners, corners + random.uniform(0.15, 0.4, corners.shape)], axis=2)
    kinds = random.integers(3, size=(count, 20))

    def as_coco(boxes, at):
        for box, kind in zip(boxes * (24, 16, 24, 16), kinds[at], strict=False):
            bbox = [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]
            yield {"image_id": at, "category_id": int(ids[kind]), "bbox": bbox, "area": 1}

    objects = [each for at in range(count) for each in as_coco(true[at, : at % 9], at)]
    coco = {
        "images": [{"id": at, "file_name": write(f"data/{at}.jpg").name} for at in range(count)],
        "categories": [{"id": int(n), "name": name} for n, name in zip(ids, "abc", strict=True)],
        "annotations": [{**e, "id": n + 1, "iscrowd": n % 11 == 0} for n, e in enumerate(objects)],
    }
    truth, both, right = write("data/truth.json", coco), [], []
    for spread in (0.03, 0.015):
        boxes = (true + random.normal(0, spread, true.shape)).clip(0, 1)
        certainty = random.integers(1, 17, (count, 20)) / 16
        both.append(np.dstack([boxes, certainty, np.array(classes)[kinds]]))
        found = [
            {**each, "score": score}
            for at in range(count)
            for each, score in zip(as_coco(boxes[at], at), certainty[at], strict=True)
        ]
        right.append(coco_map(truth, found))
    metric = scored(dataset(detector, names=names), *both)
    found = metric.scores()
    assert [each.value for each in found] == pytest.approx(right[0], abs=1e-12)
    assert [each.float32 for each in found] == pytest.approx(right[1], abs=1e-12)
    assert 0.05 < found[0].value < found[0].float32
    assert found[0].interval[0] < found[0].value - found[0].float32 < found[0].interval[1] < 0
    assert notice in metric.notices[0] if notice else not metric.notices


def test_intervals_hold_the_true_difference_19_times_in_20():
    random, held = np.random.default_rng(0), np.zeros(2)
    for _ in range(1500):
        changes = random.choice([1, -1, 0], 200, p=[0.05, 0.1, 0.85])

        def without(group, changes=changes):
            return np.array([[changes[np.arange(200) % scores.GROUPS != group].mean()], [0]])

        paired = scores.share_interval((changes > 0).sum(), (changes < 0).sum(), 200)
        jackknife = scores.jackknifed(["mean"], 200, without)[0].interval
        held += [low <= -0.05 <= high for low, high in (paired, jackknife)]
    assert held / 1500 == pytest.approx([0.95, 0.95], abs=0.025)


@pytest.mark.parametrize("kind", ["offset", "constant", "integer", "masked", "stray"])
def test_the_error_sample_by_sample_is_that_of_all_at_once(kind):
    random = np.random.default_rng(0)
    exact = 1000 + random.normal(size=(9, 1, 6)) * (kind != "constant")
    ours = exact + random.normal(0, 0.1, exact.shape) * np.arange(6)
    if kind == "integer":
        ours, exact = ours.astype(int), exact.astype(int)
    elif kind != "offset":
        ours[3, 0, 1] = exact[3, 0, 1 + (kind == "stray")] = -np.inf
    parts, total = [np.arange(6) // 3], differences.Differences()
    for a, b in zip(ours, exact, strict=True):
        total.add(differences.Change(Path(), 0, None, None), differences.part_sums(a, b, parts))
    assert total.noise == pytest.approx(quantisation_error(ours, exact, [parts] * 9))

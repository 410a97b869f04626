"""Detectors and recurrent networks, from the command line and through a device."""

import numpy as np
import onnx
import pytest
from PIL import Image

import farm
from farm.frontend.loading import load_model
from tests.support import farms
from tests.support.agreeing import parsed

# A box for each colour that is strong in the photo. The first two overlap.
DETECTOR = """g (float[1,3,8,8] x) => (float[] found)
<float[1,3,4] boxes = {0, 0, 4, 4, 0, 0, 4, 3, 4, 4, 8, 8}, float[3,1] classes = {0, 1, 2},
 int64[1] most = {9}, float[1] iou = {0.5}, float[1] least = {0.3}, int64 last = {2},
 int64[3] row = {1, 1, 3}, int64[2] column = {3, -1}> {
  means = GlobalAveragePool (x)
  scores = Reshape (means, row)
  kept = NonMaxSuppression (boxes, scores, most, iou, least)
  places = Gather <axis = 1> (kept, last)
  corners = Reshape (boxes, column)
  sure = Reshape (means, column)
  table = Concat <axis = 1> (corners, sure, classes)
  found = Gather (table, places)
}"""
READER = """g (float[6,1,8] x, float[1,32,8] w, float[1,32,8] r) => (float[] y, int64[] best)
<int64[1] k = {3}> { h = LSTM <hidden_size = 8> (x, w, r) p = Softmax (h) y, best = TopK (p, k) }"""
AS_IT_IS = farm.Preprocessing(mean=[0], std=[1])


@pytest.fixture(autouse=True)
def nothing_left():
    yield
    farms.assert_nothing_left()


def assert_done(tuned):
    """Other tests may be running beside this one."""
    assert tuned.status == "done"
    assert [notice for notice in tuned.notices if "disturbed" not in notice] == []


def test_a_detector_tunes_and_its_boxes_are_drawn():
    onnx.save(parsed(DETECTOR), "m.onnx")
    Image.new("RGB", (80, 40), (255, 128, 102)).save("photo.png")
    (tuned,) = farm.tune("m.onnx", trials=20)
    assert_done(tuned)

    ran = farm.run("m.onnx", image="photo.png", preprocessing=AS_IT_IS)
    assert ran.outputs["found"].shape == (2, 6)
    seen = [(b.label.index, b.left, b.top, b.right, b.bottom) for b in ran.images[0].boxes]
    assert seen == [(0, 0, 0, 40, 20), (2, 40, 20, 80, 40)]
    picture = Image.open(ran.images[0].drawn)
    assert picture.getpixel((40, 39)) != picture.getpixel((20, 30)) == (255, 128, 102)


def test_a_recurrent_network_tunes_and_its_records_move():
    (tuned,) = farm.tune(parsed(READER), trials=30)
    assert_done(tuned)
    exported = farm.export_records("all.jsonl")
    (merged,) = farm.import_records("all.jsonl")
    assert (merged.records.total(), merged.damaged) == (exported.records, 0)


def test_outputs_cut_the_model_and_are_part_of_its_identity(cli):
    onnx.save(parsed(DETECTOR), "m.onnx")
    cli("build", "m.onnx", "--outputs", "sure", "--outputs", "means", "-o", "out")
    with farm.load("out") as model:
        assert [each.name for each in model.outputs] == ["sure", "means"]
        assert model(np.ones((1, 3, 8, 8)))[0].tolist() == [[1], [1], [1]]
    assert load_model("m.onnx", outputs=["sure"]).identity != load_model("m.onnx").identity
    assert "scores" in cli("tasks", "m.onnx", "--outputs", "score", status=2).stderr


def test_settings_get_usual_values():
    text = """g (float[4] x, int64 sr, float conf_threshold) => (y, z) {
      y = Greater (x, conf_threshold) z = Neg (sr) }"""
    assert load_model(parsed(text)).sample_inputs[1:] == (16000, np.float32(0.4))

"""Labels, masks and result files. The model runs in ONNX Runtime here; tests/api uses devices."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from farm.errors import InputError
from farm.frontend.loading import load_model
from farm.host import files
from farm.networks import reference
from farm.networks.network import Network, TensorSpec
from farm.vision import images, labels, masks
from farm.vision.images import Preprocessing
from farm.vision.pictures import ImageJob
from tests.support import networks, web

PLAIN = Preprocessing(mean=[0], std=[1])


def run(body, image, *, weights=None, labels_file=None, output=None):
    text = f"g (float[1,3,8,12] x) => (float[] y) {{ {body} }}"
    model = load_model(str(networks.save("m.onnx", text, weights)))
    session = reference.Session(Network(model.graph, model.weights), reference.plain_options())
    job = ImageJob(model, [], Path(image), PLAIN, labels_file, files.destination(output, 1))
    return job.run(lambda feed: session.run({"x": feed[0]}))[0], job.notices


def flag(path, size=(60, 40)):
    """Red on the left third, and blue on the rest."""
    image = Image.new("RGB", size, "blue")
    image.paste("red", (0, 0, size[0] // 3, size[1]))
    image.save(path)
    return path


def test_logits_go_through_a_softmax_and_probabilities_do_not():
    probabilities = np.array([[0.1, 0.05, 0.4, 0.2, 0.15, 0.1]])
    for output in (probabilities, np.log(probabilities) + 800):
        top = labels.top_labels(output, "abcdef")
        assert [(label.index, label.name) for label in top[:3]] == [(2, "c"), (3, "d"), (4, "e")]
        assert [label.probability for label in top] == pytest.approx([0.4, 0.2, 0.15, 0.1, 0.1])


def test_a_labels_file_as_an_editor_saves_it():
    Path("names.txt").write_bytes("\ufeffred\r\n\r\ngrün \r\nblue\r\n\r\n".encode())
    (result,), _ = run("y = GlobalAveragePool (x)", flag("a.png"), labels_file="names.txt")
    assert [label.name for label in result.labels] == ["blue", "red", "grün"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"one\ntwo\n", "2 names, and the model has 3 classes"), ("a".encode("utf-16"), "UTF-8")],
)
def test_a_labels_file_that_does_not_fit_is_refused(content, message):
    Path("names.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        run("y = GlobalAveragePool (x)", flag("a.png"), labels_file="names.txt")


@pytest.mark.parametrize(("classes", "name"), [(1000, "class 7"), (1001, "class 6")])
def test_imagenet_names_come_from_the_hub_if_it_answers(classes, name, tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))
    body, matrix = "p = GlobalAveragePool (x) y = Conv (p, w)", np.zeros((classes, 3, 1, 1), "f")
    matrix[7] = 1
    with web.closed_port() as url:
        web.use_hub(monkeypatch, url)
        (result,), notices = run(body, flag("a.png"), weights={"w": matrix})
    assert (result.labels[0].index, result.labels[0].name) == (7, None)
    assert "shown by number" in notices[0]

    config = json.dumps({"id2label": {index: f"class {index}" for index in range(1000)}}).encode()
    with web.serving({"/microsoft/resnet-50/resolve/main/config.json": config}) as hub:
        web.use_hub(monkeypatch, hub.url)
        (result,), notices = run(body, "a.png", weights={"w": matrix})
    assert (result.labels[0].name, notices) == (name, [])


@pytest.mark.parametrize(
    "body",
    [
        "y = Identity (x)",
        "y = Transpose <perm = [0,2,3,1]> (x)",
        "y = AveragePool <kernel_shape = [2,2], strides = [2,2]> (x)",
    ],
)
def test_a_mask_and_a_blend_have_the_photos_size(body):
    (result,), _ = run(body, flag("a.png"), output="out")
    assert (result.mask, result.blend) == (Path("out/a.mask.png"), Path("out/a.blend.png"))
    mask, blend = Image.open(result.mask), Image.open(result.blend)
    assert np.asarray(mask).tolist() == [[0] * 20 + [2] * 40] * 40
    assert mask.convert("RGB").getpixel((59, 0)) == (0, 128, 0)
    assert (blend.getpixel((0, 0)), blend.getpixel((59, 39))) == ((127, 0, 0), (0, 64, 127))
    assert [(each.index, round(each.probability, 2)) for each in result.labels] == [
        (2, 0.67),
        (0, 0.33),
    ]


@pytest.mark.parametrize(
    "output",
    [
        np.array([[[0, 1], [1, 0]]]),
        np.array([[[[0, 1], [1, 0]]]], "i"),
        np.array([[[[0.4, 0.6], [0.9, 0.1]]]], "f"),
        np.array([[[[-2], [0.3]], [[4], [-1]]]], "f"),
    ],
    ids=["class numbers", "with a channel", "probabilities", "logits, channels last"],
)
def test_maps_with_one_value_a_pixel(output):
    image = images.image_input([TensorSpec("x", (1, 3, 8, 8), "float32")])
    layout = masks.mask_layout(TensorSpec("y", output.shape, output.dtype.name), image)
    assert masks.class_map(output, layout).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("shape", [(1, 1000), (1, 1000, 1, 1), (1, 84, 8400), (1, 197, 768)])
def test_scores_boxes_and_tokens_are_not_masks(shape):
    image = images.image_input([TensorSpec("x", (1, 3, 224, 224), "float32")])
    assert masks.mask_layout(TensorSpec("y", shape, "float32"), image) is None


def test_each_of_many_classes_has_its_own_colour():
    mask = masks.colour_mask(np.arange(900).reshape(30, 30), (30, 30))
    assert len(mask.getcolors(900)) == 900


def test_a_folder_keeps_namesakes_apart_and_goes_on_past_a_damaged_file():
    Path("in").mkdir()
    for name, size in {"a.png": (9, 6), "a.jpg": (12, 6), "c.png": (6, 9)}.items():
        flag(f"in/{name}", size)
    Path("in/b.png").write_text("not a picture")
    results, _ = run("y = Identity (x)", "in", output="out")
    assert [result.image.name for result in results if result.error] == ["b.png"]
    sizes = {path.name: Image.open(path).size for path in Path("out").glob("*.mask.png")}
    assert sizes == {"a.png.mask.png": (9, 6), "a.jpg.mask.png": (12, 6), "c.mask.png": (6, 9)}


def test_outputs_keep_any_name_in_an_npz_file():
    files.save_arrays(Path("out.NPZ"), {"file": np.ones(2), "/head/out:0": np.zeros(1)})
    with np.load("out.NPZ") as saved:
        assert {name: saved[name].tolist() for name in saved} == {
            "file": [1, 1],
            "/head/out:0": [0],
        }


def test_an_output_that_cannot_work_is_refused():
    Path("taken").touch()
    for output, message in [
        ("a.npy", "2 outputs"),
        ("taken/out", "is a file"),
        ("m.png", "folder"),
    ]:
        with pytest.raises(InputError, match=message):
            files.destination(output, output_count=2)


def test_a_failure_leaves_earlier_results_whole():
    Path("out").mkdir()
    Path("out/model.so").write_text("old")
    with pytest.raises(KeyboardInterrupt), files.staged(Path("out")) as scratch:
        (scratch / "model.so").write_text("new")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {"model.so": "old"}

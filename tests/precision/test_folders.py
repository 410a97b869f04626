from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from farm.errors import InputError
from farm.frontend.loading import load_model
from farm.precision.folders import read_samples
from farm.vision.images import Preprocessing
from tests.support import networks
from tests.support.precision import save_samples

SHAPE = (1, 3, 24, 24)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(str(networks.small_cnn(tmp_path_factory.mktemp("model") / "small.onnx")))


def read(folder, model, given=(), **how):
    return read_samples(folder, model, given, Preprocessing(**how))


def save_photos(folder, count):
    folder.mkdir(parents=True)
    for number in range(count):
        Image.new("RGB", (40, 30), (10 * number, 0, 255)).save(folder / f"{number}.png")
    return folder


def test_samples_are_split_and_known_by_their_content(model, tmp_path):
    found = read(save_samples(tmp_path / "a", SHAPE[1:]), model)
    assert (len(found.calibrating), len(found.judging), found.notices) == (8, 8, ())
    assert found.calibrating.keys().isdisjoint(found.judging)
    assert read(save_samples(tmp_path / "b", SHAPE), model).digest == found.digest
    assert read(save_samples(tmp_path / "c", SHAPE, seed=1), model).digest != found.digest


def test_a_few_photos_are_filled_up_with_crops_that_stay_on_their_side(model, tmp_path):
    found = read(save_photos(tmp_path / "photos", 5), model, mean=[0], std=[1], channel_order="bgr")
    assert (len(found.calibrating), len(found.judging)) == (16, 16)
    reds = [{f["data"][0, 2, 0, 0] for f in h.values()} for h in (found.calibrating, found.judging)]
    assert (len(reds[0]), len(reds[1]), reds[0] & reds[1]) == (3, 2, set())
    assert all((feed["data"][0, 0] == 1).all() for feed in found.judging.values())
    assert "only 5 samples" in found.notices[0]


def test_photos_are_only_prepared_in_a_way_that_is_known(model, tmp_path):
    photos = save_photos(tmp_path / "photos", 4)
    with pytest.raises(InputError, match=r"small doesn't say.*--pixels imagenet.*0\.\.255"):
        read(photos, model, channel_order="bgr")
    found = read(photos, model, pixels="0..255")
    assert {feed["data"].max() for feed in found.judging.values()} == {255}
    assert (found.preprocessing["pixels"], found.preprocessing["fit"]) == ("0..255", "crop")
    assert read(photos, model, mean=[0]).preprocessing["std"] == [0.229, 0.224, 0.225]
    assert read(photos, replace(model, pixels="imagenet")).preprocessing["pixels"] == "imagenet"


def test_subfolders_are_read_once_each_unless_they_are_hidden(model, tmp_path):
    for seed, name in enumerate(["data", "data/cats", "data/cats/tabby", "data/.trash", "dogs"]):
        save_samples(tmp_path / name, SHAPE, 4, seed)
    (tmp_path / "data/dogs").symlink_to(tmp_path / "dogs")
    (tmp_path / "dogs/back").symlink_to(tmp_path / "data")
    found = read(tmp_path / "data", model)
    assert (len(found.calibrating), len(found.judging)) == (8, 8)


def test_copies_do_not_count(model, tmp_path):
    for number in range(8):
        np.save(tmp_path / f"{number}.npy", np.full(SHAPE, number % 2, np.float32))
    with pytest.raises(InputError, match=r"Too few samples.* has 2 that differ"):
        read(tmp_path, model)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("bad.npy", lambda f: np.save(f, np.zeros((3, 8, 8))), "shape 3x8x8.* takes 1x3x24x24"),
        ("bad.npy", lambda f: np.save(f, np.full(SHAPE, np.nan)), "NaN"),
        ("bad.npy", lambda f: np.save(f, np.array([{}])), "plain arrays"),
        ("bad.npy", lambda f: f.write_bytes(b""), "damaged"),
        ("bad.npz", lambda f: f.write_bytes(b"PK\3\4 cut short"), "damaged"),
        ("bad.npz", lambda f: np.savez(f, a=0, b=0), "no data for data"),
        ("bad.jpg", lambda f: f.write_bytes(b"text"), "not an image"),
    ],
)
def test_a_bad_sample_is_named(model, tmp_path, name, write, message):
    write(save_samples(tmp_path / "samples", SHAPE) / name)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / "samples", model)


def test_a_missing_folder_is_named(model, tmp_path):
    with pytest.raises(InputError, match="nowhere: No such file"):
        read(tmp_path / "nowhere", model)


def test_each_input_comes_from_the_file_or_from_the_given_data(tmp_path):
    path = networks.save(
        "two.onnx", "m (float[4] x, int64[4] n) => (float[4] y) { y = Gather (x, n) }"
    )
    model = load_model(str(path), inputs={"n": np.array([3, 2, 1, 0])})
    folder = save_samples(tmp_path / "samples", (4,))
    assert all(
        list(feed["n"]) == [3, 2, 1, 0] for feed in read(folder, model, ["n"]).judging.values()
    )
    with pytest.raises(InputError, match=r"no data for x, n.*\.npz"):
        read(folder, model)
    for number, file in enumerate(sorted(folder.iterdir())):
        np.savez(file.with_suffix(".npz"), x=np.load(file), n=np.full(4, number % 4, np.int32))
        file.unlink()
    assert all(len(set(feed["n"])) == 1 for feed in read(folder, model).judging.values())

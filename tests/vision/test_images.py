import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from farm.errors import InputError
from farm.networks.network import TensorSpec
from farm.vision import images
from farm.vision.images import Preprocessing

ORANGE = Image.new("RGB", (9, 5), (255, 102, 0))


def tensor(image, shape, dtype="float32", **options):
    target = images.image_input([TensorSpec("x", shape, dtype)])
    result = images.to_tensor(image, target, Preprocessing(**options))
    assert (result.shape, result.dtype, result.flags.c_contiguous) == (shape, dtype, True)
    return result


def reread(image, name="photo.png", **options):
    image.save(name, **options)
    return images.read_image(Path(name))


def test_colour_is_normalised_as_for_imagenet():
    expected = [(1 - 0.485) / 0.229, (0.4 - 0.456) / 0.224, -0.406 / 0.225]
    assert tensor(ORANGE, (2, 3, 4, 6))[1, :, 0, 0] == pytest.approx(expected)
    assert tensor(ORANGE, (1, 4, 6, 3))[0, 0, 0] == pytest.approx(expected)
    assert tensor(ORANGE, (3, 4, 6), channel_order="bgr")[:, 0, 0] == pytest.approx(expected[::-1])


@pytest.mark.parametrize(
    ("name", "expected"),
    [("0..1", [1, 0.4, 0]), ("-1..1", [1, -0.2, -1]), ("0..255", [255, 102, 0])],
)
def test_the_usual_ways_have_names(name, expected):
    assert tensor(ORANGE, (1, 4, 6, 3), pixels=name)[0, 0, 0] == pytest.approx(expected)


def test_a_number_replaces_its_part_of_a_usual_way():
    assert tensor(ORANGE, (1, 4, 6, 3), pixels="0..255", mean=[2])[0, 0, 0, 1] == 100


def test_the_mean_is_in_the_models_channel_order():
    caffe = {"mean": (104, 117, 123), "std": [1], "scale": 1, "channel_order": "bgr"}
    assert tensor(ORANGE, (1, 3, 4, 4), **caffe)[0, :, 0, 0].tolist() == [-104, -15, 132]


def test_integer_and_grey_inputs_are_not_centred():
    assert tensor(ORANGE, (1, 4, 4, 3), "uint8")[0, 0, 0].tolist() == [255, 102, 0]
    assert tensor(Image.new("RGB", (5, 5), (51, 51, 51)), (1, 1, 4, 4)) == pytest.approx(0.2)


@pytest.mark.parametrize(
    "options",
    [{"mean": (1, 2)}, {"std": (0,)}, {"scale": np.nan}, {"channel_order": "grb"}, {"pixels": "1"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match="--"):
        tensor(ORANGE, (1, 3, 4, 4), **options)


def test_a_model_with_no_single_image_input_is_refused():
    image, ids = TensorSpec("x", (1, 3, 8, 8), "float32"), TensorSpec("ids", (1, 8), "int64")
    for inputs in ([ids], [image, ids]):
        with pytest.raises(InputError, match=r"ids \(1x8\)"):
            images.image_input(inputs)


@pytest.mark.parametrize(
    ("mode", "colour", "seen"),
    [
        ("L", 51, (51, 51, 51)),
        ("I;16", 51 * 257, (51, 51, 51)),
        ("1", 1, (255, 255, 255)),
        ("RGBA", (10, 20, 30, 255), (10, 20, 30)),
        ("RGBA", (10, 20, 30, 0), (255, 255, 255)),
        ("LA", (0, 51), (204, 204, 204)),
    ],
)
def test_photos_are_read_as_a_viewer_shows_them(mode, colour, seen):
    assert reread(Image.new(mode, (4, 4), colour)).getpixel((0, 0)) == seen


@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *(("float32", white) for white in (1, 255, 65535)),
        *(("int32", white) for white in (255, 65535, 2**31 - 1)),
        *((dtype, white) for dtype in ("<u2", ">u2") for white in (255, 65535)),
    ],
)
def test_a_deep_tiff_keeps_its_greys(dtype, white):
    greys = Image.fromarray(np.array([[0, 0.2 * white, white]]).astype(dtype))
    assert np.asarray(reread(greys, "photo.tif"))[0, :, 0].tolist() == [0, 51, 255]


def test_an_unsigned_tiff_of_32_bits_keeps_its_greys():
    Image.fromarray(np.uint32([[0, 2**32 // 5, 2**32 - 1]]).view(np.int32)).save("photo.tif")
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, kind) for kind in (2, 1))  # SampleFormat
    Path("photo.tif").write_bytes(Path("photo.tif").read_bytes().replace(signed, unsigned))
    assert np.asarray(images.read_image(Path("photo.tif")))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("values", [[-1, 1], [0, 4], [0, np.nan], [0, 1e9]])
def test_a_tiff_whose_white_is_unclear_is_refused(values):
    with pytest.raises(InputError, match=r"photo\.tif has values from.*\.npy"):
        reread(Image.fromarray(np.float32([values])), "photo.tif")


def test_a_photo_is_turned_upright():
    upright = Image.new("RGB", (16, 32))
    upright.paste("white", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # the viewer turns it clockwise
    seen = reread(upright.transpose(Image.Transpose.ROTATE_90), "photo.jpg", exif=exif)
    assert seen.size == (16, 32)
    assert np.abs(np.asarray(seen, int) - np.asarray(upright)).max() < 8


def test_damaged_and_huge_images_are_refused(monkeypatch):
    Image.effect_noise((64, 64), 50).save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:999])
    Path("text.jpg").write_text("hello")
    for name, reason in [("cut.png", "damaged"), ("text.jpg", "damaged"), ("no.jpg", "No such")]:
        with pytest.raises(InputError, match=reason):
            images.read_image(Path(name))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match="megapixels"):
        images.read_image(Path("whole.png"))


def test_the_crop_is_central_and_in_the_inputs_proportions():
    target = images.image_input([TensorSpec("x", (1, 3, 224, 224), "float32")])
    columns = Image.fromarray(np.tile(np.arange(200, dtype=np.uint8), (80, 1)))
    crop = np.asarray(columns.crop(images.centre_frame(columns.size, target)))
    assert (crop.shape, crop[0, 0], crop[0, -1]) == ((70, 70), 65, 134)


def test_a_folder_gives_its_photos_but_not_earlier_results():
    for name in ("b.JPG", "a.png", "a.mask.png", "a.blend.png", "._a.png", "notes.txt"):
        Path(name).touch()
    assert [path.name for path in images.image_files(Path())] == ["a.png", "b.JPG"]
    Path("empty").mkdir()
    with pytest.raises(InputError, match="no images"):
        images.image_files(Path("empty"))

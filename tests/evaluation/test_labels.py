"""Label files as people save them."""

import numpy as np
import pytest
from PIL import Image

from farm.errors import InputError
from farm.evaluation.classes import class_numbers
from farm.vision import masks
from tests.support.evaluation import dataset, labels_of, write

PHOTOS = {"a.png": 0, "b c.png": 2, "7.png": 1}
NAMES = ["Tabby cat", "dog", "ant"]


@pytest.fixture
def photos():
    for name in PHOTOS:
        write(f"data/images/{name}")


@pytest.mark.parametrize(
    "text",
    [
        "a.png,0\nb c.png,2.000e+00\n7.png,1",
        "\ufeffFile;Label\r\n\r\nA.PNG;0\r\nb c.png;2,0\r\n7.png;1\r\n;\r\n",
        "sep=;\nMy photos\nclass\tfile\n0\timages\\a.png\n2\tC:\\x\\images\\b c.png\n1\t7.png",
        ',path,size,label\n0,./images/a.png,1,0.0\n1,"b c.png",1,2.0\n7,7.png,1,1.0\n',
        'a.png 0\n"b c.png"  2\n7.png 1\n# the end',
        "id, class\na, tabby_cat\nb c, ANT \n7, dog\nid, class\n7, Dog",
    ],
)
def test_a_table_gives_the_same_labels_however_it_is_saved(classifier, photos, text):
    write("data/Labels.CSV", text)
    assert labels_of(dataset(classifier, names=NAMES)) == PHOTOS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gone.png,0\na.png,1", "Line 1 of t.csv names gone.png, which is not in --data"),
        ("gone,1\na,1", "Line 1 of t.csv names gone,"),
        ("a.png,1\n7.png,3", "Line 2 of t.csv has the class 3, and the model's are 0 to 2"),
        ("a.png,1\n7.png,", "Line 2 of t.csv lacks"),
        ("a.png,1\nA.png,2", "a second class"),
        ("a.png,1,2\n7.png,0,1", "which column"),
        ("a.png,cat\n7.png,dog", "--labels"),
        ("a.png,1\n7.png,0\nb c.png,n/a", "Line 3 of t.csv has the class 'n/a'"),
        ("x,y\n1,2", "names none of the samples"),
        ("a.png,1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_in_a_table_is_named(classifier, photos, text, message):
    with pytest.raises(InputError, match=message):
        dataset(classifier, write("t.csv", text))


def test_photos_that_a_table_lacks_are_left_out_with_a_notice(classifier, photos):
    found = dataset(classifier, write("t.csv", "a.png,1"))
    assert labels_of(found) == {"a.png": 1}
    assert "2 of 3 samples have no label" in found.notices[0]


def test_accents_match_however_they_are_spelt(classifier):
    write("data/e\u0301.png")
    assert dataset(classifier, write("t.csv", "\u00c9.png,1")).example(0).label == 1


def test_a_name_that_fits_two_photos_needs_its_path(classifier):
    write("data/x/a.png")
    write("data/y/a.png")
    assert dataset(classifier, write("t.csv", "y/a.png,1")).example(0).file.parent.name == "y"
    with pytest.raises(InputError, match=r"could be x/a\.png or y/a\.png"):
        dataset(classifier, write("t.csv", "a.png,1"))


@pytest.mark.parametrize(
    ("folders", "names", "classes"),
    [
        (["2", "00"], None, [2, 0]),
        (["dog", "ant", "cat"], None, [2, 0, 1]),
        (["Dog", "tabby_cat"], NAMES, [1, 0]),
        (["ant"], NAMES, [2]),
        (["Dog", "ant", "cat"], None, None),  # Sorting may or may not heed the capital.
        (["monday", "tuesday"], None, None),
    ],
)
def test_folders_are_classes_where_their_numbers_are_clear(classifier, folders, names, classes):
    for at, folder in enumerate(folders):
        write(f"data/val/{folder}/{at}.jpg")
    found = dataset(classifier, names=names)
    if classes:
        assert labels_of(found) == {f"{at}.jpg": number for at, number in enumerate(classes)}
    else:
        assert not found.has_labels
        assert "--labels" in found.notices[0]


def test_imagenets_folders_are_known_by_their_order_or_by_a_list():
    ids = {f"n{number:08}": "" for number in range(1000)}
    assert class_numbers(ids, 1001, [])[0]["n00000004"] == 5
    listed = ["n00000001 tench, Tinca tinca", "n00000002 goldfish"]
    numbers, _ = class_numbers({"n00000002": "", "Tinca_tinca": ""}, 2, listed)
    assert numbers == {"n00000002": 1, "Tinca_tinca": 0}


def test_an_array_sample_holds_its_own_label(classifier):
    write("data/notes.txt")
    np.savez("data/a.npz", photo=np.zeros((3, 8, 8)), label=2)
    np.savez("data/b.npz", photo=np.zeros((3, 8, 8)))
    found = dataset(classifier)
    assert found.example(0).label == 2
    with pytest.raises(InputError, match=r"b\.npz has no `label`"):
        found.example(1)


@pytest.mark.parametrize("form", ["grey", "palette", "colours", "grey as RGB"])
@pytest.mark.parametrize("place", ["Masks/A.png", "images/a.mask.png", "images/a_mask.PNG"])
def test_a_mask_is_read_in_each_form_and_place(segmenter, form, place):
    classes = np.random.default_rng(0).choice([0, 1, 2, 255], (16, 24)).astype(np.uint8)
    image = Image.fromarray(classes) if "grey" in form else masks.colour_mask(classes, (24, 16))
    write("data/images/a.jpg")
    write(f"data/{place}", image if form in ("grey", "palette") else image.convert("RGB"))
    (label,) = labels_of(dataset(segmenter)).values()
    np.testing.assert_array_equal(label, classes)


def test_white_is_the_second_of_two_classes(binary_segmenter):
    write("data/a.jpg")
    write("masks/a.png", 255 * np.eye(16, 24))
    assert (dataset(binary_segmenter, "masks").example(0).label == np.eye(16, 24)).all()


def test_a_mask_of_another_shape_or_with_no_photo_is_refused(segmenter):
    write("data/a.jpg")
    write("data/masks/a.png", np.zeros((24, 16)))
    with pytest.raises(InputError, match="is 16x24, and its photo is 24x16"):
        dataset(segmenter).example(0)
    write("data/masks/b.png", np.zeros((24, 16)))
    with pytest.raises(InputError, match=r"b\.png, which is not in --data"):
        dataset(segmenter)


@pytest.mark.parametrize(
    "text",
    [
        "3 0.5 0.25 0.5 0.5",
        "\ufeff3.0\t0.5\t0.25\t0.5\t0.5\r\n\r\n",
        "3,0.5,0.25,0.5,0.5",
        "3, 0.5, 0.25, 0.5, 0.5",
        "3 0,5 0,25 0,5 0,5",
        "3 0.25 0 0.75 0.1 0.5 0.5",
    ],
)
def test_yolos_files_give_boxes_in_pixels(detector, text):
    write("data/images/val/a.jpg")
    write("data/images/val/empty.jpg")
    write("data/labels/val/A.TXT", text)
    write("data/labels/classes.txt", "cat")
    box = {"category_id": 3, "iscrowd": 0, "bbox": [6, 0, 12, 8]}
    assert labels_of(dataset(detector)) == {"a.jpg": [box], "empty.jpg": []}


@pytest.mark.parametrize("text", ["3 12 4 12 8", "cat 0.5 0.5 0.1 0.1", "0 0.5 0.5 0.1 0.1 0.9"])
def test_a_line_that_is_not_yolos_is_named(detector, text):
    write("data/a.jpg")
    write("data/a.txt", f"\n{text}")
    with pytest.raises(InputError, match=r"Line 2 of data/a\.txt"):
        dataset(detector)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": [{"id": 1, "file_name": "gone.jpg"}]}, r"gone\.jpg, which is not in --data"),
        ({"annotations": [{"image_id": 1, "category_id": 1}]}, "it lacks 'bbox'"),
        ({"annotations": [{"image_id": 2, "category_id": 1, "bbox": [0] * 4}]}, "a bad box"),
        ({"images": [{"id": 1, "file_name": "a.jpg", "width": 16, "height": 24}]}, "upright"),
    ],
)
def test_a_mistake_in_cocos_file_is_named(detector, change, message):
    write("data/a.jpg")
    coco = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": []}
    write("data/a.json", coco | {"categories": [{"id": 1, "name": "cat"}]} | change)
    with pytest.raises(InputError, match=message):
        dataset(detector).example(0)

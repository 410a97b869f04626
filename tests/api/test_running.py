"""`run` and `bench`, on real devices behind the real tracker."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import farm
from farm.coordinator.client import connect
from farm.rpc.vm import RemoteModel
from farm.settings import load_settings
from tests.support import farms, networks, onnxruntimes

# Each pixel's class is its strongest colour.
SEGMENTER = "g (float[1,3,8,12] x) => (float[1,3,8,12] y) { y = Conv (x, w) }"
CLASSIFIER = "g (float[1,3,8,8] x) => (float[1,3] y) { p = GlobalAveragePool (x) y = Flatten (p) }"
PAIR = """g (float[N,2] a, float[N,2] b) => (float[N,2] sum, float[N,2] product) {
    sum = Add (a, b)
    product = Mul (a, b)
}"""


@pytest.fixture(autouse=True)
def nothing_left():
    yield
    farms.assert_nothing_left()


def write_segmenter_and_photos():
    networks.save("m.onnx", SEGMENTER, {"w": np.eye(3, dtype="f").reshape(3, 3, 1, 1)})
    Path("photos").mkdir()
    Image.new("RGB", (30, 20), "lime").save("photos/green.jpg")
    Image.new("RGBA", (7, 9), "blue").save("photos/blue.png")


def assert_masks():
    assert np.asarray(Image.open("masks/green.mask.png")).tolist() == [[1] * 30] * 20
    assert np.asarray(Image.open("masks/blue.mask.png")).tolist() == [[2] * 7] * 9
    assert Image.open("masks/blue.blend.png").size == (7, 9)


def test_an_image_gets_labels_with_probabilities(cli):
    networks.save("m.onnx", CLASSIFIER)
    Image.new("RGB", (30, 20), (255, 51, 0)).save("orange.png")
    Path("names.txt").write_text("[bold]blue\ngreen\nred\n")
    pixels = ["--mean", "0", "--std", "0.5", "--scale", "1/255", "--channel-order", "BGR"]
    done = cli(
        "run", "m.onnx", "--image", "orange.png", "--labels", "names.txt", *pixels, "-o", "y.npy"
    )
    np.testing.assert_allclose(np.load("y.npy"), [[0, 0.4, 2]], atol=1e-5)
    assert [line.split() for line in done.stdout.splitlines()[1:4]] == [
        ["74.8%", "2", "red"],
        ["15.1%", "1", "green"],
        ["10.1%", "0", "[bold]blue"],
    ]


def test_a_folder_gets_masks_and_a_damaged_photo_is_reported(cli):
    write_segmenter_and_photos()
    Path("photos/cut.jpg").write_bytes(b"\xff\xd8")
    done = cli("run", "m.onnx", "--image", "photos", "-o", "masks", "--json", status=2)
    assert_masks()
    assert "1 of 3 images have no result" in done.stderr
    assert [each["mask"] for each in json.loads(done.stdout)["images"]] == [
        "masks/blue.mask.png",
        None,
        "masks/green.mask.png",
    ]


def test_arrays_go_in_and_out_by_name_on_the_running_coordinators_devices(cli):
    networks.save("m.onnx", PAIR)
    np.savez("in.npz", b=[[1, 2], [3, 4]], a=[[10, 20], [30, 40]])
    settings = farms.write_settings(farms.HERE | {"key": "desk"}).rename("elsewhere.yaml")
    with connect(load_settings(settings)):
        done = cli("run", "m.onnx", "--input", "in.npz", "-o", "out.npz", "--json")
    with np.load("out.npz") as saved:
        assert saved["sum"].tolist() == [[11, 22], [33, 44]]
        assert saved["product"].tolist() == [[10, 40], [90, 160]]
    result = json.loads(done.stdout)
    assert (result["key"], result["outputs"][1]["max"]) == ("desk", 160)


def test_an_answer_that_differs_from_onnx_runtimes_is_not_given(monkeypatch):
    run = RemoteModel.run
    monkeypatch.setattr(RemoteModel, "run", lambda *given: (run(*given)[0] + 0.01,))
    with pytest.raises(farm.FarmError, match="On here, the model is off by"):
        farm.run(networks.save("m.onnx", CLASSIFIER), output="y.npy")
    assert not Path("y.npy").exists()


def test_a_device_that_cannot_start_is_explained_without_waiting():
    farms.write_settings(farms.EMULATED_BOARD | {"emulator": "no-such-emulator"})
    with pytest.raises(farm.FarmError, match="no-such-emulator was not found"):
        farm.run(networks.save("m.onnx", CLASSIFIER))


def test_an_untuned_model_is_timed_beside_onnx_runtime(cli):
    done = cli("bench", networks.save("m.onnx", CLASSIFIER), "--runs", 3, "--profile")
    rows = [line.split("  ")[0] for line in done.stdout.splitlines()]
    assert {"Default", "ONNX Runtime", "Kernel and layers"} <= set(rows)
    assert "Tuned" not in rows
    assert "not tuned" in done.stderr


@pytest.mark.slow
@pytest.mark.timeout(2400)  # A cold cache has to compile the agent.
def test_an_emulated_board_gives_masks_and_no_claim_of_speed():
    write_segmenter_and_photos()
    board = farms.emulated_board(emulator=f"qemu-aarch64 -L {onnxruntimes.qemu_root()}")
    with connect(load_settings(farms.write_settings(board))):
        ran = farm.run("m.onnx", image="photos", output="masks")
        timed = farm.bench("m.onnx", runs=2)
    assert_masks()
    assert (ran.emulated, ran.outputs) == (True, {})
    assert timed.onnxruntime, timed.notices  # from the wheel for aarch64
    assert "nothing about speed" in timed.notices[-1]

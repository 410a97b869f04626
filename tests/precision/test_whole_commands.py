"""Photos, other CPUs, several shapes and loud input, from the options to what is built."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import farm
from farm.cli.precision_view import precision_lines
from farm.devices.local import local_class
from farm.planning import loading
from farm.planning.options import DEFAULTS
from farm.precision import mixed, mixing, summarising
from farm.precision.choice import Times
from farm.precision.recipe import Form
from farm.precision.survey import Survey
from farm.store.database import open_store
from tests.support import farms, networks
from tests.support.precision import save_samples

# At 3x3, Winograd in float16 would tie with int8 on Arm.
CNN = """net (float[1,3,16,16] data) => (float[1,32,16,16] y) {
    a = Conv <pads = [1,1,1,1]> (data, w1)  b = Relu (a)  y = Conv <pads = [2,2,2,2]> (b, w2) }"""
ROWS = """rows (float[n,256] x) => (float[n,256] y) {
    a = MatMul (x, w1)  b = Relu (a)  y = MatMul (b, w2) }"""
BOTH = {"x": [(4, 256), (48, 256)]}
INT8 = {"precision": "int8", "calibrate": "samples"}


@pytest.fixture
def photos():
    networks.save("net.onnx", CNN, {"w1": (32, 3, 3, 3), "w2": (32, 32, 5, 5)})
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(6, 16, 16, 3))):
        Path(f"samples/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels)).save(f"samples/{number % 2}/{number}.png")


@pytest.fixture
def rows():
    networks.save("rows.onnx", ROWS, {"w1": (256, 256), "w2": (256, 256)})
    folder = Path("samples")
    folder.mkdir()
    for shape in BOTH["x"]:
        save_samples(folder / str(shape[0]), shape)


def test_photos_need_pixels_and_the_summary_states_them(photos):
    with pytest.raises(farm.InputError, match="--pixels imagenet"):
        farm.tasks("net.onnx", **INT8)
    found = farm.tasks("net.onnx", preprocessing=farm.Preprocessing(pixels="0..255"), **INT8)
    assert dict(precision_lines(found)).items() >= {
        ("samples", "data from 0 to 255"),
        ("pixels", "--pixels 0..255 --channel-order rgb --fit stretch"),
    }


def test_shapes_take_one_mix_that_is_within_the_tolerance_at_each(rows, monkeypatch):
    def times(self, measured):
        speeds = {Form.FLOAT32: 1, Form.INT8: 0.5, Form.WEIGHTS8: 0.25}
        layers = self._study.layers
        return Times(
            {
                e.output: {f: s for f, s in speeds.items() if f in (Form.FLOAT32, *e.forms)}
                for e in layers
            }
        )

    def chosen(tolerance=0.05):
        options = {**DEFAULTS, **INT8, "shapes": BOTH, "tolerance": tolerance}
        with open_store() as store:
            (shapes,) = loading.make_specs(store, "rows.onnx", options, "local", [local_class()], 1)
        assert shapes[0].mix.recipe == shapes[1].mix.recipe
        assert all(spec.mix.noise <= tolerance for spec in shapes)
        assert summarising.NOT_SHARED not in shapes[1].notices
        return json.loads(shapes[0].mix.recipe)["forms"]

    monkeypatch.setattr(Survey, "times", times)
    for file in Path("samples/4").iterdir():
        np.save(file, np.load(file) / 1.5)  # Its own calibration would clip the other's samples.
    # Alone, the first shape would take 8-bit weights, which are only for a few rows.
    assert chosen() == {"a": "int8", "y": "int8"}
    for file in Path("samples/48").iterdir():
        np.save(file, np.load(file) / 20)  # so that the same steps are coarse at this shape only
    assert chosen() == {}
    assert chosen(tolerance=0.6) == {"a": "int8", "y": "int8"}


@pytest.mark.slow
def test_an_arm_build_chooses_again_from_this_machines_calibration(photos, cli):
    flags = "net.onnx", "--precision", "int8", "--threads", "1"
    cli("tune", *flags, "--calibrate", "samples", "--pixels", "-1..1", "--trials", "0")
    done = cli("build", *flags, "--target", "linux-aarch64-dotprod", "-o", "out")
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert "the quantisation error is an estimate" in done.stderr
    assert (manifest["precision"], manifest["judged_samples"]) == ("int8", 0)
    assert Form.INT7 not in manifest["work_shares"]
    assert manifest["input_ranges"] == {"data": [-1, 1]}
    assert manifest["preprocessing"]["pixels"] == "-1..1"

    other = cli("tasks", *flags, "--calibrate", "samples", "--pixels", "0..1")
    assert "not those of the stored calibration" in other.stderr
    stored, given, guessed = (
        farm.run("net.onnx", image="samples/0/0.png", threads=1, **options)
        for options in (
            {"precision": "int8"},
            {"precision": "int8", "preprocessing": farm.Preprocessing(pixels="-1..1")},
            {},
        )
    )
    assert np.array_equal(stored.outputs["y"], given.outputs["y"])
    assert ["is a guess" in str(each.notices) for each in (stored, guessed)] == [False, True]


@pytest.mark.slow
def test_a_night_gives_its_shapes_one_mix(rows, cli):
    job = {"model": "rows.onnx", "trials": 2, "shapes": {"x": ["4x256", "48x256"]}, **INT8}
    farms.write_settings(farms.emulated_board(), nightly=[job])
    cli("nightly")
    built = farm.build("rows.onnx", "both", precision="int8", shapes=BOTH)
    alone = farm.build("rows.onnx", "alone", precision="int8", shapes={"x": (48, 256)})
    assert (built.precision, summarising.NOT_SHARED in str(built.notices)) == ("int8", False)
    assert built.library_bytes < alone.library_bytes + 256 * 256


@pytest.mark.slow
def test_a_model_of_power_spectra_answers_loud_ones_in_float16():
    text = """spectra (float[64,256] x) => (float[64,256] y) {
        p = Abs (x)  m = MatMul (p, bands)  l = Log (m)  y = MatMul (l, w) }"""
    random = np.random.default_rng(0)
    bands, w = np.float32(random.uniform(size=(2, 256, 256)))
    networks.save("m.onnx", text, {"bands": bands, "w": w - np.float32(0.5)})
    built = farm.build("m.onnx", "out", precision="float16", threads=1)
    assert built.checked
    assert "1 of the layers stay in float32" in str(built.notices)
    loud = np.float32(1e7 * random.uniform(size=(64, 256)))
    with farm.load("out") as model:
        np.testing.assert_allclose(model(loud), np.log(loud @ bands) @ (w - 0.5), atol=0.5)


@pytest.mark.slow
def test_faint_samples_give_a_library_that_refuses_only_the_users_loud_input(monkeypatch):
    text = """amplifier (float[8,64] x) => (float[8,64] y) {
        a = Add (x, gain)  b = Mul (a, x)  y = MatMul (b, w) }"""
    networks.save("m.onnx", text, {"gain": np.float32([1e6]), "w": (64, 64)})
    for file in save_samples(Path("samples"), (8, 64)).iterdir():
        np.save(file, np.load(file) / 1e6)
    halves = Times({"y": {Form.FLOAT32: 1, Form.FLOAT16: 0.5}})
    monkeypatch.setattr(Survey, "times", lambda *given: halves)
    # With no evidence, as when the mix comes from the database.
    monkeypatch.setattr(mixing, "mixed_model", lambda *given: mixed.mixed_model(*given[:2]))
    options = {"precision": "float16", "calibrate": "samples", "threads": 1}
    assert farm.run("m.onnx", **options).precision == "float16"
    with pytest.raises(farm.FarmError, match=r"overflowed float16 on the given input.*--calibrate"):
        farm.run("m.onnx", inputs={"x": np.ones((8, 64), np.float32)}, **options)

"""`farm eval`, on real devices behind the real tracker."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import datasets, linear_model, metrics

import farm
from farm.providers import packages
from farm.rpc.vm import RemoteModel
from tests.support import farms, networks
from tests.support.evaluation import COLOURS, PLAIN_PIXELS, colour_classifier, write


@pytest.fixture(autouse=True)
def nothing_left():
    yield
    farms.assert_nothing_left()


def write_digits():
    """A linear classifier of UCI's handwritten digits, and 300 that it has not seen."""
    pixels, truth = datasets.load_digits(return_X_y=True)
    pixels = pixels.astype("f") / 16
    fit = linear_model.RidgeClassifier().fit(pixels[300:], truth[300:])
    text = "g (float[1,64] x) => (float[1,10] y) { y = Gemm <transB = 1> (x, w, b) }"
    networks.save("m.onnx", text, {"w": fit.coef_.astype("f"), "b": fit.intercept_.astype("f")})
    Path("data").mkdir()
    for at in range(300):
        np.savez(f"data/{at}.npz", x=pixels[at], label=truth[at])
    return truth[:300], fit.decision_function(pixels[:300])


def test_the_command_gives_scikit_learns_accuracy(cli):
    truth, scores = write_digits()
    found = json.loads(cli("eval", "m.onnx", "--data", "data", "--json").stdout)
    accuracy = metrics.accuracy_score(truth, scores.argmax(1))
    assert (found["samples"], found["metric"]) == (300, "top-1")
    assert found["accuracy"] == found["float32_accuracy"] == accuracy
    assert found["scores"][1]["value"] == metrics.top_k_accuracy_score(truth, scores, k=5)
    assert found["noise"] < 1e-5


@pytest.mark.slow
def test_a_mix_is_compared_with_float32_on_every_sample_by_the_users_metric():
    text = """g (float[1,32,8,8] x) => (float[1,4096] scores) {
        wide = Conv <pads = [1,1,1,1]> (x, w)
        scores = Flatten (wide)
    }"""
    networks.save("m.onnx", text, {"w": (64, 32, 3, 3)})
    random = np.random.default_rng(0)
    for folder, count in (("calibration", 16), ("data", 60)):
        Path(folder).mkdir()
        for at in range(count):
            loudness = 8 if (folder, at) == ("data", 41) else 1
            np.save(f"{folder}/{at}.npy", loudness * random.normal(size=(32, 8, 8)))
    seen = {}

    def first_score(outputs, sample):
        seen.setdefault(sample.file.name, []).append(outputs["scores"])
        return outputs["scores"][0, 0]

    options = {"precision": "int8", "calibrate": "calibration"}
    result = farm.evaluate("m.onnx", "data", metric=first_score, **options)
    ours, exact = np.stack(list(seen.values()), axis=1)
    assert (result.precision, result.compared_samples, result.metric) == ("int8", 60, "first_score")
    assert result.noise == pytest.approx(np.sqrt(np.mean((ours - exact) ** 2)) / exact.std(), 1e-4)
    assert result.accuracy == pytest.approx(ours[:, 0, 0].mean(), abs=1e-6)
    assert result.float32_accuracy == pytest.approx(exact[:, 0, 0].mean(), abs=1e-6)
    assert result.agreement == np.mean(ours.argmax(2) == exact.argmax(2))
    assert result.most_changed[0].sample == Path("data/41.npy")
    assert 0.9 < result.cosine < 1
    assert result.noise > result.tolerance > result.calibration_noise
    assert "over the tolerance" in result.notices[-1]


@pytest.mark.slow
def test_all_devices_take_part_and_a_lost_one_loses_no_sample(monkeypatch):
    colour_classifier("m.onnx")
    for at in range(320):
        write(f"data/{at % 3}/{at}.png", COLOURS[(at + (at < 32)) % 3])
    farms.write_settings(*(farms.HERE | {"name": name, "threads": 1} for name in "ab"))
    run, calls = RemoteModel.run, []

    def failing(remote, *arguments):
        calls.append(remote)
        if len(calls) == 100:
            remote._session.abort()
        return run(remote, *arguments)

    monkeypatch.setattr(RemoteModel, "run", failing)
    steps = []
    result = farm.evaluate(
        "m.onnx", "data", preprocessing=PLAIN_PIXELS, on_progress=lambda *step: steps.append(step)
    )
    assert (result.samples, result.accuracy, result.devices) == (320, 0.9, ("a", "b"))
    assert steps == [(done, 320) for done in range(0, 321, 16)]


@pytest.mark.slow
def test_a_named_target_runs_under_qemu(cli):
    farms.emulated_board()
    colour_classifier("m.onnx")
    for at in range(4):
        write(f"data/{at % 3}/{at}.png", COLOURS[at % 2])
    done = cli("eval", "m.onnx", "--data", "data", "--target", "linux-aarch64", "--pixels", "0..1")
    assert "qemu-aarch64" in done.stdout
    assert "top-1: 50.00%" in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not packages.installed("onnxruntime_qnn"), reason="it needs the extra qnn")
def test_the_emulated_hexagon_is_scored_beside_float32(cli):
    truth, scores = write_digits()
    done = cli("eval", "m.onnx", "--data", "data", "--backend", "qnn", "--calibrate", "data")
    (row,) = (line.split() for line in done.stdout.splitlines() if line.startswith("top-1"))
    accuracy = metrics.accuracy_score(truth, scores.argmax(1))
    assert row[2] == f"{accuracy:.2%}"
    assert float(row[1].rstrip("%")) == pytest.approx(100 * accuracy, abs=2)
    assert "(emulated)" in done.stdout
    assert "changed most" in done.stdout

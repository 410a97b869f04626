"""`farm check` on a real local device, and with none."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import farm
from farm.gate.entrants import Entrant, change_of_answers
from farm.planning.options import DEFAULTS
from farm.verify import limits
from tests.support import farms, networks
from tests.support.gating import labelled_samples, linear_classifier


@pytest.fixture(autouse=True)
def models():
    farms.write_settings(farms.HERE | {"threads": 1})
    linear_classifier("net.onnx")
    linear_classifier("wrecked.onnx", seed=1)
    labelled_samples("data")


def statuses(result):
    return {verdict.subject: verdict.status for verdict in result.verdicts}


def test_wrecked_weights_miss_and_leave_no_history(cli):
    flags = "--data", "data", "--min-accuracy", 0.9, "--max-latency-ms", 1e4, "--max-size-mb", 1e-3
    files = "--markdown", "check.md", "--junit", "check.xml"
    done = cli("check", "wrecked.onnx", *flags, *files, "--sustain", "0.2s", "--json", status=3)
    result = json.loads(done.stdout)
    assert {each["subject"]: each["status"] for each in result["verdicts"]} == {
        "latency": "passed",
        "sustained latency": "passed",
        "size": "missed",
        "accuracy": "missed",
    }
    assert result["accuracy"] < 0.5 and result["sustained"]["seconds"] >= 0.2
    assert Path("check.md").read_text().startswith("### wrecked missed 2 limits on local\n")
    assert ElementTree.parse("check.xml").getroot().get("failures") == "2"
    assert not farm.results().results
    farms.assert_nothing_left()


@pytest.mark.slow
def test_a_model_is_held_to_its_baseline(cli):
    loose = {"baseline": "net.onnx", "max_growth": 3}  # Other tests share these cores.
    same = farm.check("net.onnx", data="data", max_memory_mb=100, **loose)
    assert same.passed and same.accuracy == same.baseline_accuracy == 1
    assert len(same.verdicts) == 5 and same.latency_ms > 0 and same.baseline_latency_ms > 0
    wrecked = farm.check("wrecked.onnx", **loose)
    assert not wrecked.passed and statuses(wrecked)["change of answers"] == "missed"

    text = "net (float[512,1024] x) => (y) { y = MatMul (x, w) }"
    networks.save("heavy.onnx", text, {"w": (1024, 512)})
    shown = cli("check", "heavy.onnx", "--baseline", "net.onnx", status=3).stdout
    assert shown.startswith("heavy missed 3 limits on local, against net\n") and "skipped" in shown
    assert farm.bench("net.onnx", runs=5, sustain=0.2).sustained.last_ms > 0
    farms.assert_nothing_left()


@pytest.mark.slow
def test_a_target_needs_no_device():
    options = {"target": "linux-x86_64", "baseline": "net.onnx", "max_memory_mb": 1e-3}
    result = farm.check("wrecked.onnx", data="data", max_growth=10, **options)
    assert statuses(result) == {
        "memory": "missed",
        "latency over baseline": "skipped",
        "size beside baseline": "passed",
        "estimated memory beside baseline": "passed",
        "accuracy beside baseline": "missed",
    }
    assert "For 10%, give 0.1." in " ".join(result.notices)
    assert result.latency_ms is None and result.checked_on == "the host"


def test_without_labels_retrained_weights_pass_and_wrecked_or_dead_ones_miss():
    def verdict(file, **options):
        ours, theirs = (
            Entrant(f, DEFAULTS | options, None, None, None) for f in (file, "net.onnx")
        )
        change, samples = change_of_answers(ours, theirs)
        return limits.judge_change(change, limits.Limits(), samples)

    assert verdict(linear_classifier("retrained.onnx", drift=0.6)).status == "passed"
    text = "net (float[1,256] x) => (float[1,64] y) { y = MatMul (x, w) }"
    dead = networks.save("dead.onnx", text, {"w": np.zeros((256, 64), "f")})
    assert verdict(dead).status == "missed"
    wrecked = verdict("wrecked.onnx", precision="int8", calibrate="data")
    assert wrecked.status == "missed"
    assert wrecked.note.startswith("on 8 samples") and "labelled --data" in wrecked.note


def test_pixels_are_not_guessed():
    Path("photos").mkdir()
    Image.new("RGB", (24, 24)).save("photos/black.png")
    with pytest.raises(farm.InputError, match=r"would spoil the verdicts\. Give --pixels"):
        farm.check(networks.small_cnn("cnn.onnx"), data="photos")


def test_large_values_in_an_output_hide_no_wrecked_part():
    text = "net (float[1,64] x) => (y) { s = MatMul (x, w)  y = Concat <axis = 1> (boxes, s) }"
    entrants = []
    for seed in (0, 1):
        scores = np.random.default_rng(seed).standard_normal((64, 64), "f")
        weights = {"w": scores, "grid": 1e3 * np.eye(64, dtype="f")}
        file = networks.save(
            f"{seed}.onnx", text.replace("{", "{ boxes = MatMul (x, grid)"), weights
        )
        entrants.append(Entrant(file, DEFAULTS, None, None, None))
    assert change_of_answers(*entrants)[0] > 1


@pytest.mark.slow
def test_int8_is_held_to_its_tolerance_on_other_data():
    text = "net (float[1,32,8,8] x) => (y) { y = Conv <pads = [2,2,2,2]> (x, w) }"
    networks.save("net.onnx", text, {"w": (64, 32, 5, 5)})  # too wide for Winograd, so int8 wins
    for folder, scale in (("usual", 1), ("bright", 50)):
        Path(folder).mkdir()
        for seed in range(16):
            np.save(
                f"{folder}/{seed}.npy",
                scale * np.random.default_rng(seed).random((1, 32, 8, 8), "f"),
            )
    int8 = {"target": "linux-aarch64-dotprod", "precision": "int8", "calibrate": "usual"}
    usual = farm.check("net.onnx", data="usual", **int8)
    assert (statuses(usual), usual.work_shares) == ({"quantisation error": "passed"}, {"int8": 1})
    assert statuses(farm.check("net.onnx", data="bright", **int8)) == {
        "quantisation error": "missed"
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "android-arm64", "max_latency_ms": 5}, "Latency takes a device"),
        ({"min_accuracy": 0.5}, "needs --data with labels"),
        ({"max_growth": 0.5}, "need --baseline"),
        ({"baseline": "net.onnx", "max_accuracy_drop": 1}, "One point is 0.01"),
        ({"sustain": 7200}, "at most an hour"),
        ({"baseline": "absent.onnx"}, "The baseline: .*absent.onnx"),
    ],
)
def test_a_limit_that_cannot_be_judged_is_refused(options, message):
    with pytest.raises(farm.InputError, match=message):
        farm.check("net.onnx", **options)

"""Nights against real local devices."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from farm.api.results import results
from farm.host import paths
from farm.nightly import jobs
from farm.nightly.process import JobSpec, run_job
from farm.settings import load_settings
from tests.support import farms, networks
from tests.support.gating import labelled_samples, linear_classifier
from tests.support.tools import require
from tests.support.webhook import receiving

pytestmark = pytest.mark.slow
ONE = {**farms.HERE, "name": "one", "key": "a", "threads": 1}
TWO = {**farms.HERE, "name": "two", "key": "b", "threads": 1}
# Beside other tests the same work can take twice as long, so these differ by much more.
HEAVY, MEDIUM, LIGHT = 2048, 128, 4


def write_product(name, rows, columns=256):
    text = f"net (float[{rows},256] x) => (float[{rows},{columns}] y) {{ y = MatMul (x, w) }}"
    networks.save(name, text, {"w": (256, columns)})


def job(name, key, **budget):
    return {"model": f"{name}.onnx", "key": key, **(budget or {"trials": 2})}


def test_three_nights_with_a_broken_job_and_a_slowdown(cli):
    def night(status):
        done = cli("nightly", "--out", "out", "--json", status=status)
        document = json.loads(done.stdout)
        assert json.loads(Path("out/nightly.json").read_text())["results"] == document["results"]
        return {result["model"]: result for result in document["results"]}, done.stderr

    old_log = paths.home() / "logs/nightly/removed.a.log"
    old_log.parent.mkdir(parents=True)
    old_log.touch()
    os.utime(old_log, (0, 0))
    with receiving(status=500) as (url, received):
        planned = [job("broken", "a"), job("victim", "a"), job("other", "b")]
        farms.write_settings(ONE, TWO, nightly=planned, webhook=url)
        Path("broken.onnx").write_text("not a model")
        write_product("victim.onnx", HEAVY)
        write_product("other.onnx", HEAVY, 128)
        first, messages = night(status=1)
        assert {name: result["status"] for name, result in first.items()} == {
            "broken": "failed",
            "victim": "done",
            "other": "done",
        }
        assert "broken.onnx" in first["broken"]["error"]
        assert "warning: The webhook failed" in messages and not old_log.exists()

        # The job that breaks now has a good library, which must stay.
        kept = Path("out", first["other"]["library"])
        good = kept.read_bytes()
        farms.write_settings(ONE, TWO, nightly=planned[1:], webhook=url)
        Path("other.onnx").write_text("not a model")
        write_product("victim.onnx", MEDIUM)
        second, _ = night(status=1)
        assert (second["victim"]["status"], second["victim"]["regression"]) == ("done", None)
        assert kept.read_bytes() == good

        write_product("victim.onnx", HEAVY)
        write_product("other.onnx", LIGHT, 128)
        third, _ = night(status=3)

    assert third["other"]["regression"] is None and kept.read_bytes() != good
    assert third["victim"]["regression"]["changes"][0].startswith("the model (")
    assert "victim on a" in received[-1]["text"] and received[-1]["text"].count("REGRESSION") == 1
    runs = {result.model: (result.runs, bool(result.regression)) for result in results().results}
    assert runs == {"other": (2, False), "victim": (5, True)}
    assert "slower than on earlier nights" in Path("out/report.html").read_text()
    assert json.loads(kept.with_name("manifest.json").read_text())["checked"]
    assert not list(Path("out").rglob(".*"))
    farms.assert_nothing_left()


def test_a_library_that_misses_a_limit_is_not_published(cli):
    def night(status):
        done = cli("nightly", "--job", "scorer", "--out", "out", "--json", status=status)
        (result,) = json.loads(done.stdout)["results"]
        return result, done.stderr

    gated = {"data": "data", "min_accuracy": 0.9, "bundle": True, "name": "scorer"}
    farms.write_settings(ONE, nightly=[job("net", "a") | gated, job("absent", "a")])
    labelled_samples("data")
    linear_classifier("net.onnx")
    good, _ = night(status=0)
    (library,) = Path("out").rglob("libscorer.so")
    published = library.read_bytes()
    assert good["accuracy"] == 1 and Path("out", good["library"]).read_bytes() == published

    linear_classifier("net.onnx", seed=1)
    wrecked, summary = night(status=3)
    assert (wrecked["status"], wrecked["library"]) == ("done", None)
    assert "1 missed a limit" in summary and "MISSED: accuracy is " in summary
    assert library.read_bytes() == published

    del gated["min_accuracy"]
    farms.write_settings(ONE, nightly=[job("net", "a", trials=1) | gated])
    unjudged, summary = night(status=1)
    assert unjudged["library"] is None and "Give it `min_accuracy` or `baseline`" in summary
    assert library.read_bytes() == published
    farms.assert_nothing_left()


def test_each_shape_is_held_to_the_baseline_and_the_limits(cli):
    def night(seed, status):
        weights = np.random.default_rng(seed).normal(0, 0.1, (256, 256)).astype("f")
        networks.save("net.onnx", text, {"w": weights})
        if not Path("old.onnx").exists():
            networks.save("old.onnx", text, {"w": 1.1 * weights})
        done = cli("nightly", "--out", "out", "--json", status=status, timeout=600)
        return json.loads(done.stdout)["results"]

    text = "net (float[n,256] x) => (float[n,256] y) { y = MatMul (x, w) }"
    Path("data").mkdir()
    for number, rows in enumerate([4, 48] * 8):
        np.save(f"data/{number}.npy", np.random.default_rng(number).random((rows, 256), "f"))
    gated = {"baseline": "old.onnx", "data": "data", "max_growth": 99, "max_size_mb": 1}
    gated |= {"shapes": {"x": ["4x256", "48x256"]}, "precision": "int8", "calibrate": "data"}
    farms.write_settings(ONE, nightly=[job("net", "a", trials=1) | gated])
    first, second = night(seed=0, status=0)
    assert first["library"] == second["library"] and first["shapes"] != second["shapes"]
    for result in (first, second):
        (change,) = (each for each in result["verdicts"] if each["subject"] == "change of answers")
        assert change["value"] == pytest.approx(0.1, abs=0.02) and change["note"] == "on 8 samples"
    published = Path("out", first["library"]).read_bytes()

    assert [result["library"] for result in night(seed=1, status=3)] == [None, None]
    assert Path("out", first["library"]).read_bytes() == published
    farms.assert_nothing_left()


def start_long_night():
    networks.small_cnn("net.onnx")
    farms.write_settings(ONE, nightly=[job("net", "a", time="1h")])
    command = [sys.executable, "-m", "farm", "nightly"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_second_nightly_leaves_and_an_ended_one_leaves_nothing(cli, ending):
    with start_long_night() as first:
        try:
            assert first.stderr.readline() == "Starting net on a\n"
            first.send_signal(signal.SIGSTOP)  # so that it can't finish first
            assert "already running" in cli("nightly", status=1).stderr
        finally:
            first.send_signal(ending)
            first.send_signal(signal.SIGCONT)
        assert first.wait(120) == (130 if ending == signal.SIGTERM else -ending)
    farms.assert_nothing_left()


def test_a_job_that_outlasts_the_night_is_stopped():
    networks.small_cnn("net.onnx")
    settings = farms.write_settings(ONE, nightly=[job("net", "a", time="1h")])
    (planned,) = jobs.plan_jobs(load_settings(settings))
    spec = JobSpec(planned, 3600, settings, None)
    (result,) = run_job(spec, Path("log"), time.time() + 0.5, threading.Event())
    assert (result.status, result.log) == ("failed", "log")
    assert "The night ended" in result.error
    farms.assert_nothing_left()


def test_systemd_accepts_the_units():
    units = sorted((Path(__file__).parents[2] / "scripts/systemd").iterdir())
    done = subprocess.run([require("systemd-analyze"), "verify", *units], capture_output=True)
    assert (done.returncode, len(units)) == (0, 3)
    assert b"farm" not in done.stdout + done.stderr

"""`farm compare` and `farm build --best`, on this machine."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.comparing import contest
from farm.comparing.commands import Commands
from farm.devices.local import local_class
from farm.frontend.loading import load_model
from farm.ir.target import Target
from farm.planning.options import DEFAULTS
from farm.store.database import open_store
from farm.toolchains.ndk import ndk_toolchain
from tests.support import farms, networks, onnxruntimes, shipped
from tests.support.ndk import make_ndk
from tests.support.records import comparison, way_timing
from tests.support.tools import require

TEXT = "g (float[n,256] x) => (float[n,256] y) { y = MatMul (x, w) }"
SHAPE = ("--shape", "x=256x256")


@pytest.fixture
def model():
    return str(networks.save("net.onnx", TEXT, {"w": (256, 256)}))


def save_samples():
    Path("samples").mkdir()
    for number, array in enumerate(np.random.default_rng(0).normal(size=(8, 256, 256))):
        np.save(f"samples/{number}.npy", array.astype("f"))


def manifest(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


@pytest.mark.slow
def test_every_way_is_timed_and_the_best_is_built_by_its_command_and_by_best(cli, model):
    save_samples()
    farms.write_settings(farms.HERE | {"threads": 2})
    asked = "compare", model, *SHAPE, "--calibrate", "samples", "--cpu-only", "--time", "20s"
    found = json.loads(cli(*asked, "--json").stdout)
    rows = found["results"]
    assert {(r["runtime"], r["allowed_precision"], r["threads"]) for r in rows} == {
        (runtime, precision, threads)
        for runtime in ("farm", "onnxruntime")
        for precision in ("float32", "int8")
        for threads in (1, 2)
    }
    assert [row["recommended"] for row in rows] == [True] + [False] * 7
    timed = [row for row in rows if row["latency_ms"]]
    # Whether int8 is any faster is this machine's affair.
    assert all("stays in float32" in row["problem"] for row in rows if row not in timed)
    for row in timed:
        assert row["latency_ms"] <= row["p90_ms"] and row["noise"] <= 0.05
        assert all(row[name] > 0 for name in ("cpu_ms", "load_ms", "library_bytes"))
        assert bool(row["noise"]) == (row["precision"] == "int8")
    assert rows[0]["latency_ms"] <= 1.03 * min(r["latency_ms"] for r in timed if r["finalist"])
    assert json.loads(cli("report", "--json").stdout)["comparisons"] == found["comparisons"]

    ours = next(row for row in timed if row["runtime"] == "farm")
    assert "--calibrate" not in ours["command"]
    cli(*shlex.split(ours["command"])[1:])
    cli("build", model, *SHAPE, "--best", "-o", "best")
    assert manifest("best") == manifest("out")
    assert [manifest("best")[name] for name in ("threads", "precision", "noise")] == [
        ours["threads"],
        ours["precision"],
        pytest.approx(ours["noise"], rel=0.01),
    ]
    cli(*shlex.split(next(r["command"] for r in timed if "export" in (r["command"] or "")))[1:])
    assert Path("net-onnxruntime.onnx").stat().st_size < Path(model).stat().st_size / 2
    farms.assert_nothing_left()


@pytest.mark.slow
def test_a_crash_rules_out_one_way_and_files_that_are_too_large_take_turns(model, monkeypatch):
    own = {"local": {"library": str(onnxruntimes.faulty(crashes_after=0))}}
    farms.write_settings(farms.HERE | {"threads": 2}, onnxruntime=own)
    monkeypatch.setattr(contest, "_MOST_BYTES", 1)
    found = farm.compare(model, shapes={"x": (8, 256)}, time=1, cpu_only=True)
    assert [(way.runtime, way.finalist) for way in found.results] == [
        *[("farm", True)] * 2,
        *[("onnxruntime", False)] * 2,
    ]
    assert "crashed" in found.results[-1].problem and not found.errors
    assert "int8 was not tried" in " ".join(found.comparisons[0].notices)


@pytest.mark.slow
def test_a_nightly_comparison_holds_its_best_way_to_the_limits_and_publishes_it(cli, model):
    job = {
        "model": model,
        "compare": True,
        "time": "1s",
        "shapes": {"x": "8x256"},
        "max_size_mb": 1,
    }
    farms.write_settings(farms.HERE | {"threads": 1}, nightly=[job])
    (result,) = json.loads(cli("nightly", "--out", "out", "--json").stdout)["results"]
    assert result["recommendation"].startswith("Ship farm")
    assert "missed" not in {verdict["status"] for verdict in result["verdicts"]} != set()
    assert manifest(Path("out", result["library"]).parent)["backend"] == result["backend"]
    assert result["library"].startswith("net-8x256-compare/local/")
    (stored,) = json.loads(Path("out/report.json").read_text())["comparisons"]
    assert stored["ways"][-1]["problem"].endswith("are over --max-size-mb 1.")


@pytest.mark.slow
def test_an_emulated_hexagon_is_checked_and_never_recommended(model):
    pytest.importorskip("onnxruntime_qnn")
    save_samples()
    farms.write_settings(farms.HERE | {"threads": 1})
    options = {"shapes": {"x": (256, 256)}, "calibrate": "samples", "backend": "qnn"}
    on_npu = [w for w in farm.compare(model, time=1, **options).results if w.backend == "qnn"]
    assert on_npu[0].precision == "int8" and 0 < on_npu[0].noise <= 0.05
    assert all("emulated" in way.problem and not way.latency_ms for way in on_npu)


@pytest.mark.slow
def test_each_class_gets_a_table_and_one_without_onnx_runtime_says_so(cli, model):
    require("qemu-arm")
    board = {
        "name": "board",
        "emulator": "qemu-arm -L /usr/arm-linux-gnueabihf",
        "target": {
            "mtriple": "armv7-unknown-linux-gnueabihf",
            "mcpu": "cortex-a7",
            "mattr": ["+neon"],
        },
    }
    farms.write_settings(here := farms.HERE | {"threads": 1}, here | board)
    asked = "compare", model, "--shape", "x=8x256", "--cpu-only", "--time", "40s"
    text = " ".join(cli(*asked, timeout=farms.COLD_BUILD_SECONDS).stdout.split())
    assert text.count("The ways to run net on local") == text.count("farm build net.onnx") == 2
    assert text.count("There is no ONNX Runtime") == text.count("board is emulated") == 1
    assert not any(result.emulated for result in farm.results().results)


def store_comparison(model, *ways):
    identity = load_model(model, {"x": (8, 256)}).identity
    with open_store() as store:
        store.add(comparison(*ways, model=identity, device_class=local_class().id))


def test_best_builds_farms_best_way_and_says_that_onnx_runtime_won(model):
    shapes = {"x": (8, 256)}
    with pytest.raises(farm.InputError, match="Run `farm compare` with --key local first"):
        farm.build(model, "out", best=True, shapes=shapes)
    store_comparison(model, way_timing(1.0, runtime="onnxruntime"), way_timing(2.0, threads=3))
    built = farm.build(model, "out", best=True, shapes=shapes)
    assert built.threads == manifest("out")["threads"] == 3
    assert "recommends ONNX Runtime cpu float32, 1 thread" in " ".join(built.notices)


@pytest.mark.slow
def test_in_an_aar_each_class_has_its_own_way(model, tmp_path, monkeypatch):
    require("javac")
    monkeypatch.setenv("ANDROID_NDK_HOME", str(ndk := make_ndk(tmp_path / "ndk")))
    loaded = load_model(model, shapes := {"x": (8, 256)})
    ways = {"cortex-a76": way_timing(1.0, 3), "neoverse-n1": way_timing(1.0, 1, "float16")}
    with open_store() as store:
        for cpu, way in ways.items():
            store.save_class(shipped.phone_class(cpu, cpu, f"41:{shipped.PARTS[cpu]:x}"), "android")
            store.add(comparison(way, model=loaded.identity, device_class=cpu))
    built = farm.build(model, "out", key="android", best=True, aar=True, shapes=shapes)
    assert (
        "For neoverse-n1: The best of farm's ways is farm cpu float16, 1 thread." in built.notices
    )

    toolchain = ndk_toolchain(Target(shipped.ARM64), ndk)
    folder = shipped.unpack(built.aar, toolchain, loaded, tmp_path / "phone")
    for cpu, way in ways.items():
        picked, answer = shipped.run_emulated(folder, cpu)
        assert cpu in picked and f"{way.way.threads} threads" in picked
        assert answer == pytest.approx(loaded.reference_outputs[0].ravel(), abs=0.02)


@pytest.mark.parametrize("choice", [{"threads": 2}, {"precision": "int8"}, {"untuned": True}])
def test_best_takes_no_other_choice(model, choice):
    with pytest.raises(farm.InputError, match=f"Leave out --{next(iter(choice))}"):
        farm.build(model, "out", best=True, **choice)


def test_a_command_keeps_the_options_and_loses_the_secrets_of_an_address(model):
    pixels = farm.Preprocessing(mean=(-1.0, 2.0), channel_order="bgr")
    options = DEFAULTS | {"shapes": {"x": (8, 256)}, "calibrate": "a b", "preprocessing": pixels}
    commands = Commands(model, load_model(model, options["shapes"]), options, None)
    commands = replace(commands, source="https://me:secret@example.org/net.onnx?token=secret")
    assert shlex.join(commands.export("qnn")) == (
        "export https://example.org/net.onnx --shape x=8x256 --for qnn --calibrate 'a b' "
        "--mean=-1.0,2.0 --channel-order=bgr -o net-qnn.onnx"
    )

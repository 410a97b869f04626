"""--backend qnn on Qualcomm's emulated Hexagon, and --backend vitis on a stand-in."""

import json
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.coordinator.client import connect
from farm.providers import packages
from farm.providers.installation import Installation
from farm.providers.remote import RemoteOnnxModel
from farm.settings import load_settings
from tests.support import farms, networks, onnxruntimes

needs_hexagon = pytest.mark.skipif(
    not any(each.name == "libHtpPrepare.so" for each in packages.installed("onnxruntime_qnn")),
    reason="the emulated Hexagon is for x86-64, and comes with the extra qnn",
)

QUANTISED = """g (float[1,8] x) => (float[1,8] y) {
    xq = QuantizeLinear (x, scale, zero)
    xd = DequantizeLinear (xq, scale, zero)
    wd = DequantizeLinear (w, scale, zero)
    product = MatMul (xd, wd)
    pq = QuantizeLinear (product, scale, zero)
    pd = DequantizeLinear (pq, scale, zero)
    [last] y = Sinh (pd)
}"""


@pytest.fixture(autouse=True)
def nothing_left():
    yield
    farms.assert_nothing_left()


def model_and_samples():
    Path("samples").mkdir()
    random = np.random.default_rng(0)
    for number in range(8):
        np.save(f"samples/{number}.npy", random.standard_normal((1, 3, 24, 24), "f"))
    return networks.small_cnn("m.onnx")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: farm.build("m.onnx", "out", backend="qnn"), "`farm export --for qnn` writes"),
        (lambda: farm.run("m.onnx", backend="qnn", precision="float16"), "its own widths"),
        (lambda: farm.bench("m.onnx", backend="vitis", profile=True), "an NPU has none"),
    ],
)
def test_options_that_an_npu_cannot_take_are_refused(call, message):
    with pytest.raises(farm.InputError, match=message):
        call()


@needs_hexagon
@pytest.mark.slow
def test_a_quantised_file_runs_as_it_is_and_nodes_on_the_cpu_are_named():
    weights = {"w": (128 + 20 * np.eye(8)).astype("u1"), "scale": np.float32(0.05)}
    model = networks.save("q.onnx", QUANTISED, weights | {"zero": np.uint8(128)})
    x = np.linspace(-1.5, 2, 8, dtype="f")[None]
    with connect(load_settings()):
        ran = farm.run(model, backend="qnn", inputs={"x": x})
        timed = farm.bench(model, backend="qnn", inputs={"x": x}, runs=2)
        refused = networks.save("h.onnx", "g (float16[8] x) => (float16[8] y) { y = Sinh (x) }")
        with pytest.raises(farm.InputError, match=r"needs h quantised.*--calibrate"):
            farm.run(refused, backend="qnn")
    np.testing.assert_allclose(ran.outputs["y"], np.sinh(x), atol=1e-4)
    assert (timed.default, timed.load_ms, timed.onnxruntime.runs) == (None, None, 2)
    assert (ran.backend, ran.precision, ran.emulated) == ("qnn", "int8", True)
    assert "With qnn, 1 node(s) fell to the CPU: last (Sinh)." in ran.notices


@needs_hexagon
@pytest.mark.slow
def test_the_tuned_file_is_kept_and_an_emulated_hexagon_is_never_timed(cli):
    model = model_and_samples()
    with connect(load_settings()):
        done = cli("tune", model, "--backend", "qnn", "--calibrate", "samples", "--json")
        shown = cli("bench", model, "--backend", "qnn", "--runs", 2)
        ran = farm.run(model, backend="qnn")
        with pytest.raises(farm.InputError, match="over the tolerance of 1e-05"):
            farm.run(model, backend="qnn", tolerance=1e-5)
    (tuned,) = json.loads(done.stdout)["results"]
    assert (tuned["status"], tuned["backend"], tuned["latency_ms"]) == ("done", "qnn", None)
    assert 0 < tuned["noise"] <= 0.05
    assert (ran.noise, ran.work_shares) == (tuned["noise"], tuned["work_shares"])
    assert not any("fell to the CPU" in notice for notice in ran.notices)
    (row,) = (line for line in shown.stdout.splitlines() if line.startswith("qnn"))
    assert row.split()[-3:] == ["-"] * 3
    assert "it is not timed" in shown.stderr


@needs_hexagon
@pytest.mark.slow
def test_widths_are_chosen_by_their_timings(monkeypatch):
    """The timings are made up: each file is twice as fast as the one before."""
    seconds = {}

    def time(remote, repeat):
        return [seconds.setdefault(remote, 0.004 / 2 ** len(seconds))] * repeat

    monkeypatch.setattr(Installation, "is_emulating", lambda *given: False)
    monkeypatch.setattr(RemoteOnnxModel, "time", time)
    model = model_and_samples()
    with connect(load_settings()):
        (tuned,) = farm.tune(model, backend="qnn", calibrate="samples")
        ran = farm.run(model, backend="qnn", calibrate="samples")
    assert (tuned.trials, tuned.default_latency_ms, tuned.latency_ms) == (3, 4, 1)
    assert tuned.work_shares == ran.work_shares == {"float16": 1}


@pytest.mark.slow
def test_vitis_gets_its_options_and_a_refused_file_is_explained():
    record = Path("provider.txt").absolute()
    library = str(onnxruntimes.with_idle_provider(record))
    own = {"on_device": library, "providers": {"VitisAI": {"config_file": "a.json"}}}
    farms.write_settings(farms.HERE, onnxruntime={"local": own})
    (tuned,) = farm.tune(model_and_samples(), backend="vitis", calibrate="samples")
    assert tuned.status == "failed"
    assert "vitis took none of the file's nodes. Its log says: Failed to find" in tuned.error
    assert record.read_text() == "VitisAI config_file=a.json"

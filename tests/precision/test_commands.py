"""The options, through the real compiler and devices."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tvm
from PIL import Image
from tvm import relax

import farm
from farm.api.records import check_database, export_records, import_records
from farm.cli.tune_display import summary_lines
from farm.frontend.loading import load_model
from farm.measure import comparison
from farm.measure.disturbance import Rounds
from farm.precision import simulation
from farm.precision.mixed import MixedModel
from farm.precision.recipe import Recipe
from farm.store.database import Store
from farm.tuning.trials import Trials
from farm.verify.quantisation_error import quantisation_error
from tests.support import farms, networks
from tests.support.precision import feeds, save_samples

NETWORK = """net (float[1,3,16,16] data) => (float[1,16,16,16] y) {
    [first] a = Conv <pads = [1,1,1,1]> (data, w1)
    b = Relu (a)
    [second] y = Conv <pads = [1,1,1,1]> (b, w2)
}"""
INT8 = {"precision": "int8", "threads": 1}


@pytest.fixture(autouse=True)
def net():
    networks.save("net.onnx", NETWORK, {"w1": (32, 3, 3, 3), "w2": (16, 32, 3, 3)})
    save_samples(Path("samples"), (1, 3, 16, 16))


@pytest.fixture
def speeds(monkeypatch):
    """Made-up timings, as factors of float32's: the first layer is slower in int8."""
    factors = {"first": 2.0, "second": 0.5, "model": 0.5}
    make_trial, compare = Trials._trial, comparison.compare

    def seconds(trials, task_id):
        task = trials.kernels[task_id].task
        factor = {"float32": 1, "uint8": factors["first" if task.shape[-1] == 32 else "second"]}
        return factor.get(task.inputs[0].dtype, 3) * (1e-3 if task.op == "conv" else 1e-6)

    def made_up_trial(self, task_id, *arguments):
        trial = make_trial(self, task_id, *arguments)
        return replace(trial, seconds=trial.seconds and seconds(self, task_id))

    def made_up_turns(self, configs):
        return Rounds([{task_id: seconds(self, task_id) for task_id in configs}] * 3, [], False)

    def compare_models(libraries, *arguments):
        found = compare(libraries, *arguments)
        for library, model in libraries.items():
            latency = factors["model"] if isinstance(model, MixedModel) else 1.0
            found.results[library] = replace(found.results[library], samples_ms=(latency,) * 3)
        return found

    def quiet_trials(*arguments, stored=Store.trials):
        return [replace(trial, disturbed=False) for trial in stored(*arguments)]

    monkeypatch.setattr(Store, "trials", quiet_trials)
    monkeypatch.setattr(Trials, "_trial", made_up_trial)
    monkeypatch.setattr(Trials, "time_in_turn", made_up_turns)
    monkeypatch.setattr(comparison, "compare", compare_models)
    monkeypatch.setattr(comparison, "ROUNDS", (1, 1))
    return factors


def noise_in_stock_tvm(library):
    model = load_model("net.onnx")
    main = relax.VirtualMachine(tvm.runtime.load_module(str(library.absolute())), tvm.cpu())["main"]
    others = feeds(model, 8, seed=5)
    actual = [[main(tvm.runtime.tensor(feed["data"])).numpy()] for feed in others]
    return quantisation_error(actual, simulation.answers(model, Recipe(), others))


def test_a_tuned_mix_is_built_with_no_samples_here_and_on_another_farm(speeds, monkeypatch):
    (tuned,) = farm.tune("net.onnx", calibrate="samples", trials=0, **INT8)
    assert (tuned.status, tuned.precision, tuned.float_layers) == ("done", "int8", ("first",))
    assert (tuned.latency_ms, tuned.float32_latency_ms, tuned.trials) == (0.5, 1.0, 0)
    assert 0 < tuned.noise <= tuned.tolerance == 0.05
    assert "in float first" in "\n".join(summary_lines(tuned))
    shutil.rmtree("samples")

    built = farm.build("net.onnx", "out", precision="int8")
    manifest = json.loads(built.manifest.read_text())
    facts = [
        manifest[name] for name in ("precision", "backend", "noise", "library_bytes", "checked")
    ]
    assert facts == ["int8", "cpu", tuned.noise, built.library.stat().st_size, True]
    assert noise_in_stock_tvm(built.library) == pytest.approx(tuned.noise, rel=0.3)
    plain = farm.tasks("net.onnx", threads=1)
    assert (plain.precision, plain.noise) == ("float32", 0)

    (result,) = farm.results("net").results
    assert (result.precision, result.noise, result.library_bytes) == ("int8", *facts[2:4])
    assert ("second",) in [t.nodes for t in result.task_results if t.label.startswith("int8")]
    assert check_database() == []
    export_records(Path("best.jsonl"), best=True)
    farms.assert_nothing_left()
    monkeypatch.setenv("FARM_HOME", str(Path("other").absolute()))
    import_records([Path("best.jsonl")])
    again = farm.build("net.onnx", "again", precision="int8")
    assert (again.checked, again.library.read_bytes()) == (True, built.library.read_bytes())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "Give --calibrate"),
        ({"precision": "int4"}, "one of float32, float16, int8"),
        ({"calibrate": "samples"}, "are for --precision"),
        ({"precision": "float16", "tolerance": float("nan")}, "0 or more"),
        ({"preprocessing": farm.Preprocessing(scale=1)}, "--image or --calibrate"),
    ],
)
def test_a_mistake_is_explained(options, message):
    with pytest.raises(farm.InputError, match=message):
        farm.build("net.onnx", "out", **options)
    assert not Path("out").exists()


def test_with_no_tuning_the_estimates_choose():
    half = farm.tasks("net.onnx", precision="float16")
    assert half.noise <= half.tolerance == 0.01
    assert any("made-up data" in notice for notice in half.notices)
    strict = farm.tasks("net.onnx", calibrate="samples", tolerance=1e-7, **INT8)
    assert (strict.precision, strict.float_layers) == ("float32", ("first", "second"))
    assert any("would save about" in notice for notice in strict.notices)


@pytest.mark.slow
def test_selections_of_each_precision_stand_side_by_side(speeds):
    (floats,) = farm.tune("net.onnx", trials=2, threads=1)
    speeds["model"] = 1.5
    (slower,) = farm.tune("net.onnx", calibrate="samples", trials=2, **INT8)
    assert (slower.precision, slower.noise, slower.latency_ms) == ("float32", 0, 1.0)
    assert "took 1.5 ms, against 1" in slower.notices[-1]
    assert farm.build("net.onnx", "out", **INT8).library_bytes == floats.library_bytes

    speeds["model"] = 0.5
    (faster,) = farm.tune("net.onnx", calibrate="samples", trials=2, **INT8)
    (again,) = farm.tune("net.onnx", trials=0, **INT8)
    assert (again.precision, again.noise) == ("int8", faster.noise)
    assert [result.precision for result in farm.results().results] == ["float32", "int8"]
    timed = farm.bench("net.onnx", threads=1, runs=2)
    assert [(each.precision, each.noise) for each in timed.precisions] == [
        ("float32", 0),
        ("int8", faster.noise),
    ]
    (tight,) = farm.tune("net.onnx", calibrate="samples", tolerance=1e-6, trials=0, **INT8)
    assert (tight.precision, farm.tasks("net.onnx", **INT8).precision) == ("float32", "float32")
    farms.assert_nothing_left()


@pytest.mark.slow
def test_new_weights_need_a_new_calibration_and_keep_their_timings(speeds):
    farm.tune("net.onnx", calibrate="samples", trials=2, **INT8)
    weights = {"w1": np.float32(np.random.default_rng(1).normal(size=(32, 3, 3, 3)))}
    networks.save("net.onnx", NETWORK, {**weights, "w2": (16, 32, 3, 3)})
    with pytest.raises(farm.InputError, match="none is stored for these weights"):
        farm.build("net.onnx", "out", **INT8)
    built = farm.build("net.onnx", "out", calibrate="samples", **INT8)
    assert (built.float_layers, built.checked) == (("first",), True)
    assert built.tuned_tasks == built.tasks == 3  # the layers, and the output's transposing copy
    assert noise_in_stock_tvm(built.library) < 0.05


@pytest.mark.slow
def test_photos_calibrate_a_run_and_a_night(cli):
    Path("photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(6, 20, 20, 3))):
        Image.fromarray(np.uint8(pixels)).save(f"photos/{number}.png")
    options = ["--precision", "int8", "--calibrate", "photos", "--mean", "0.5", "--json"]
    ran = json.loads(cli("run", "net.onnx", *options).stdout)
    assert (ran["precision"], ran["judged_samples"]) == ("int8", 16)

    job = {"model": "net.onnx", "trials": 2, "threads": 1}
    lowered = {**job, "precision": "int8", "calibrate": "photos", "mean": 0.5, "scale": "1/255"}
    farms.write_settings(farms.HERE, nightly=[job, lowered])
    night = json.loads(cli("nightly", "--out", "out", "--json").stdout)["results"]
    assert {result["allowed_precision"] for result in night} == {"float32", "int8"}
    manifests = {p.parts[1]: json.loads(p.read_text()) for p in Path("out").rglob("manifest.json")}
    assert {name: m["tolerance"] for name, m in manifests.items()} == {
        "net": None,
        "net-int8": 0.05,
    }


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_an_emulated_board_goes_by_estimates_and_checks_the_noise(precision):
    farms.write_settings(farms.emulated_board())
    (tuned,) = farm.tune("net.onnx", precision=precision, calibrate="samples", trials=0)
    assert (tuned.status, tuned.precision) == ("done", precision)
    assert 0 < tuned.noise <= tuned.tolerance
    assert tuned.work_shares[precision] > 0.8
    assert farm.run("net.onnx", precision=precision).noise == tuned.noise


@pytest.mark.slow
def test_layers_are_reported_and_a_pin_overrules_the_stored_mix(speeds, cli):
    speeds["first"] = 0.5
    (tuned,) = farm.tune("net.onnx", calibrate="samples", trials=0, **INT8)
    assert [(each.name, each.form, each.is_timed) for each in tuned.layer_choices] == [
        ("first", "int8", True),
        ("second", "int8", True),
    ]
    assert "Which layers hurt" in "\n".join(summary_lines(tuned))
    assert farm.results("net", html="page.html").results[0].layer_choices == tuned.layer_choices
    assert "Which layers hurt" in Path("page.html").read_text()
    assert "Which layers hurt" in cli("report", "net").stdout

    with pytest.raises(farm.InputError, match="other precisions than those that were tuned"):
        farm.evaluate("net.onnx", "samples", keep_float=["second"], **INT8)
    (pinned,) = farm.tune("net.onnx", keep_float=["second"], trials=0, **INT8)
    assert pinned.layer_choices[1].reason == "--keep-float"
    assert farm.tasks("net.onnx", **INT8).float_layers == ("second",)

"""`build` and `tasks`, which need no device."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import farm
from farm import backends
from farm.backends import space
from farm.devices.local import local_class
from farm.frontend import lowering
from farm.frontend.loading import load_model
from farm.host import install
from farm.ir.config import Config
from farm.ir.target import DeviceClass, Target
from farm.records import Outcome, Scope, Selection, Trial
from farm.store.database import open_store
from tests.support import farms, networks

STOCK_TVM = """
import sys, numpy, tvm
from tvm import relax
machine = relax.VirtualMachine(tvm.runtime.load_module("out/model.so"), tvm.cpu())
numpy.save("y.npy", machine["main"](tvm.runtime.tensor(numpy.load("x.npy"))).numpy())
assert "farm" not in sys.modules
"""


def board(name):
    return DeviceClass(name, f"board {name}", Target("aarch64-unknown-linux-gnu"), threads=4)


def save_classes(key, *classes):
    with open_store() as store:
        for device_class in classes:
            store.save_class(device_class, key)


def record_tuning(device_class, threads, whole_model):
    """Stores a trial of the first task's second-best guess, and perhaps a selection with it."""
    model = load_model(str(networks.small_cnn("small.onnx")))
    tasks = [kernel.task for kernel in lowering.lower(model).kernels.values()]
    machine = backends.machine_for(device_class.target, threads)
    scope = Scope(device_class.id, threads, install.check_install())
    configs = {task.id: space.default_config(task, machine) for task in tasks}
    first = tasks[0].id
    configs[first] = space.configs(tasks[0], machine)[1]
    with open_store() as store:
        store.save_class(device_class, "local" if device_class == local_class() else "boards")
        store.save_model(model.identity, [(task, 1) for task in tasks])
        store.add(Trial(first, configs[first], scope, Outcome.OK, 0.002, "d", checked=True))
        if whole_model:
            store.add(Selection(model.identity, scope, configs, 1.0, 2.0, 0.0, "d"))
    return model, scope, configs


def test_an_empty_database_builds_a_library_that_stock_tvm_runs(cli):
    path = networks.small_cnn("small.onnx")
    done = cli("build", path, "-o", "out", "--threads", 1)
    assert "0 of 5 tasks use a tuned config" in done.stdout
    assert "5 of 5 tasks are not tuned" in done.stderr
    assert sorted(file.name for file in Path("out").iterdir()) == ["manifest.json", "model.so"]

    manifest = json.loads(Path("out/manifest.json").read_text())
    assert manifest["digest"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert (
        manifest["library_digest"] == hashlib.sha256(Path("out/model.so").read_bytes()).hexdigest()
    )
    assert manifest["inputs"] == [{"name": "data", "shape": [1, 3, 24, 24], "dtype": "float32"}]
    assert manifest["outputs"] == [{"name": "scores", "shape": [1, 10], "dtype": "float32"}]
    assert manifest["target"]["mtriple"] == local_class().target.mtriple
    assert (manifest["threads"], manifest["environment"]) == (1, {"TVM_NUM_THREADS": "1"})
    assert (manifest["versions"]["tvm"], manifest["checked"]) == (install.check_install(), True)

    model = load_model("small.onnx")
    np.save("x.npy", model.sample_inputs[0])
    subprocess.run([sys.executable, "-c", STOCK_TVM], check=True, timeout=300)
    np.testing.assert_allclose(np.load("y.npy"), model.reference_outputs[0], atol=1e-5)


def test_a_class_in_the_database_builds_with_no_device_or_settings():
    record_tuning(board("pi"), threads=4, whole_model=True)
    tuned = farm.build("small.onnx", "tuned", key="boards")
    Path("untuned/example").mkdir(parents=True)
    Path("untuned/example/main.cc").touch()
    untuned = farm.build("small.onnx", "untuned", device_class="pi", untuned=True)
    assert (tuned.tuned_tasks, tuned.non_default_tasks, tuned.checked) == (5, 1, False)
    assert "checked with other code" in tuned.notices[0]  # The selection has no fingerprint.
    assert (untuned.key, untuned.tuned_tasks, untuned.checked) == ("boards", 0, False)
    assert "No device has checked this library." in untuned.notices[0]
    assert "from an earlier build" in untuned.notices[1]
    assert tuned.library.read_bytes() != untuned.library.read_bytes()
    assert tuned.library.read_bytes()[18] == 183  # ELF's number for aarch64


def test_a_default_that_stayed_best_is_not_called_a_gain(cli):
    _, scope, configs = record_tuning(board("pi"), threads=4, whole_model=True)
    with open_store() as store:
        for task_id in list(configs)[1:3]:
            for config in (configs[task_id], Config.of("slower", 1)):
                store.add(Trial(task_id, config, scope, Outcome.OK, 0.1, "d"))
    done = cli("build", "small.onnx", "-o", "out", "--key", "boards")
    assert "1 of 5 tasks use a tuned config other than their default (2 searched)" in done.stdout
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert (manifest["tuned_tasks"], manifest["non_default_tasks"]) == (5, 1)


def test_a_damaged_config_gives_way_to_the_default():
    _, _, configs = record_tuning(board("pi"), threads=4, whole_model=True)
    first, *_ = configs.values()
    with open_store() as store:
        store.db.rows("UPDATE configs SET body = '{' WHERE body = ?", first.text)
    listed = farm.tasks("small.onnx", key="boards")
    assert listed.tasks[0].config is None and listed.tasks[-1].config
    assert any("Damaged records" in notice for notice in listed.notices)


def test_tasks_show_what_is_known(cli):
    _, scope, configs = record_tuning(local_class(), threads=1, whole_model=False)
    listed = json.loads(cli("tasks", "small.onnx", "--threads", 1, "--json").stdout)
    assert (listed["model"], listed["device_class"]) == ("small", scope.device_class)
    first, *rest = listed["tasks"]
    assert (first["weight"], first["trials"], first["best_ms"]) == (1, 1, 2.0)
    assert (first["flops"], first["nodes"][0]) == (2 * 12 * 12 * 16 * 27, "stem")
    assert Config.from_json(first["config"]) == configs[first["id"]]
    assert [(task["trials"], task["config"]) for task in rest] == [(0, None)] * 4
    assert "4 of 5 tasks are not tuned" in listed["notices"][0]


def test_configs_never_cross_thread_counts_but_the_tuned_count_is_the_default():
    record_tuning(board("pi"), threads=2, whole_model=True)
    chosen = farm.tasks("small.onnx", key="boards")
    assert (chosen.threads, chosen.tasks[0].trials) == (2, 1)
    assert "--threads 2" in chosen.notices[0]
    assert not any(task.config for task in farm.tasks("small.onnx", key="boards", threads=4).tasks)


def test_a_config_of_another_version_of_farm_gives_way_to_the_default():
    model, scope, configs = record_tuning(board("pi"), threads=4, whole_model=False)
    configs[next(iter(configs))] = Config.of("conv", 999, tile=1)
    with open_store() as store:
        store.add(Selection(model.identity, scope, configs, 1.0, 2.0, 0.0, "d"))
    listed = farm.tasks("small.onnx", key="boards")
    assert [task.config is None for task in listed.tasks] == [True, False, False, False, False]


def test_this_machine_is_preferred_to_another_farms_local():
    save_classes("local", board("theirs"))
    networks.small_cnn("small.onnx")
    assert farm.tasks("small.onnx").device_class == local_class().id
    assert farm.tasks("small.onnx", device_class="theirs").threads == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "several keys: local, arm64"),
        ({"key": "bords"}, "The keys are: local, arm64, boards"),
        ({"key": "boards"}, r"several device classes.*\n  --class a .*\n  --class b "),
        ({"key": "boards", "device_class": "c"}, "no device class 'c'"),
        ({"key": "local", "output": "devices.yaml"}, "is a file"),
        ({"key": "local", "threads": 0}, "1 or more"),
    ],
)
def test_a_choice_that_is_open_or_wrong_is_refused_and_nothing_is_written(options, message):
    farms.write_settings(farms.HERE, farms.EMULATED_BOARD)
    save_classes("boards", board("a"), board("b"))
    with pytest.raises(farm.InputError, match=message):
        farm.build(networks.small_cnn("small.onnx"), **{"output": "out", **options})
    assert not Path("out").exists()


def test_a_bad_model_exits_2_with_a_short_message(cli):
    Path("cut.onnx").write_bytes(networks.small_cnn("small.onnx").read_bytes()[:500])
    done = cli("build", "cut.onnx", "-o", "out", "--json", status=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert "truncated" in done.stderr

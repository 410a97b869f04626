"""What the rest of farm relies on, for each back end."""

import json
import random

import numpy as np
import onnxruntime
import pytest

import farm
from farm.backends import BACKENDS, backend_for, backend_of, cpu_class, machine_for, space
from farm.backends.backend import Backend
from farm.coordinator import link
from farm.devices.named_targets import named_class
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.ir.program import Kernel
from farm.ir.target import BACKEND_NAMES, DEFAULT_BACKEND
from farm.link.candidate import build_candidate, build_peak_kernel
from tests.support import networks, opencl
from tests.support.tasks import TASKS

PHONE = "android-arm64"
# What a back end's driver needs on this machine.
REQUIREMENTS = {"opencl": opencl.require_pocl}
# Only the CPU has a kernel for the cumulative sum.
NETWORK = """m (float[1,8,6,6] x) => (float[1,8,6,6] y) {
    a = Conv <pads = [1,1,1,1]> (x, w)  b = Relu (a)  c = CumSum (b, axis)  y = Softmax (c)
}"""


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture
def target(backend):
    return named_class(PHONE, backend.name).target


@pytest.fixture
def network(tmp_path):
    return networks.save(tmp_path / "m.onnx", NETWORK, {"w": (8, 8, 3, 3), "axis": np.array(1)})


def test_it_stands_alone_under_the_name_that_records_use(backend, target):
    assert tuple(BACKENDS) == BACKEND_NAMES
    assert type(backend).__bases__ == (Backend,)
    assert target.backend == backend.name
    assert backend_of(target) is backend_of(machine_for(target, 1)) is backend
    others = (other for other in BACKENDS.values() if other is not backend)
    assert all(backend.templates.keys().isdisjoint(other.templates) for other in others)


def test_its_classes_lead_back_to_their_cpu(backend):
    found, cpu = cpu_class(named_class(PHONE, backend.name)), named_class(PHONE)
    assert (found.id, found.target) == (cpu.id, cpu.target)


def test_every_task_gets_configs_that_fit(target):
    machine = machine_for(target, 2)
    for kind, make in TASKS.items():
        task = make(draw := random.Random(kind))
        configs = space.configs(task, machine)
        assert configs[0] == space.default_config(task, machine), kind
        assert len(set(configs)) == len(configs), kind
        for config in (configs[0], *draw.choices(configs, k=3)):
            assert space.fits(task, config, machine), (kind, config)
            assert space.owner(config) is backend_for(task, machine), (kind, config)
            assert space.features(task, config, machine)["estimate"] > 0, (kind, config)


def test_a_config_serves_no_other_back_end(backend, target):
    task = TASKS["matmul"](random.Random(0))
    config = space.default_config(task, machine_for(target, 1))
    for name in BACKENDS:
        machine = machine_for(named_class(PHONE, name).target, 1)
        assert space.fits(task, config, machine) == (name == backend.name)


def test_a_config_always_gives_the_same_code(backend, target):
    """Fingerprints rely on it."""
    task, machine = TASKS["matmul"](random.Random(0)), machine_for(target, 1)
    default, *_, last = space.configs(task, machine)
    first, again, other = (
        build_candidate(Kernel(task), config, target, 1) for config in (default, default, last)
    )
    assert first == again and first.code != other.code
    assert first.code.startswith(b"\x7fELF") != backend.compiles_on_device
    assert [each.role for each in first.arguments].count("output") == len(task.outputs)


def test_it_has_a_peak_kernel(backend, target):
    peak = build_peak_kernel(target, 1)
    assert peak.code and [each.role for each in peak.arguments] == ["input", "output"]
    assert backend.peak_flops(machine_for(target, 1)) > 1e6


def test_what_it_leaves_to_the_cpu_is_named(backend, target, network):
    machine = machine_for(target, 1)
    program = lower(load_model(network), machine)
    owners = {call.task.op: backend_for(call.task, machine).name for call in program.calls}
    assert (owners["conv"], owners["cumulative"]) == (backend.name, DEFAULT_BACKEND)
    named = [notice.split()[0] for notice in backend.notices(program, machine)]
    assert named == [op for op, owner in owners.items() if owner != backend.name]


@pytest.mark.slow
def test_a_model_is_tuned_and_answers_rightly(backend, network, cli, farm_home):
    REQUIREMENTS.get(backend.name, lambda: None)()
    x = np.random.default_rng(0).normal(size=(1, 8, 6, 6)).astype("float32")
    np.save("x.npy", x)
    flags = network, "--backend", backend.name
    try:
        (tuned,) = json.loads(cli("tune", *flags, "--trials", 6, "--json").stdout)["results"]
        cli("build", *flags, "-o", "out")
    finally:
        link.stop()
    assert (tuned["status"], tuned["backend"]) == ("done", backend.name)
    assert opencl.call_apart(answer_with_bundle).split() == [backend.name]
    (right,) = onnxruntime.InferenceSession(network).run(None, {"x": x})
    np.testing.assert_allclose(np.load("y.npy"), right, rtol=1e-4, atol=1e-6)


def answer_with_bundle():
    with farm.load("out") as model:
        np.save("y.npy", model(np.load("x.npy")))
        print(model.backend)

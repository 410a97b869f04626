"""Elementary functions and activations against NumPy in float64, over all of float32."""

from pathlib import Path

import numpy as np
import pytest

from farm.backends import machine_for
from farm.devices.local import local_class
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.ir.machine import NARROW
from farm.ir.task import Epilogue, Operand, Step
from farm.operators.steps import FUNCTIONS
from farm.verify.cases import expected_outputs
from tests.support.kernels import load_library, task_of
from tests.support.networks import save
from tests.support.opencl import call_apart, require_pocl


def elu(x, alpha):
    return np.where(x < 0, alpha * np.expm1(x), x)


EXACT = {
    **{name.title(): getattr(np, name) for name in FUNCTIONS},
    "Abs": np.abs,
    "Round": np.rint,
    "Sign": np.sign,
    "Elu <alpha = 0.5>": lambda x: elu(x, 0.5),
    "Selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "ThresholdedRelu": lambda x: np.where(x > 1, x, 0),
    "Shrink <bias = 0.25>": lambda x: np.where(np.abs(x) > 0.5, x - np.sign(x) / 4, 0),
}


def floats():
    """Of every size, and beside each point where a function has a pole, a zero or another form."""
    random = np.random.default_rng(0)
    anywhere = random.integers(2**31, size=20_000, dtype=np.int32).view("f")
    turns = np.pi / 2 * np.arange(1, 200)
    # The last two are the floats that come closest to a multiple of pi / 2.
    edges = [0.5, 1, 2.5, 88.72284, 89.41599, 2**23, 2**30, *turns, 16367173 * 2**72, 252.89821]
    beside = (np.array(edges, "f").view("i")[:, None] + np.arange(-4, 5, dtype="i")).view("f")
    ends = [0, 1e-45, np.finfo("f").max, np.inf, np.nan]
    parts = anywhere, beside.ravel(), random.uniform(0, 2, 9999), random.uniform(0, 110, 9999), ends
    sizes = np.concatenate(parts, dtype="f")
    return np.concatenate([sizes, -sizes])


def assert_accurate(backend):
    x, target = floats(), local_class(backend=backend).target
    nodes = " ".join(f"y{n} = {node} (x)" for n, node in enumerate(EXACT))
    outputs = ", ".join(f"y{n}" for n in range(len(EXACT)))
    model = load_model(save("m.onnx", f"g (float[{x.size}] x) => ({outputs}) {{ {nodes} }}"))
    for machine in [machine_for(target, 1), *[NARROW] * (backend == "cpu")]:
        program = lower(model, machine)
        assert {call.task.op for call in program.calls} == {"elementwise"}
        run = load_library(program, Path(f"{machine.lanes}.so").absolute(), target=target)
        for (node, exact), actual in zip(EXACT.items(), run(x), strict=True):
            with np.errstate(all="ignore"):
                right = exact(x.astype(float)).astype("f")
            np.testing.assert_allclose(actual, right, rtol=5e-7, atol=3e-45, err_msg=node)


def test_on_the_cpu():
    assert_accurate("cpu")


@pytest.mark.slow
def test_through_opencl():
    require_pocl()
    call_apart(assert_accurate, "opencl")


def test_they_join_the_epilogue_of_a_product():
    text = "g (float[4,8] x) => (y) { a = MatMul (x, w) b = Mish (a) c = Abs (b) y = Log (c) }"
    (call,) = lower(load_model(save("m.onnx", text, {"w": (8, 8)}, 18))).calls
    assert [step.op for step in call.task.epilogue.steps][-2:] == ["abs", "log"]


def test_a_kernel_may_round_across_the_edge_of_a_domain_but_no_further():
    steps = Step("mul", ("x", 1.0)), Step("asin", ("s0",))
    task = task_of("elementwise", [Operand.dense((3,))], (3,), Epilogue((), steps, ("s1",)))
    (expected,) = expected_outputs(task, [np.array([0, 1, 2], "f")])
    assert expected.check(np.array([0, np.nan, np.nan], "f")).problem is None
    assert expected.check(np.array([np.nan, np.pi / 2, np.nan], "f")).problem
    assert expected.check(np.array([0, np.pi / 2, 0], "f")).problem

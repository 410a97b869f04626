"""Every alternative gives the model's answer, on the host and compiled, at every precision."""

import numpy as np
import pytest

from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.ir.program import buffer_bytes
from farm.operators import task_from_json
from farm.passes import assembly, concats, strips
from farm.precision.recipe import Form
from farm.verify.accuracy import check_model
from farm.verify.interpreter import run_program
from tests.support.kernels import compiled, host_machine
from tests.support.networks import save
from tests.support.precision import in_form

BOTTLENECK = """g (float[1,3,44,32] x) => (y) {
    a = Conv <pads = [1,1,1,1], strides = [2,2]> (x, stem) b = Relu (a)
    c = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1]> (b)
    d = Conv (c, expand) e = Relu (d)
    f = Conv <group = 32, pads = [4,2,4,2], dilations = [2,1]> (e, each)
    h = AveragePool <kernel_shape = [2,2], pads = [1,1,0,0], count_include_pad = 1> (f)
    p = Conv (h, project) y = Add (p, c) }"""
SPLIT = """g (float[1,16,9,7] x) => (y, z) {
    a = Conv (x, expand) first, second = Split <axis = 1> (a, halves)
    b = Conv <pads = [1,1,1,1]> (second, square) c = Add (b, second)
    m = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1]> (c)
    all = Concat <axis = 1> (first, second, c, x, m) y = Conv (all, mix)
    t = Tanh (y) u = Neg (y) z = Concat <axis = 2> (t, u, u) }"""
ATTENTION = """g (float[2,5,48] x, bool[2,1,5,5] seen) => (y) {{
    r = Reshape (x, heads) t = Transpose <perm = [0,2,1,3]> (r)
    q, k, v = Split <axis = 3> (t, thirds) scaled = Mul (q, half)
    turned = Transpose <perm = [0,1,3,2]> (k) s = MatMul (scaled, turned)
    {} y = MatMul (p, v) }}"""
SCORES = {
    "plain": "p = Softmax (s)",
    "masked": """o = Div (s, half) m = Where (seen, o, never) e = Softmax (m) n = IsNaN (e)
                 p = Where (n, zero, e)""",
    "regrouped": "f = Reshape (s, flat) c = Tanh (f) e = Softmax (c) p = Reshape (e, back)",
}
RESIZE = """g (float[1,16,6,5] x) => (y) {
    a = Conv (x, expand) b = Resize <mode = "linear"> (a, , scales) y = Sigmoid (b) }"""
WEIGHTS = {
    **{"stem": (16, 3, 3, 3), "expand": (32, 16, 1, 1), "each": (32, 1, 5, 5)},
    **{"project": (16, 32, 1, 1), "square": (16, 16, 3, 3), "mix": (8, 80, 1, 1)},
    **{"halves": np.array([16, 16]), "thirds": np.array([8, 8, 8]), "flat": np.array([4, 5, 5])},
    **{"heads": np.array([2, 5, 2, 24]), "back": np.array([2, 2, 5, 5])},
    **{"half": np.float32(0.5), "zero": np.float32(0), "never": np.float32(-np.inf)},
    "single": (1, 16, 1, 1),
    "scales": np.float32([1, 1, 3.5, 4]),
}


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(strips, "_LARGE", 0)
    monkeypatch.setattr(strips, "_STRIP", 4096)
    monkeypatch.setattr(concats, "_LEAST_WORTH_IT", 0)
    monkeypatch.setattr(assembly, "_BEYOND_THE_CACHE", 0)


def model_of(text):
    used = {
        name: np.asarray(w) if np.isscalar(w) else w for name, w in WEIGHTS.items() if name in text
    }
    return load_model(save("m.onnx", text, used))


def with_all(model, threads=2):
    machine = host_machine(threads)
    return lower(model, machine, lower(model, machine, {}).offers)


def assert_right(model, program):
    assert check_model(model, lambda inputs: run_program(program, inputs)).problem is None
    assert compiled(model, program, threads=2).agreement().problem is None
    assert all(task_from_json(k.task.to_json()) == k.task for k in program.kernels.values())


def ops(program):
    return [call.task.op for call in program.calls]


def test_layers_run_in_strips_and_compute_no_row_twice():
    model = model_of(BOTTLENECK)
    whole, cut = lower(model, host_machine(2), {}), with_all(model)
    assert ops(cut).count("depthwise") > 3
    assert sum(c.task.flops() for c in cut.calls) == sum(c.task.flops() for c in whole.calls)
    assert sum(buffer_bytes(cut).values()) < 0.7 * sum(buffer_bytes(whole).values())
    assert_right(model, cut)


def test_parts_are_written_in_place_and_the_others_copied():
    model = model_of(SPLIT)
    program = lower(model)
    assert ops(lower(model, choices={})).count("concat") == 2
    assert "concat" not in ops(program)
    assert_right(model, program)


def test_a_part_of_one_channel_that_is_also_an_output_is_copied_with_its_stride():
    text = """g (float[1,16,6,5] x) => (y, z) {
        a = Conv (x, single) y = Flatten (a) b = Conv (x, expand)
        all = Concat <axis = 1> (a, b) z = MaxPool <kernel_shape = [2,2]> (all) }"""
    model = model_of(text)
    program = lower(model)
    assert (33,) in [window.strides for call in program.calls for window in call.task.windows]
    assert_right(model, program)


@pytest.mark.parametrize("form", [Form.INT8, Form.FLOAT16])
@pytest.mark.parametrize("text", [BOTTLENECK, SPLIT], ids=["strips", "concat"])
def test_at_a_lower_precision_they_change_no_answer(text, form):
    model = in_form(model_of(text), form)
    plain, other = lower(model, host_machine(2), {}), with_all(model)
    assert ops(plain) != ops(other)
    answers = [compiled(model, each, threads=2)(*model.sample_inputs) for each in (plain, other)]
    for first, second in zip(*answers, strict=True):
        np.testing.assert_allclose(
            first, second, atol=4e-3 * np.ptp(first) * (form is Form.FLOAT16)
        )


@pytest.mark.parametrize("scores", SCORES)
def test_attention_is_one_kernel(scores):
    model = model_of(ATTENTION.format(SCORES[scores]))
    program = lower(model)
    assert ops(program) == ["attention"]
    assert_right(model, program)
    x, seen = model.sample_inputs
    blind = x, seen & (np.arange(5) > 1)[:, None]
    apart = lower(model, choices={})
    assert "softmax" in ops(apart)
    np.testing.assert_allclose(compiled(model)(*blind)[0], run_program(apart, blind)[0], atol=1e-5)


def test_scores_that_something_else_reads_are_stored():
    model = model_of(ATTENTION.format(SCORES["plain"]).replace("=> (y)", "=> (y, p)"))
    assert "softmax" in ops(lower(model))


def test_attention_stores_nothing_that_grows_with_the_square():
    def stored(length):
        text = f"""g (float[{length},8] q, float[8,{length}] k, float[{length},8] v) => (y) {{
            s = MatMul (q, k) p = Softmax (s) y = MatMul (p, v) }}"""
        return sum(buffer_bytes(lower(load_model(save("m.onnx", text)))).values())

    assert stored(400) == 4 * stored(100)


def test_an_enlarged_output_is_never_transposed():
    model = model_of(RESIZE)
    program = lower(model)
    assert ops(program)[1:] == ["conv", "resize", "elementwise", "resize"]
    assert_right(model, program)

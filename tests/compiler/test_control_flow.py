"""If, Loop, Scan and the recurrent operators."""

import numpy as np
import onnx
import pytest

import farm
from farm.compiler.lowering import lower
from farm.ir.program import Control
from farm.models import reading, reference
from farm.models.loading import load_model
from tests.support.agreeing import assert_agrees, built, noise, parsed

BRANCH = """g (float[4,6] x, bool flag) => (float[] y) <int64[1] two = {2}, int64[1] none = {0}> {
  h = Sigmoid (x)
  z = If (flag) <then_branch = a () => (float[] p) { %s }, else_branch = b () => (float[] q) { %s }>
  y = Mul (z, z)
}"""


@pytest.mark.parametrize(
    ("then", "otherwise"),
    [
        ("p = Add (h, x)", "q = Neg (h)"),
        ("p = Identity (x)", "t = Transpose (h) q = MatMul (h, t)"),
        ("p = Slice (h, none, two)", "k = Greater (x, h) n = NonZero (k) q = Cast <to = 1> (n)"),
    ],
)
def test_a_branch_is_chosen_at_run_time(then, otherwise):
    proto = parsed(BRANCH % (then, otherwise))
    assert_agrees(proto, [noise(proto, seed, flag=seed % 2) for seed in range(4)])


@pytest.mark.parametrize("invalid", ["q = MatMul (r, r)", "q = Reshape (r, two)"])
def test_a_branch_that_cannot_run_at_these_shapes_fails_only_when_taken(invalid):
    # ONNX Runtime won't load it if it can work out the shape.
    hidden = "f = Cast <to = 7> (flag) o = Mul (f, none) s = Shape (x) t = Add (s, o)"
    proto = parsed(BRANCH % ("p = Relu (h)", f"{hidden} r = Reshape (h, t) {invalid}"))
    x = np.ones((4, 6), np.float32)
    run = built(proto, {"x": x, "flag": np.array(True)})
    assert run(x, np.array(True))[0].shape == (4, 6)
    with pytest.raises(ValueError, match="can't run at these shapes"):
        run(x, np.array(False))


def test_a_condition_on_shapes_is_folded():
    text = """g (float[4] x) => (float[] y) <int64 four = {4}> { n = Size (x) c = Equal (n, four)
      y = If (c) <then_branch = a () => (float[] p) { p = Relu (x) },
                  else_branch = b () => (float[] q) { q = Neg (x) }> }"""
    assert not any(isinstance(step, Control) for step in lower(load_model(parsed(text))).steps)


def test_a_loop_swaps_what_it_carries_and_reads_what_came_before_it():
    text = """g (float[3,3] x, float[3,3] z, int64 turns) => (float[] a, float[] b) {
      before = Tanh (x)
      a, b = Loop (turns, , x, z) <body = l (int64 i, bool c, float[3,3] p, float[3,3] q)
          => (bool d, float[3,3] r, float[3,3] s) {
        d = Identity (c) r = Transpose (q) m = MatMul (p, before) e = Sigmoid (m) s = Add (e, q) }>
    }"""
    proto = parsed(text)
    assert_agrees(proto, [noise(proto, 1, turns=turns) for turns in (0, 1, 2, 7, -1)])


DOUBLING = """g (float x) => (float y, float[] all)
<int64 most = {%s}, bool go = {1}, float end = {50}> {
  y, all = Loop (most, go, x) <body = l (int64 i, bool c, float p) => (bool d, float q, float r) {
    a = Abs (p) q = Add (a, a) d = Less (q, end) r = Neg (q) }>
}"""


def test_a_loop_that_ends_early_stacks_only_its_turns():
    proto = parsed(DOUBLING % 12)
    answers = assert_agrees(proto, [noise(proto, 0, x=x) for x in (0, 1, 7, 99)])
    assert [len(stack) for _, stack in answers] == [12, 6, 3, 1]


def test_loops_nest():
    text = """g (float[4,5,3] x, float[3] s) => (float[] t, float[] y) {
      t, y = Scan (s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [2],
          body = o (float[3] a, float[4,3] rows) => (float[3] b, float[4,3] seen) {
        b, seen = Scan (a, rows) <num_scan_inputs = 1, scan_input_directions = [1],
            scan_output_directions = [1],
            body = i (float[3] c, float[3] row) => (float[3] d, float[3] e) {
          m = Add (c, row) d = Tanh (m) e = Mul (d, a) }> }>
    }"""
    proto = parsed(text)
    assert_agrees(proto, [noise(proto, 1)])
    assert max(kernel.count for kernel in lower(load_model(proto)).kernels.values()) >= 20


def test_a_loop_whose_shapes_grow_is_unrolled():
    text = """g (float[2] x) => (float[] y) <int64 turns = {3}> {
      y = Loop (turns, , x) <body = l (int64 i, bool c, float[] p) => (bool d, float[] q) {
        d = Identity (c) n = Neg (p) q = Concat <axis = 0> (p, n) }> }"""
    proto = parsed(text)
    assert assert_agrees(proto, [noise(proto, 1)])[0][0].shape == (16,)


def test_a_loop_that_never_ends_meets_a_deadline(monkeypatch):
    monkeypatch.setattr(reference, "LOOP_SECONDS", 0.2)
    text = """g (float x) => (float y) <bool go = {1}> {
      y = Loop ("", go, x) <body = l (int64 i, bool c, float p) => (bool d, float q) {
        d = Identity (c) q = Neg (p) }> }"""
    with pytest.raises(farm.InputError, match=r"a loop didn't end in 0\.2 s"):
        load_model(parsed(text))


def test_nesting_past_the_limit_is_refused():
    def nested(depth):
        if not depth:
            return "y0 = Relu (x)"
        inner = f"a{depth} () => (float y{depth - 1}) {{ {nested(depth - 1)} }}"
        other = f"b{depth} () => (float n{depth}) {{ n{depth} = Neg (x) }}"
        return f"y{depth} = If (flag) <then_branch = {inner}, else_branch = {other}>"

    def model(depth):
        return parsed(f"g (float x, bool flag) => (float y{depth}) {{ {nested(depth)} }}")

    deepest = model(reading.MAX_NESTING)
    assert_agrees(deepest, [noise(deepest, 1, flag=flag) for flag in (0, 1)])
    with pytest.raises(farm.InputError, match="nested more than 16 deep"):
        load_model(model(reading.MAX_NESTING + 1))


@pytest.mark.parametrize(
    ("op", "direction", "steps", "attributes"),
    [
        ("LSTM", "bidirectional", 5, {}),
        ("LSTM", "forward", 1, {"input_forget": 1}),
        ("LSTM", "reverse", 4, {"clip": 0.7}),
        ("GRU", "bidirectional", 5, {"linear_before_reset": 1}),
        (
            "GRU",
            "reverse",
            3,
            {
                "activations": ["HardSigmoid", "Softsign"],
                "activation_alpha": [0.3],
                "activation_beta": [0.4],
            },
        ),
        ("RNN", "bidirectional", 5, {"activations": ["Relu", "Tanh"]}),
    ],
)
def test_recurrent_operators_take_and_give_their_state(op, direction, steps, attributes):
    ways, gates = 1 + (direction == "bidirectional"), 6 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    state = f"float[{ways},3,6]"
    more, outputs = (
        ((f", {state} c", ", c, p"), "y, last, cell") if op == "LSTM" else (("", ""), "y, last")
    )
    proto = parsed(
        f"g (float[{steps},3,4] x, int32[3] lengths, {state} h{more[0]}) => ({outputs})"
        f"{{ {outputs} = {op} (x, w, r, b, lengths, h{more[1]}) }}"
    )
    settings = {"direction": direction, "hidden_size": 6, **attributes}
    proto.graph.node[0].attribute.extend(
        onnx.helper.make_attribute(*pair) for pair in settings.items()
    )
    random = np.random.default_rng(0)
    shapes = {"w": (gates, 4), "r": (gates, 6), "b": (2 * gates,), "p": (18,)}
    for name, shape in shapes.items():
        weight = random.standard_normal((ways, *shape), np.float32) / 3
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    lengths = [steps] * 3, [1, steps, (steps + 1) // 2], [0, 1, steps]
    assert_agrees(proto, [noise(proto, 1, lengths=each) for each in lengths])

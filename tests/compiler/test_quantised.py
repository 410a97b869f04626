"""Models that are already quantised compile and pass the check. Broken ones don't."""

from dataclasses import replace

import numpy as np
import pytest

from farm.errors import InputError
from farm.frontend import layers
from farm.frontend.import_check import check_import
from farm.frontend.importer import Importer
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.networks import reference
from farm.networks.network import Network, copy_of
from farm.operators import RULES
from farm.operators.arithmetic import apply
from farm.verify import accuracy
from tests.support.kernels import compiled
from tests.support.networks import save
from tests.support.quantised import FORMS, HALVES, static

LAYER = """layer (uint8[1,8,48,48] x) => (y) {
    a = DequantizeLinear (x, step, zero) b = Conv <pads = [1,1,1,1]> (a, w)
    y = QuantizeLinear (b, step, zero) }"""
DEEP = 6
# Compiling takes seconds, so the plain suite has one form of each kind.
COMPILED = ("operators", "dynamic attention", "MatMulNBits, zero points", "float16")


def problem(sample, answer):
    return accuracy.check_sample(sample, [answer], accuracy.MODEL_LIMIT).problem


def deep_model(last="Identity", result="float[1,16,24,24]"):
    convs = " ".join(
        f"c{n} = Conv <pads = [1,1,1,1]> ({f't{n - 1}' if n else 'x'}, w{n}) t{n} = Tanh (c{n})"
        for n in range(DEEP)
    )
    text = f"""deep (float[1,16,24,24] x) => ({result} y) {{
        {convs} r = Conv (t{DEEP - 1}, w) y = {last} (r) }}"""
    weights = {f"w{n}": (16, 16, 3, 3) for n in range(DEEP)}
    return load_model(static(text, {**weights, "w": (16, 16, 1, 1)}))


def other_right_answer(sample):
    """From ONNX Runtime's integer kernels, which round some ties the other way."""
    return reference.Session(sample.network, reference.fastest_options(1)).run(sample.feed)[0]


@pytest.mark.parametrize("form", [*FORMS, *HALVES])
def test_every_form_is_imported_rightly(form):
    model = load_model({**FORMS, **HALVES}[form]())
    assert check_import(model, lower(model)) < (2 / 15 if form == "qdq, 4 bits" else 0.05)


@pytest.mark.parametrize(
    "form",
    [pytest.param(f, marks=() if f in COMPILED else pytest.mark.slow) for f in (*FORMS, *HALVES)],
)
def test_every_form_compiles(form):
    assert compiled(load_model({**FORMS, **HALVES}[form]())).agreement().problem is None


def test_a_layer_may_be_one_step_off_and_only_near_a_tie():
    weights = {"step": np.float32(0.1), "zero": np.uint8(128), "w": (8, 8, 3, 3)}
    sample = load_model(save("m.onnx", LAYER, weights)).sample
    steps = reference.run_tensors(sample.network, sample.feed, ["b"])["b"] / 0.1 + 128
    closeness = np.where((steps > 2) & (steps < 253), np.abs(steps % 1 - 0.5), 0.5)
    (right,), away = sample.outputs, np.sign(steps - sample.outputs[0])

    def moved(places, by):
        return (right + by * away * places).astype(np.uint8)

    near_ties = closeness < 2e-3
    assert near_ties.sum() > 20
    assert problem(sample, moved(near_ties, 1)) is None
    assert problem(sample, moved(closeness == closeness.min(), 2))
    assert problem(sample, moved(closeness == closeness[closeness > 0.02].min(), 1))


def test_a_whole_model_may_have_the_error_of_its_ties_and_no_more():
    sample = deep_model().sample
    (right,), (shifted,) = sample.outputs, sample.quantiser_runs(1)[0]
    assert accuracy.relative_error(shifted, right) > 10 * accuracy.MODEL_LIMIT
    assert problem(sample, other_right_answer(sample)) is None

    step = np.diff(np.unique(right)).min()
    assert "on the whole, where ties explain" in problem(sample, right + 3 * step)
    assert problem(sample, right * 1.1)
    spiked = right.copy()
    spiked[0, 3, 4, 5] += 15 * step
    assert "(1 of" in problem(sample, spiked)
    spiked[0, 3, 4, 5] = np.nan
    assert "gives nan" in problem(sample, spiked)


def test_ties_may_change_a_few_classes():
    sample = deep_model("ArgMax <axis = 1>", "int64[1,1,24,24]").sample
    (right,), (shifted,) = sample.outputs, sample.quantiser_runs(1)[0]
    assert (shifted != right).any()
    assert problem(sample, other_right_answer(sample)) is None
    wrong = right.copy()
    wrong[..., :6, :] = 15 - wrong[..., :6, :]
    assert "on the whole" in problem(sample, wrong)


def test_a_layer_keeps_its_elementwise_steps():
    model = load_model(FORMS["operators"]())
    _, ends, _ = layers.cut_graph(model)
    values = {
        **model.sample.feed,
        **reference.run_tensors(model.sample.network, model.sample.feed, ends),
    }
    found = [
        layers.node_names(model, layers.layer_sample(model.sample, end, values)) for end in ends
    ]
    assert ["project_quant (Conv)", "sum_quant (Add)", "leaky_quant (LeakyRelu)"] in [
        names[-3:] for names in found
    ]


def weight_of(model, op, position, inner):
    """The name of a constant of the DequantizeLinear that feeds the second such node."""
    nodes = model.graph.graph.node
    node = [node for node in nodes if node.op_type == op][1]
    return next(n for n in nodes if n.output[0] == node.input[position]).input[inner]


def imported(model, graph, weights):
    """The model with another computation, and still with its own samples."""
    importer = Importer(Network(graph, weights))
    return replace(model, typed=importer.model([spec.name for spec in model.outputs]))


def first_changed(change):
    def changed(array):
        array = array.copy()
        array.flat[0] = change(array.flat[0])
        return array

    return changed


@pytest.mark.parametrize(
    ("position", "inner", "change"),
    [
        (1, 0, first_changed(lambda code: code - np.sign(code))),
        (1, 1, first_changed(lambda scale: scale * 1.002)),
        (2, 0, first_changed(lambda bias: bias + 20)),
    ],
    ids=["one weight by a step", "one scale by 0.2%", "one bias"],
)
def test_an_error_that_ties_would_hide_is_found_in_its_layer(position, inner, change):
    model = load_model(FORMS["qdq"]())
    name = weight_of(model, "Conv", position, inner)
    broken = imported(model, model.graph, {**model.weights, name: change(model.weights[name])})
    with pytest.raises(InputError, match=r"a layer is off by .* node depthwise \(Conv\)"):
        check_import(broken, lower(broken))


def test_a_wrong_operator_is_named(monkeypatch):
    softmax = RULES["Softmax"]
    monkeypatch.setitem(RULES, "Softmax", lambda n: apply(n.graph, "mul", softmax(n), 1.01))
    model = load_model(FORMS["qdq attention"]())
    with pytest.raises(InputError, match=r"shares \(Softmax\)"):
        check_import(model, lower(model))


def test_a_program_that_is_wrong_only_as_a_whole_is_refused():
    model = load_model(FORMS["qdq"]())
    graph = copy_of(model.graph)
    next(node for node in graph.graph.node if node.op_type == "Add").op_type = "Sub"
    with pytest.raises(InputError, match="first difference is in its outputs"):
        check_import(model, lower(imported(model, graph, model.weights)))


@pytest.mark.parametrize("form", HALVES)
def test_a_float16_model_is_held_to_its_types_precision(form):
    model = load_model(HALVES[form]())
    session = reference.Session(model.sample.network, reference.plain_options())

    def problem_of(change):
        return accuracy.check_model(model, lambda x: [change(*session.run({"x": x[0]}))]).problem

    assert problem_of(lambda y: np.nextafter(y, np.float16(np.inf))) is None
    assert "on random input" in problem_of(lambda y: y * np.float16(1.02))


def test_only_float16_products_have_the_limit_of_their_sums():
    model = load_model(save("m.onnx", "m (float16[4,8] x) => (y) { y = Tanh (x) }"))
    assert accuracy.model_limit(model) == accuracy.MODEL_LIMIT


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["models/mobile_int8_qdq", "models/mobile_int8_qoperator", "refused/quantised_operators"],
)
def test_samples(samples, name):
    model = load_model(samples / f"{name}.onnx")
    check_import(model, lower(model))
    assert compiled(model).agreement().problem is None


def test_a_symmetric_range_has_ties_at_both_ends():
    text = "m (float[4] x) => (y) { y, step, zero = DynamicQuantizeLinear (x) }"
    sample = load_model(save("m.onnx", text), inputs={"x": np.float32([-1, 0.2, 0.6, 1])}).sample
    assert problem(sample, np.uint8([1, 153, 204, 255])) is None
    assert problem(sample, np.uint8([0, 153, 204, 254])) is None
    assert problem(sample, np.uint8([2, 153, 204, 255]))


def test_an_lstm_that_does_not_round_its_state_is_wrong():
    model = load_model(FORMS["dynamic LSTM"]())
    unrounded = load_model("float.onnx", inputs=model.sample.feed).reference_outputs
    assert accuracy.check_sample(model.sample, unrounded, accuracy.MODEL_LIMIT).problem


def test_a_float_tensor_that_is_also_transposed_and_quantised_is_not_rounded():
    text = """g (float[1,3,4,5] x) => (a, y) {
        a = Expand (x, shape) b = Transpose <perm = [3,0,2,1]> (a)
        c = Transpose <perm = [0,3,1,2]> (b) q = QuantizeLinear (c, scale, zero)
        d = DequantizeLinear (q, scale, zero) y = Softmax (d) }"""
    weights = {"shape": np.array([1, 3, 4, 5]), "scale": np.float32(0.03), "zero": np.int8(0)}
    model = load_model(save("m.onnx", text, weights))
    (x,) = model.sample_inputs
    np.testing.assert_array_equal(compiled(model)(x)[0], x)

"""Large tensors are checked in pieces, which must change no verdict."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.frontend.loading import load_model
from farm.operators.evaluation import evaluate, seeded_buffers
from farm.verify import accuracy, bands, samples
from farm.verify.cases import expected_outputs
from tests.support import networks
from tests.support.tasks import TASKS


@pytest.mark.parametrize("name", ["conv", "depthwise", "elementwise"])
@settings(max_examples=40)
@given(draw=st.randoms(use_true_random=True), band=st.sampled_from([1, 100, 1000]))
def test_bands_give_what_the_whole_task_gives(name, draw, band):
    task = TASKS[name](draw)
    buffers = seeded_buffers(task)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bands, "LARGE", 0)
        patch.setattr(bands, "BAND", band)
        in_bands = expected_outputs(task, buffers)
    for part, whole in zip(in_bands, evaluate(task, buffers), strict=True):
        np.testing.assert_allclose(part.values, whole, rtol=1e-6, atol=1e-6)


def test_the_worst_of_all_blocks_is_named_and_no_array_is_copied():
    right = np.ones(2**22, np.float32)
    actual = right.copy()
    actual[[5, 2**20, -1]] = 1.5, 3, 2
    tracemalloc.start()
    agreement = accuracy.Expected.near(right, 1e-4).check(actual)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert agreement.error == 2 and peak < right.nbytes / 4
    assert "gives 3 where 1 is right (3 of 4,194,304 values" in agreement.problem


def test_large_answers_to_variations_are_computed_again(monkeypatch):
    monkeypatch.setattr(samples, "_MOST_KEPT", 0)
    text = "net (float[4,8] x) => (float[4,8] y) { y = Neg (x) }"
    model = load_model(networks.save("net.onnx", text))
    assert [sample.kept is None for sample in model.samples] == [False, True, True, True]
    assert not accuracy.check_model(model, lambda inputs: [-inputs[0]]).problem
    assert "large" in accuracy.check_model(model, lambda x: [-x[0].clip(-9, 9)]).problem

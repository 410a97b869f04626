"""Lengths and batch indices that arrive at run time, which a GPU checks with its own kernel."""

import numpy as np
import pytest

import farm
from tests.support.agreeing import parsed
from tests.support.opencl import call_apart

MODEL = """g (float[2,1,2,2] x, int64[1] batch, int64[2] lengths) => (float[] y, float[] z)
<float[1,4] box = {0, 0, 2, 2}> {
  y = RoiAlign (x, box, batch)
  rows = Flatten (x)
  z = ReverseSequence <batch_axis = 0, time_axis = 1> (rows, lengths)
}"""


def call_out_of_range():
    x = np.arange(8, dtype=np.float32).reshape(2, 1, 2, 2)
    with farm.load("out") as model:
        for batch, lengths in ((2, 1), (1000, 1), (-1, 1), (0, -1), (0, 5)):
            with pytest.raises(farm.FarmError, match=r"outside its [25] entries"):
                model(x, [batch], [0, lengths])
        y, z = model(x, [1], [2, 4])
    assert (y.item(), z.tolist()) == (5.5, [[1, 0, 2, 3], [7, 6, 5, 4]])


@pytest.mark.slow
def test_one_that_is_out_of_range_fails_the_call(pocl):
    sample = {"batch": np.array([0]), "lengths": np.array([1, 2])}
    farm.build(parsed(MODEL), "out", backend="opencl", inputs=sample)
    call_apart(call_out_of_range)

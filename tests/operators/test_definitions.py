"""Data types, and tasks that earlier releases stored."""

import numpy as np
import pytest
from onnx import helper

from farm.errors import InputError
from farm.ir.dtype import DTYPES, DType
from farm.ir.task import Epilogue, Operand, Step
from farm.operators import task_from_json
from farm.operators.evaluation import evaluate
from tests.support.kernels import task_of


@pytest.mark.parametrize("name", DTYPES)
def test_a_type_agrees_with_numpy_and_onnx(name):
    dtype, theirs = DType.named(name), np.dtype(name)
    assert (dtype.itemsize, dtype.kind[0]) == (theirs.itemsize, theirs.kind)
    assert dtype.onnx == helper.np_dtype_to_tensor_dtype(theirs)
    assert DType.with_code(dtype.code) is dtype


def test_another_type_is_refused_by_name():
    with pytest.raises(InputError, match="bfloat16"):
        DType.named("bfloat16")


def test_a_stored_task_that_has_abs_as_a_prelu_still_opens():
    epilogue = Epilogue((), (Step("prelu", ("x", -1.0)),), ("s0",))
    stored = task_of("elementwise", [Operand.dense((2,))], (2,), epilogue).to_json()
    assert evaluate(task_from_json(stored), [np.array([-2, 3], "f")])[0].tolist() == [2, 3]

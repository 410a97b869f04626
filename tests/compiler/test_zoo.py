"""The networks that come with the onnx package, given random weights."""

import pytest

from farm.frontend.import_check import check_import
from farm.frontend.loading import load_model
from farm.frontend.lowering import lower
from farm.verify.accuracy import MODEL_LIMIT, relative_error
from tests.support import zoo
from tests.support.kernels import load_library


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.NAMES)
def test_builds_and_agrees(name, tmp_path):
    path, library = zoo.write_zoo_network(name, tmp_path), tmp_path / "model.so"
    model = load_model(str(path))
    program = lower(model)
    check_import(model, program)
    outputs = load_library(program, library)(*model.sample_inputs)
    for large in (path, library):
        large.unlink()
    assert max(map(relative_error, outputs, model.reference_outputs)) < MODEL_LIMIT

import pytest

from farm.frontend.loading import load_model
from farm.precision.study import Study
from tests.support.precision import pooled_cnn, samples_for


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return load_model(str(pooled_cnn(tmp_path_factory.mktemp("precision") / "pooled.onnx")))


@pytest.fixture(scope="session")
def study(model):
    return Study(model, "int8", samples_for(model, 32))

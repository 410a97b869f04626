import pytest

from tests.support.cores import own_core_lock  # noqa: F401
from tests.support.networks import small_cnn


@pytest.fixture
def model(tmp_path):
    return small_cnn(tmp_path / "small.onnx")

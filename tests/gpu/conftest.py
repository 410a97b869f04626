import pytest

from farm.coordinator import link
from tests.support.networks import small_cnn
from tests.support.opencl import require_pocl


@pytest.fixture
def pocl(farm_home):
    require_pocl()
    yield
    link.stop()


@pytest.fixture
def model(tmp_path):
    return small_cnn(tmp_path / "small.onnx")

import pytest

from farm.frontend.loading import load_model
from tests.support import evaluation


def _loaded(write):
    @pytest.fixture(scope="session")
    def model(tmp_path_factory):
        return load_model(str(write(tmp_path_factory.mktemp("evaluation") / "m.onnx")))

    return model


classifier = _loaded(evaluation.colour_classifier)
segmenter = _loaded(evaluation.colour_segmenter)
binary_segmenter = _loaded(lambda path: evaluation.colour_segmenter(path, 2))
detector = _loaded(evaluation.detector)

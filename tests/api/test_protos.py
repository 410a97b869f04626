"""An onnx.ModelProto in place of a file."""

import onnx
import pytest

import farm
from farm.frontend.loading import load_model
from tests.support import networks


def test_a_proto_is_the_same_model_as_its_file_and_is_left_unchanged():
    path = networks.small_cnn("small.onnx")
    proto = onnx.load(path)
    assert load_model(proto).identity == load_model(path).identity
    assert farm.tasks(proto).tasks == farm.tasks(path).tasks
    assert proto.SerializeToString() == path.read_bytes()


@pytest.mark.parametrize(("graph", "name"), [("../my net\n", "my_net"), ("", "model")])
def test_a_proto_is_named_after_its_graph(graph, name):
    proto = onnx.load(networks.small_cnn("small.onnx"))
    proto.graph.name = graph
    assert load_model(proto).identity.name == name


def test_what_is_no_whole_model_is_refused():
    proto = onnx.load(networks.small_cnn("small.onnx"))
    onnx.save(proto, "split.onnx", save_as_external_data=True, location="weights.bin")
    with pytest.raises(farm.InputError, match=r"lacks the weights that are in weights\.bin"):
        farm.tasks(onnx.load("split.onnx", load_external_data=False))
    with pytest.raises(farm.InputError, match="no outputs"):
        farm.tasks(onnx.ModelProto())
    with pytest.raises(farm.InputError, match="not a GraphProto"):
        farm.tasks(proto.graph)

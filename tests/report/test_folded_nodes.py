import numpy as np
import onnx
import onnx.parser

from farm.frontend.folded_nodes import with_folded
from farm.frontend.loading import load_model

NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
net (float[1, 2, 4, 4] x) => (float[1, 3] y) {
    [stem] a = Conv(x, kernel)
    [norm] b = BatchNormalization(a, ones, ones, ones, ones)
    [relu] c = Relu(b)
    [flatten] d = Flatten(c)
    [dropout] e = Identity(d)
    [weight] turned = Transpose(matrix)
    [head] y = MatMul(e, turned)
}
"""


def test_a_folded_node_is_named_with_the_call_that_does_its_work():
    proto = onnx.parser.parse_model(NETWORK)
    for name, shape in {"kernel": (2, 2, 1, 1), "ones": (2,), "matrix": (3, 32)}.items():
        weight = onnx.numpy_helper.from_array(np.ones(shape, np.float32), name)
        proto.graph.initializer.append(weight)
    onnx.save(proto, "net.onnx")
    model = load_model("net.onnx")
    layer, _, _, head = (node.name for node in model.graph.graph.node)
    first, second = with_folded(model, [(layer, "relu", head), (head,)])
    assert sorted(first) == ["dropout", "flatten", "head", "norm", "relu", "stem"]
    assert second == ["head"]

"""Old forms of Resize that onnx's opset converter refuses or gets wrong."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from farm.networks.network import Network, attribute, copy_of, with_nodes
from farm.networks.writer import Builder


def before_conversion(network: Network) -> Network:
    """tf_half_pixel_for_nn left ONNX in opset 13. Its floor is half_pixel's rounding up."""
    proto = copy_of(network.proto)
    for node in proto.graph.node:
        old = attribute(node, "coordinate_transformation_mode", b"") == b"tf_half_pixel_for_nn"
        if old and attribute(node, "nearest_mode", b"") == b"floor":
            _set_text(node, "coordinate_transformation_mode", "half_pixel")
            _set_text(node, "nearest_mode", "round_prefer_ceil")
    return Network(proto, network.weights)


def after_conversion_from_opset_10(network: Network) -> Network:
    """Opset 10's nearest rounds down where it enlarges and up where it shrinks.

    The converter always rounds down, so what may shrink is done by a Resize of its own.
    """
    constants, nodes = dict(network.weights), []
    for node in network.proto.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
        if node.op_type == "Resize" and attribute(node, "mode", b"nearest") == b"nearest":
            scales = constants.get(node.input[2])
            if scales is not None and scales.max() <= 1:
                _set_text(node, "nearest_mode", "ceil")
            elif scales is None or scales.min() < 1:
                nodes += _take_over_shrinking(node)
        nodes.append(node)
    return Network(with_nodes(network.proto, nodes), network.weights)


def _take_over_shrinking(resize: onnx.NodeProto) -> list[onnx.NodeProto]:
    (image, region, scales), name, new = resize.input, resize.output[0], Builder()
    one = new.add("Constant", output=f"{name}/one", value=numpy_helper.from_array(np.ones(1, "f")))
    down = new.add("Min", scales, one, output=f"{name}/down")
    resize.input[2] = new.add("Max", scales, one, output=f"{name}/up")
    modes = {"nearest_mode": "ceil", "coordinate_transformation_mode": "asymmetric"}
    resize.input[0] = new.add("Resize", image, region, down, output=f"{name}/shrunk", **modes)
    return new.nodes


def _set_text(node: onnx.NodeProto, name: str, text: str) -> None:
    others = [entry for entry in node.attribute if entry.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, text)])

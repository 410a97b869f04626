"""MobileNetV2 at width 1.0."""

import onnx

from farm.sources.builtin.builder import GraphWriter

# Expansion, channels out, blocks, and the first block's stride.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenetv2(net: GraphWriter) -> onnx.ModelProto:
    limits = net.constant("zero", 0), net.constant("six", 6)

    def activate(convolution: str, channels: int) -> str:
        normed = net.batch_norm(f"{convolution}.bn", convolution, channels)
        return net.node("Clip", f"{convolution}.relu6", normed, *limits)

    x, channels = activate(net.conv("stem", "data", (3, 32), 3, stride=2), 32), 32
    for stage, (expansion, out, blocks, first_stride) in enumerate(_STAGES):
        for index in range(blocks):
            name, wide = f"blocks.{stage}.{index}", channels * expansion
            stride = first_stride if index == 0 else 1
            y = x
            if expansion > 1:
                y = activate(net.conv(f"{name}.expand", y, (channels, wide), 1), wide)
            y = activate(net.conv(f"{name}.depthwise", y, (wide, wide), 3, stride, wide), wide)
            y = net.conv(f"{name}.project", y, (wide, out), 1)
            y = net.batch_norm(f"{name}.project.bn", y, out, gain=0.3 if index else 0.7)
            x, channels = net.node("Add", f"{name}.add", x, y) if index else y, out
    x = activate(net.conv("head", x, (channels, 1280), 1), 1280)
    return net.classifier(x, 1280, opset=17)

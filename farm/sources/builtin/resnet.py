"""ResNet-18 and ResNet-50 as timm has them, and the pre-activation ResNet-50 v2."""

from collections.abc import Iterator, Sequence

import onnx

from farm.sources.builtin.builder import GraphWriter

# Each convolution of a block: (channels out, kernel size, stride).
Branch = Sequence[tuple[int, int, int]]


def resnet18(net: GraphWriter) -> onnx.ModelProto:
    x, channels = _stem(net, "data"), 64
    for name, width, stride in _blocks((2, 2, 2, 2)):
        x = _block(net, name, x, channels, [(width, 3, stride), (width, 3, 1)])
        channels = width
    return net.classifier(x, channels, opset=17)


def resnet50(net: GraphWriter, depths: Sequence[int] = (3, 4, 6, 3)) -> onnx.ModelProto:
    x, channels = _stem(net, "data"), 64
    for name, width, stride in _blocks(depths):
        x = _block(net, name, x, channels, _bottleneck(width, stride))
        channels = 4 * width
    return net.classifier(x, channels, opset=17)


def resnet50v2(net: GraphWriter) -> onnx.ModelProto:
    x, channels = _stem(net, net.batch_norm("bn0", "data", 3)), 64
    for name, width, stride in _blocks((3, 4, 6, 3)):
        x = _preactivation_block(net, name, x, channels, _bottleneck(width, stride))
        channels = 4 * width
    x = net.node("Relu", "relu2", net.batch_norm("bn2", x, channels))
    return net.classifier(x, channels, opset=7, batch="N")


def _blocks(depths: Sequence[int]) -> Iterator[tuple[str, int, int]]:
    """Each block's name, width and stride."""
    for stage, depth in enumerate(depths):
        for index in range(depth):
            yield f"layer{stage + 1}.{index}", 64 << stage, 2 if stage > 0 and index == 0 else 1


def _bottleneck(width: int, stride: int) -> Branch:
    return [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]


def _stem(net: GraphWriter, x: str) -> str:
    x = net.batch_norm("bn1", net.conv("conv1", x, (3, 64), 7, stride=2), 64)
    x = net.node("Relu", "relu1", x)
    return net.node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


def _block(net: GraphWriter, name: str, x: str, channels: int, branch: Branch) -> str:
    y, width = x, channels
    for number, (out, size, stride) in enumerate(branch, 1):
        last = number == len(branch)
        y = net.conv(f"{name}.conv{number}", y, (width, out), size, stride)
        y = net.batch_norm(f"{name}.bn{number}", y, out, gain=0.2 if last else 1)
        y = y if last else net.node("Relu", f"{name}.relu{number}", y)
        width = out
    if width != channels:
        x = net.conv(f"{name}.downsample.0", x, (channels, width), 1, _stride(branch))
        x = net.batch_norm(f"{name}.downsample.1", x, width)
    return net.node("Relu", f"{name}.relu", net.node("Add", f"{name}.add", y, x))


def _preactivation_block(net: GraphWriter, name: str, x: str, channels: int, branch: Branch) -> str:
    y, width = x, channels
    for number, (out, size, stride) in enumerate(branch, 1):
        y = net.batch_norm(f"{name}.bn{number}", y, width, gain=0.2 if number == len(branch) else 1)
        y = net.node("Relu", f"{name}.relu{number}", y)
        y = net.conv(f"{name}.conv{number}", y, (width, out), size, stride)
        width = out
    if width != channels:
        x = net.conv(f"{name}.downsample", f"{name}.relu1", (channels, width), 1, _stride(branch))
    return net.node("Add", f"{name}.add", y, x)


def _stride(branch: Branch) -> int:
    return max(stride for _, _, stride in branch)

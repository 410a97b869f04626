"""Exports Ultralytics' YOLO11n with random weights: PHOTOS.npy OUT.onnx. It needs PyTorch."""

import os
import sys
from pathlib import Path


def export(photos_file: Path, path: Path) -> None:
    # Offline, Ultralytics reports no usage and looks for no updates.
    os.environ.update(YOLO_OFFLINE="true", YOLO_CONFIG_DIR=str(path.parent))
    import numpy as np
    import torch
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    photos, network = torch.from_numpy(np.load(photos_file)), DetectionModel("yolo11n.yaml")
    # Without the statistics of real inputs, random layers fade to nothing.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        network.train()(photos)
        network.eval().fuse()
        head = network.model[-1]
        head.export, head.format = True, "onnx"
        for layer in network.modules():
            if hasattr(layer, "forward_split"):  # as Ultralytics' own exporter does
                layer.forward = layer.forward_split
        network(photos[:1])
        names = {"input_names": ["images"], "output_names": ["output0"]}
        torch.onnx.export(network, (photos[:1],), path, opset_version=17, dynamo=False, **names)


if __name__ == "__main__":
    export(*map(Path, sys.argv[1:]))

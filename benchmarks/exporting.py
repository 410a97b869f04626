"""Runs `torch_models.py` in an environment of its own, which has PyTorch."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from farm.networks.network import Array

_PACKAGES = (
    ["torch==2.14.1", "torchvision==0.29.1", "onnx", "onnxscript", "transformers", "timm"],
    ["opencv-python-headless", "pillow", "psutil", "pyyaml", "requests"],
    # These ask for more than an export needs.
    ["--no-deps", "ultralytics==8.4.190", "silero-vad"],
)


def export(name: str, folder: Path, photos: Array) -> Path:
    """Made on first use. `photos` set a detector's statistics."""
    path, environment = folder / f"{name}.onnx", folder / "exporter"
    if path.exists():
        return path
    installed = environment / "installed.txt"
    if not (installed.exists() and installed.read_text() == str(_PACKAGES)):
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        for packages in _PACKAGES:
            subprocess.run([environment / "bin/pip", "install", "--quiet", *packages], check=True)
        installed.write_text(str(_PACKAGES))
    np.save(environment / "photos.npy", photos)
    script = Path(__file__).with_name("torch_models.py")
    command = [environment / "bin/python", "-I", script, environment / "photos.npy", path]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return path

"""What the script does before it installs MXNet."""

import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "mxnet-to-onnx"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a-symbol.json b.params --shape data=1x3 -o m.onnx", "there is no file b.params"),
        ("a-symbol.json a.params --shape 1x3 -o m.onnx", "like data=1x3x224x224"),
        ("a.params a-symbol.json --shape data=1x3 -o m.onnx", "Give that file first"),
    ],
)
def test_mistakes_are_reported(arguments, message):
    Path("a-symbol.json").write_text('{"nodes": []}')
    Path("a.params").write_bytes(b"\x12\x01\xff")
    done = subprocess.run([SCRIPT, *arguments.split()], capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert message in done.stderr

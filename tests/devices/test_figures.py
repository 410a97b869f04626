"""The file with which scripts/test-phone and scripts/test-board end."""

import getpass
import json
import socket
from pathlib import Path

import pytest

from scripts.figures import write_figures
from tests.support import farms, networks


@pytest.mark.slow
def test_figures_have_timings_beside_estimates_and_no_names(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_CONFIG", "")  # so that the script's own is undone
    text = "net (float[1,16,8,8] x) => (y) { y = Conv <pads = [1,1,1,1]> (x, w) }"
    network = networks.save(tmp_path / "net.onnx", text, {"w": (16, 16, 3, 3)})
    write_figures({"name": "my-own-board", "via": "local"}, Path("figures.json"), 3, [str(network)])

    text = Path("figures.json").read_text()
    found = json.loads(text)
    assert [model["status"] for model in found["models"]] == ["done"] * 3
    assert found["class"].startswith("linux-") and found["peak_gflops"] > 0
    timings = [timing for task in found["tasks"] for timing in task["timings"]]
    assert timings and all(
        microseconds > 0 and cycles > 0 for _, microseconds, cycles, _ in timings
    )
    for private in ("my-own-board", socket.gethostname(), getpass.getuser(), str(tmp_path)):
        assert private not in text
    farms.assert_nothing_left()

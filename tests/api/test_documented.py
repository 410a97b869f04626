"""The public names, and the examples of docs/api.md."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import farm
from tests.support import farms, networks

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")


def test_importing_farm_loads_nothing_heavy():
    code = "import sys, farm; print(*{'numpy', 'onnx', 'tvm', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_every_public_name_exists_and_is_documented():
    for name in farm.__all__:
        assert getattr(farm, name) is not None
        assert name in PAGE
    with pytest.raises(AttributeError):
        farm.tuner  # noqa: B018


def test_the_examples_run():
    networks.small_cnn("net.onnx")
    Image.new("RGB", (40, 30), "orange").save("photo.jpg")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)

    tuned, built, timed = names["tuned"], names["built"], names["timed"]
    assert (tuned.status, built.tuned_tasks, built.checked) == ("done", 5, True)
    assert built.library.is_file()
    assert names["scores"].shape == (1, 10)
    assert names["answer"] == pytest.approx(names["scores"], abs=1e-6)
    assert len(names["seen"].images[0].labels) == 5
    for latency in (timed.default, timed.tuned, timed.onnxruntime):
        assert latency.runs == 20
        assert 0 < latency.median_ms <= latency.p90_ms
    assert {kernel.id for kernel in timed.kernels} == {task.id for task in names["listed"].tasks}
    assert sum(kernel.share for kernel in timed.kernels) == pytest.approx(1)
    assert names["report"].results[0].latency_ms == pytest.approx(tuned.latency_ms)
    assert names["merged"].records.total() == names["exported"].records > 0
    assert names["status"] == 2
    farms.assert_nothing_left()

"""The operator of docs/architecture.md, added as that page says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import farm
from tests.support.networks import save

ROOT = Path(farm.__file__).parents[1]
CHECK = """
from farm.frontend.import_check import check_import
from farm.frontend.lowering import lower
from farm.frontend.loading import load_model
from tests.support.kernels import compiled

model = load_model("m.onnx")
check_import(model, lower(model))
print(*(kernel.task.label() for kernel in lower(model).kernels.values()))
print(compiled(model).agreement().problem)
"""


def test_one_file_and_one_line_give_a_kernel_with_an_epilogue():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    operators = shutil.copytree(ROOT / "farm", Path("farm")) / "operators"
    (operators / "sum_of_squares.py").write_text(example)
    listed = (operators / "__init__.py").read_text()
    (operators / "__init__.py").write_text(
        listed.replace("FILES = (", 'FILES = ("sum_of_squares",')
    )
    save("m.onnx", "g (float[5,70] x) => (y) { s = ReduceSumSquare <axes = [1]> (x) y = Sqrt (s) }")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, "-c", CHECK], env=environment, text=True)
    assert printed.splitlines() == ["sum_of_squares 5x1 +sqrt", "None"]

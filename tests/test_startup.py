"""Reports, the store and the search start at once, so they must not load the compiler."""

import subprocess
import sys

IMPORT_ALL = """
import importlib, pkgutil, sys
for name in ("farm.report", "farm.search", "farm.store"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)
print(*{"tvm", "tvm_ffi", "onnx", "onnxruntime"} & set(sys.modules))
"""


def test_they_load_neither_tvm_nor_onnx():
    assert subprocess.check_output([sys.executable, "-c", IMPORT_ALL], text=True).split() == []
